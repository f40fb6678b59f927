"""Fills tensors from shards, in whatever order and on whatever threads the shards arrive."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_preempt._io.fragments import Part
from lightning_preempt._io.plan import region
from lightning_preempt._store.manifest import Piece, StoredTensor
from lightning_preempt._values.types import dtype_named

_LARGE_BYTES = 4 << 20
_ALIGNMENT = 64


class _Overlap(NamedTuple):
    """What a piece contributes to a tensor. Both are seen as bytes, with a last dimension of the item size."""

    piece: Piece
    wanted: tuple[slice, ...]
    target: NDArray[np.uint8]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.piece.shape, self.target.shape[-1]

    @property
    def is_direct(self) -> bool:
        return bool(self.target.shape == self.shape and self.target.flags.c_contiguous)


class Assembly:
    """The tensors of one load. Of one named in `parts`, only that part is made, and only its shards are needed."""

    def __init__(self, stored: Mapping[str, StoredTensor], parts: Mapping[str, Part]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._overlaps: dict[str, list[_Overlap]] = defaultdict(list)
        for name, entry in stored.items():
            part = parts.get(name)
            shape = part.shape if part else entry.shape
            origin = (0,) * len(shape)
            tensor = self.tensors[name] = _allocate(shape, dtype_named(entry.dtype))
            if tensor.itemsize != entry.itemsize:
                raise ValueError(f"{entry.dtype} does not have items of {entry.itemsize} bytes")
            if tensor.numel():
                items = tensor.view(-1).view(torch.uint8).numpy().reshape(-1, entry.itemsize)
                for before, offset, box in part.boxes(origin, shape) if part else [(0, origin, shape)]:
                    within = items[before : before + math.prod(box)].reshape(*box, entry.itemsize)
                    for piece in entry.pieces:
                        self._note(piece, within, offset)

    @property
    def files(self) -> list[str]:
        return list(self._overlaps)

    def is_read_in_place(self, file: str) -> bool:
        return all(overlap.is_direct for overlap in self._overlaps[file])

    @contextmanager
    def receiving(self, file: str, size: int) -> Iterator[list[memoryview]]:
        """Buffers that span the file, in order. Where a whole piece is wanted, the buffer is the tensor's memory."""
        buffers: list[NDArray[np.uint8]] = []
        late = []
        end = 0
        for piece, group in groupby(
            sorted(self._overlaps[file], key=lambda each: each.piece.start), lambda each: each.piece
        ):
            overlaps = list(group)  # A range of a flattened tensor may want several boxes of one piece.
            if piece.start > end:
                buffers.append(np.empty(piece.start - end, np.uint8))
            elif piece.start < end:
                raise ValueError("two pieces share bytes")
            is_direct = len(overlaps) == 1 and overlaps[0].is_direct
            buffers.append(overlaps[0].target if is_direct else np.empty(overlaps[0].shape, np.uint8))
            late += [] if is_direct else [(overlap, buffers[-1]) for overlap in overlaps]
            end = piece.start + buffers[-1].size
        yield [buffer.reshape(-1).data for buffer in [*buffers, np.empty(size - end, np.uint8)]]
        for overlap, buffer in late:
            np.copyto(overlap.target, buffer[overlap.wanted])

    def _note(self, piece: Piece, items: NDArray[np.uint8], offset: tuple[int, ...]) -> None:
        in_piece = []
        in_tensor = []
        shape = []
        for piece_at, piece_size, at, size in zip(piece.offset, piece.shape, offset, items.shape, strict=False):
            start = max(piece_at, at)
            stop = min(piece_at + piece_size, at + size)
            if start >= stop:
                return
            in_piece.append(start - piece_at)
            in_tensor.append(start - at)
            shape.append(stop - start)
        self._overlaps[piece.file].append(_Overlap(piece, region(in_piece, shape), items[region(in_tensor, shape)]))


def _allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # NumPy asks for huge pages, and faulting in small ones is most of the cost of a load from disk.
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)
