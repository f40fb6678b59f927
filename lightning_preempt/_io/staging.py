"""The one copy that training waits for: from the live tensors into a host buffer, laid out as shards."""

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

_ALIGNMENT = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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

    def is_finite(self, tensors: Collection[str], *, or_infinite: bool = False) -> bool:
        """Whether the named tensors are. Read as integers, NaN and infinity are the largest values of either sign."""
        for (piece, start), dtype in zip(self.positions(), self.dtypes, strict=True):
            if piece.tensor in tensors and (infinity := _INFINITY_BITS.get(dtype)):
                data, sign = self.data[start : start + piece.size], 1 << (8 * piece.itemsize - 1)
                positive, negative = (int(np.frombuffer(data, f"{kind}{piece.itemsize}").max()) for kind in "iu")
                if positive >= infinity + or_infinite or negative >= sign + infinity + or_infinite:
                    return False
        return True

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

    def stage(self, tensors: Mapping[str, torch.Tensor], shards: Sequence[Sequence[PlannedPiece]]) -> list[StagedShard]:
        """The result is valid until the next call."""
        sizes = [sum(piece.size for piece in pieces) for pieces in shards]
        self._reserve(sum(sizes) + _ALIGNMENT * len(shards))
        devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        if devices and self._pin is None:
            self._pin = PinnedMemory(self._memory, next(iter(devices)))
        start, staged, copies = 0, [], list[tuple[torch.Tensor, torch.Tensor]]()
        for pieces, size in zip(shards, sizes, strict=True):
            memory = self._memory[start : start + size]
            staged.append(StagedShard(pieces, [tensors[piece.tensor].dtype for piece in pieces], memory.data))
            copies += _copies(staged[-1], torch.from_numpy(memory), tensors)
            start += size + -size % _ALIGNMENT
        # Apart from the making of the views, because each copy empties the caches that Python runs from.
        with on_side_streams(devices):
            for target, source in copies:
                target.copy_(source, non_blocking=source.is_cuda)
        return staged

    def release(self) -> None:
        self._pin = None
        self._memory = np.empty(0, np.uint8)

    def _reserve(self, size: int) -> None:
        if len(self._memory) < size:
            self.release()
            # Pages that are never touched cost nothing, and the slack absorbs state that grows a little.
            self._memory = host_memory.allocate(size + size // 16)


def _copies(
    shard: StagedShard, memory: torch.Tensor, tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each piece's place in `memory`, and its source."""
    for piece, start in shard.positions():
        source = as_integers(tensors[piece.tensor])
        if source.shape != piece.shape:
            source = source[region(piece.offset, piece.shape)]
        yield memory[start : start + piece.size].view(source.dtype).view(piece.shape), source


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under a dtype that every device can copy, bit for bit."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
