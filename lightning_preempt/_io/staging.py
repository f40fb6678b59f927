"""The one copy of a save: from the live tensors into a host buffer, laid out as shards."""

import ctypes
import json
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_preempt._io import host_memory
from lightning_preempt._io.cuda import PinnedMemory, on_side_streams
from lightning_preempt._io.plan import PlannedPiece, region
from lightning_preempt._values.arrays import as_integers

_ALIGNMENT = 64
_VIEW_BYTES = 64 << 10  # Below this, making two views costs more than the copy.
_SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}
_INFINITY_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F8 << 20, torch.float64: 0x7FF << 52}


Copies = dict[PlannedPiece, tuple[torch.Tensor, torch.Tensor]]  # A place in the buffer, and its source.


@dataclass
class StagedShard:
    """One shard's bytes in the staging buffer."""

    pieces: Sequence[PlannedPiece]
    dtypes: Sequence[torch.dtype]
    data: memoryview

    def positions(self) -> Iterator[tuple[PlannedPiece, int]]:
        """Each piece, and where it starts in `data`."""
        start = 0
        for piece in self.pieces:
            yield piece, start
            start += piece.size

    def not_finite(self, tensors: Collection[str], *, only_nan: bool = False) -> Iterator[str]:
        """Those among the named tensors. Read as integers, NaN and infinity are the largest values of either sign."""
        for (piece, start), dtype in zip(self.positions(), self.dtypes, strict=True):
            if piece.tensor in tensors and (infinity := _INFINITY_BITS.get(dtype)):
                data = self.data[start : start + piece.size]
                sign = 1 << (8 * piece.itemsize - 1)
                positive, negative = (int(np.frombuffer(data, f"{kind}{piece.itemsize}").max()) for kind in "iu")
                if positive >= infinity + only_nan or negative >= sign + infinity + only_nan:
                    yield piece.tensor

    def header(self) -> bytes:
        """What makes `data` a safetensors file. A dtype that safetensors lacks is described as its bytes."""
        entries = {}
        for (piece, start), dtype in zip(self.positions(), self.dtypes, strict=True):
            key = f"{piece.tensor}@{','.join(map(str, piece.offset))}" if any(piece.offset) else piece.tensor
            entries[key] = {
                "dtype": _SAFETENSORS_DTYPES.get(dtype, "U8"),
                "shape": piece.shape if dtype in _SAFETENSORS_DTYPES else (*piece.shape, piece.itemsize),
                "data_offsets": (start, start + piece.size),
            }
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(len(text) + 8) % _ALIGNMENT)
        return struct.pack("<Q", len(text)) + text


class StagingBuffer:
    """Reused from save to save, because touching fresh pages costs several times the copy."""

    def __init__(self) -> None:
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._pin: PinnedMemory | None = None

    def stage(
        self,
        tensors: Mapping[str, torch.Tensor],
        shards: Sequence[Sequence[PlannedPiece]],
        deferred: Collection[str] = (),
    ) -> tuple[list[StagedShard], Copies]:
        """Copies all but the `deferred`, and returns those copies undone. The result is valid until the next call."""
        sizes = [sum(piece.size for piece in pieces) for pieces in shards]
        self._reserve(sum(sizes) + _ALIGNMENT * len(shards))
        whole = torch.from_numpy(self._memory)
        address = self._memory.ctypes.data
        start = 0
        staged = []
        now = Copies()
        later = Copies()
        for pieces, size in zip(shards, sizes, strict=True):
            sources = [tensors[piece.tensor] for piece in pieces]
            staged.append(
                StagedShard(pieces, [each.dtype for each in sources], self._memory[start : start + size].data)
            )
            for piece, source in zip(pieces, sources, strict=True):
                is_small = (length := piece.size) == source.nbytes < _VIEW_BYTES and piece.tensor not in deferred
                if is_small and source.is_cpu and source.is_contiguous() and (origin := source.data_ptr()):
                    ctypes.memmove(address + start, origin, length)
                else:
                    part = view_of(source, piece)
                    target = whole[start : start + piece.size].view(part.dtype).view(piece.shape)
                    (later if piece.tensor in deferred else now)[piece] = target, part
                start += length
            start += -size % _ALIGNMENT
        devices = {source.device for _, source in (*now.values(), *later.values()) if source.is_cuda}
        if devices and self._pin is None:
            self._pin = PinnedMemory(self._memory, next(iter(devices)))
        # Apart from the making of the views, because each copy empties the caches that Python runs from.
        with on_side_streams(devices):
            for target, source in now.values():
                target.copy_(source, non_blocking=source.is_cuda)
        return staged, later

    def release(self) -> None:
        self._pin = None
        self._memory = np.empty(0, np.uint8)

    def _reserve(self, size: int) -> None:
        if len(self._memory) < size:
            self.release()
            # Pages that are never touched cost nothing, and the slack absorbs state that grows a little.
            self._memory = host_memory.allocate(size + size // 16)


def view_of(tensor: torch.Tensor, piece: PlannedPiece) -> torch.Tensor:
    """It keeps the memory alive, even if the script gives the tensor other memory."""
    view = as_integers(tensor)
    return view if view.shape == piece.shape else view[region(piece.offset, piece.shape)]
