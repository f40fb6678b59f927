"""Spares a load the shards that the script already holds, as it does the frozen base of a fine-tune."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from lightning_preempt._io.assembly import Assembly
from lightning_preempt._io.plan import PlannedPiece, region
from lightning_preempt._io.staging import StagedShard
from lightning_preempt._store.manifest import File, Piece, StoredTensor, checksum


class HeldShards:
    """Equal names and shapes prove nothing, so a shard is made again from `held`, and must have the stored checksum."""

    def __init__(
        self, held: Mapping[str, torch.Tensor], stored: Mapping[str, StoredTensor], assembly: Assembly
    ) -> None:
        self._tensors = assembly.tensors
        self._held = {
            name: tensor
            for name, tensor in held.items()
            if name in stored and _is_alike(tensor, self._tensors[name], stored[name])
        }
        self._pieces: dict[str, list[tuple[Piece, str]]] = defaultdict(list)
        for name, entry in stored.items() if self._held else ():
            for piece in entry.pieces:
                self._pieces[piece.file].append((piece, name))

    def fill(self, file: str, content: File, buffers: list[memoryview]) -> bool:
        """Whether `buffers`, which span the file and lie in the assembly's tensors, now hold just what is stored."""
        pieces = sorted(self._pieces.get(file, ()), key=lambda each: each[0].start)
        if not pieces or not all(name in self._held for _, name in pieces):
            return False
        planned = []
        for piece, name in pieces:
            box = region(piece.offset, piece.shape)
            target = self._tensors[name][box].copy_(self._held[name].detach()[box])
            planned.append(PlannedPiece(name, tuple(piece.offset), tuple(piece.shape), target.itemsize, target.nbytes))
        header = StagedShard(planned, [self._held[name].dtype for _, name in pieces], memoryview(b"")).header()
        if len(header) != len(buffers[0]):
            return False
        buffers[0][:] = header
        return checksum(*buffers) == content.checksum


def _is_alike(held: torch.Tensor, wanted: torch.Tensor, stored: StoredTensor) -> bool:
    is_plain = type(held) in (torch.Tensor, torch.nn.Parameter) and held.layout is torch.strided and not held.is_meta
    return is_plain and held.dtype == wanted.dtype and held.shape == wanted.shape == tuple(stored.shape)
