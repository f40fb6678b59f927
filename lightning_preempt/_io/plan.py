"""Cuts tensors into pieces, assigns the pieces to ranks, and packs them into shards. No I/O, and no tensor's data."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._values.dtensors import Shape

SHARD_BYTES = 16 << 20
_MIN_SHARD_BYTES = 2 << 20
_PIECES_PER_RANK = 16  # Keeps every rank within 1/16 of an even share.
_MIN_PIECE_BYTES = 1 << 10


class PlannedPiece(NamedTuple):
    """A box within a tensor, not yet placed in a file."""

    tensor: str
    offset: Shape
    shape: Shape
    itemsize: int
    size: int


def region(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def plan_shards(tensors: Mapping[str, torch.Tensor], rank: int = 0, ranks: int = 1) -> list[list[PlannedPiece]]:
    """The shards that `rank` writes, when `ranks` of them hold these same tensors."""
    pieces = cut(tensors, ranks)
    return _pack(_assign(pieces, rank, ranks) if ranks > 1 else pieces, _shard_bytes(tensors, ranks))


def cut(tensors: Mapping[str, torch.Tensor], ranks: int) -> list[PlannedPiece]:
    """The pieces of all ranks."""
    limit = _shard_bytes(tensors, ranks)
    pieces = []
    if ranks > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        limit = min(limit, max(_MIN_PIECE_BYTES, total // (ranks * _PIECES_PER_RANK)))
    for name, tensor in tensors.items():
        size = tensor.nbytes
        shape = tuple(tensor.shape)
        itemsize = tensor.itemsize
        if size > limit:
            boxes = _boxes(shape, max(1, limit // itemsize))
            pieces += [PlannedPiece(name, offset, box, itemsize, math.prod(box) * itemsize) for offset, box in boxes]
        elif size:
            pieces.append(PlannedPiece(name, (0,) * len(shape), shape, itemsize, size))
    return pieces


def _shard_bytes(tensors: Mapping[str, torch.Tensor], ranks: int) -> int:
    """A small state gets small shards, so that it too keeps every connection busy."""
    share = sum(tensor.nbytes for tensor in tensors.values()) // ranks
    return min(SHARD_BYTES, max(_MIN_SHARD_BYTES, share // PARALLEL_REQUESTS))


def _boxes(shape: Shape, max_items: int) -> Iterator[tuple[Shape, Shape]]:
    """Cuts along the first dimension, and along the next ones where a single row is too large."""
    if math.prod(shape) <= max_items:
        yield (0,) * len(shape), shape
        return
    rows = shape[0]
    row = shape[1:]
    if step := max_items // math.prod(row):
        for start in range(0, rows, step):
            yield (start, *(0,) * len(row)), (min(step, rows - start), *row)
    else:
        for start in range(rows):
            for offset, box in _boxes(row, max_items):
                yield (start, *offset), (1, *box)


def _assign(pieces: Sequence[PlannedPiece], rank: int, ranks: int) -> list[PlannedPiece]:
    """Every rank works out the same assignment, whatever order its own tree is in."""
    loads = [(0, owner) for owner in range(ranks)]
    mine = set()
    for piece in sorted(pieces, key=lambda piece: (-piece.size, piece)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + piece.size, owner))
        if owner == rank:
            mine.add(piece)
    return [piece for piece in pieces if piece in mine]


def _pack(pieces: Sequence[PlannedPiece], shard_bytes: int) -> list[list[PlannedPiece]]:
    shards: list[list[PlannedPiece]] = []
    room = 0
    for piece in pieces:
        if room <= 0:
            shards.append([])
            room = shard_bytes
        shards[-1].append(piece)
        room -= piece.size
    # Safetensors allows no padding, so the widest items go first and everything stays aligned.
    return [sorted(shard, key=attrgetter("itemsize"), reverse=True) for shard in shards]
