"""Fragments: FSDP and DeepSpeed flatten the weights, and give each rank one range of each."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightning_preempt._values.dtensors import DTensorPart, Shape

_ATTRIBUTE = "lightning_preempt_part"


class FlatPart(NamedTuple):
    """`size` items of a tensor from `start` on, in row-major order."""

    whole: Shape
    start: int
    size: int

    @property
    def shape(self) -> Shape:
        return (self.size,)

    @property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.whole)

    def boxes(self, offset: Shape, shape: Shape) -> Iterator[tuple[int, Shape, Shape]]:
        """The boxes of the whole that a stretch of this part fills, each with the number of items before it."""
        start = self.start + offset[0]
        before = 0
        for box_offset, box in _boxes(self.whole, start, start + shape[0]):
            yield before, box_offset, box
            before += math.prod(box)


Part = DTensorPart | FlatPart


def as_fragment(values: torch.Tensor, part: FlatPart) -> torch.Tensor:
    """Still a plain tensor to the script's hooks. It is stored as its range of the whole, which any rank can read."""
    view = values.detach().view(-1)
    vars(view)[_ATTRIBUTE] = part
    return view


def part_of(tensor: torch.Tensor) -> FlatPart | None:
    part: FlatPart | None = vars(tensor).get(_ATTRIBUTE)
    return part


def whole_shape(tensor: torch.Tensor) -> Shape:
    return part.whole if (part := part_of(tensor)) else tuple(tensor.shape)


def own_range(saved: torch.Tensor, part: FlatPart) -> torch.Tensor | None:
    """From a tensor that was loaded whole, or as just that range."""
    if tuple(saved.shape) == part.whole:
        return saved.reshape(-1)[part.start : part.start + part.size]
    return saved if tuple(saved.shape) == part.shape else None


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The end of one row, some whole rows, and the beginning of another."""
    if start >= stop or not shape:
        yield from [((), ())] * (start < stop)
        return
    row = math.prod(shape[1:])
    first = -(-start // row)
    last = stop // row

    def within(index: int, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
        return (((index, *offset), (1, *box)) for offset, box in _boxes(shape[1:], begin, end))

    if first > last:
        yield from within(last, start - last * row, stop - last * row)
        return
    yield from within(first - 1, start - (first - 1) * row, row)
    if last > first:
        yield (first, *(0,) * len(shape[1:])), (last - first, *shape[1:])
    yield from within(last, 0, stop - last * row)
