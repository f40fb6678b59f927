"""One rank's part of a checkpoint: which tensors fall to it, in which files, copied out of the live state."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn.parameter import is_lazy

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._io.dtensors import local
from lightning_preempt._io.fingerprint import fingerprints
from lightning_preempt._io.flatten import FlatState, Json, torch_name
from lightning_preempt._io.fragments import Part
from lightning_preempt._io.plan import PlannedPiece, plan_shards
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._io.staging import StagedShard, StagingBuffer
from lightning_preempt._store import names
from lightning_preempt._store.manifest import Piece, StoredTensor, TensorTable

_SMALL_BYTES = 1 << 20


@dataclass
class RankShards:
    """One rank's copy of what it stores. It is valid until the staging buffer is next used."""

    tree: Json
    shards: dict[str, StagedShard]
    shared: TensorTable  # As yet without pieces.
    private: TensorTable
    parts: dict[str, Part]
    weights: Collection[str]  # Checked for NaN and infinity.
    needs_code: dict[str, str]
    needs_class: dict[str, str]

    def pieces(self, file: str, header_size: int) -> Iterator[tuple[str, Piece]]:
        for piece, start in self.shards[file].positions():
            part = self.parts.get(piece.tensor)
            for before, offset, shape in (
                part.boxes(piece.offset, piece.shape) if part else [(0, piece.offset, piece.shape)]
            ):
                yield piece.tensor, Piece(file, header_size + start + before * piece.itemsize, offset, shape)


def copy_shards(
    state: FlatState, ranks: Ranks, buffer: StagingBuffer, parameters: Iterable[torch.Tensor]
) -> RankShards:
    """Every rank must call this. Afterwards the live state may change."""
    if ranks.size == 1 and not all(part.is_whole for part in state.parts.values()):
        raise ConfigurationError("One process cannot save a DTensor alone. Use PreemptCheckpoint, or full_tensor().")
    is_trained = {local(each).data_ptr(): each.requires_grad for each in parameters if not is_lazy(each)}
    addresses = {name: tensor.data_ptr() for name, tensor in state.tensors.items()} if is_trained else {}
    weights = {name: is_trained[address] for name, address in addresses.items() if address in is_trained}
    frozen = {name for name, trained in weights.items() if not trained}
    whole = {name: tensor for name, tensor in state.tensors.items() if name not in state.parts}
    common = _in_common(whole, frozen, ranks)
    left_to_others = _stored_by_others(state.parts, ranks) if state.parts else set()
    groups: dict[tuple[str, bool, bool], dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in state.tensors.items():
        if name not in left_to_others:
            kind = "part" if name in state.parts else "shared" if name in common else "private"
            # A shard is spared its upload only if nothing in it changes, and adapters and buffers tend to be small.
            groups[kind, name not in frozen, tensor.nbytes < _SMALL_BYTES][name] = tensor
    files: dict[str, list[PlannedPiece]] = {}
    counts: dict[str, int] = defaultdict(int)
    for (kind, _, _), tensors in sorted(groups.items(), key=lambda item: item[0]):
        for pieces in plan_shards(tensors, ranks.rank, ranks.size) if kind == "shared" else plan_shards(tensors):
            files[names.shard_file(ranks.rank, kind, counts[kind])] = pieces
            counts[kind] += 1
    shards = dict(zip(files, buffer.stage(state.tensors, list(files.values())), strict=True))
    tables: dict[bool, TensorTable] = {True: {}, False: {}}
    for name, tensor in state.tensors.items():
        shape = state.parts[name].whole if name in state.parts else tuple(tensor.shape)
        entry = StoredTensor(torch_name(tensor.dtype), tensor.itemsize, shape, [])
        tables[name in common or name in state.parts][name] = entry
    return RankShards(
        state.tree, shards, tables[True], tables[False], state.parts, weights, state.needs_code, state.needs_class
    )


def _stored_by_others(parts: dict[str, Part], ranks: Ranks) -> set[str]:
    """Where a tensor is replicated, as under hybrid sharding, several ranks hold the same part. They take turns."""

    def storing_ranks(of_each_rank: list[dict[str, Part]]) -> dict[str, int]:
        holders: dict[tuple[str, Part], list[int]] = defaultdict(list)
        for rank, held in enumerate(of_each_rank):
            for name, part in held.items():
                holders[name, part].append(rank)
        storing: dict[str, int] = defaultdict(int)  # One bit for each rank.
        for (name, _), alike in holders.items():
            storing[name] |= 1 << alike[zlib.crc32(name.encode()) % len(alike)]
        return dict(storing)

    held = {name: part for name, part in parts.items() if math.prod(part.shape)}
    storing = ranks.combine(held, storing_ranks)
    return {name for name in held if not storing[name] >> ranks.rank & 1}


def _in_common(tensors: dict[str, torch.Tensor], frozen: Collection[str], ranks: Ranks) -> set[str]:
    """The tensors that are equal on all ranks, and frozen on all or none, so that all work out the same plan."""
    if ranks.size == 1:
        return set(tensors)
    mine = {name: digest ^ (name in frozen) for name, digest in fingerprints(tensors).items()}
    everywhere = ranks.combine(set(mine.values()), lambda of_each_rank: set.intersection(*of_each_rank))
    return {name for name, digest in mine.items() if digest in everywhere}
