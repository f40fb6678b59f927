"""One rank's part of a checkpoint: which tensors fall to it, in which files, copied out of the live state."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import ConfigurationError
from lightning_preempt._io.deferred import DeferredCopy, can_defer
from lightning_preempt._io.fingerprint import fingerprints
from lightning_preempt._io.flatten import FlatState, Json
from lightning_preempt._io.fragments import Part
from lightning_preempt._io.plan import PlannedPiece, cut, plan_shards
from lightning_preempt._io.staging import StagedShard, StagingBuffer, view_of
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store import names
from lightning_preempt._store.manifest import Piece, StoredTensor, TensorTable
from lightning_preempt._values.arrays import torch_name
from lightning_preempt._values.dtensors import local

_SMALL_BYTES = 1 << 20
MIN_DEFERRED_BYTES = 256 << 10  # Of a tensor. A digest of less saves no time.
_OPTIMIZER_STATE = "optimizer_states/"


@dataclass
class RankShards:
    """One rank's copy of what it stores. It is valid until the staging buffer is next used."""

    tree: Json
    shards: dict[str, StagedShard]
    forms: dict[str, tuple[torch.dtype, torch.Size]]  # Of every tensor, whoever stores it.
    common: Collection[str]
    parts: dict[str, Part]
    weights: Collection[str]  # Checked for NaN and infinity.
    buffers: Collection[str]  # Likewise.
    needs_code: dict[str, str]
    needs_class: dict[str, str]
    deferred: DeferredCopy | None = None

    @gc_paused()
    def table(self, *, is_shared: bool) -> TensorTable:
        """As yet without pieces."""
        return {
            name: StoredTensor(
                torch_name(dtype), dtype.itemsize, self.parts[name].whole if name in self.parts else tuple(shape), []
            )
            for name, (dtype, shape) in self.forms.items()
            if is_shared == (name in self.common or name in self.parts)
        }

    def pieces(self, file: str, header_size: int) -> Iterator[tuple[str, Piece]]:
        for piece, start in self.shards[file].positions():
            part = self.parts.get(piece.tensor)
            for before, offset, shape in (
                part.boxes(piece.offset, piece.shape) if part else [(0, piece.offset, piece.shape)]
            ):
                yield piece.tensor, Piece(file, header_size + start + before * piece.itemsize, offset, shape)


class _Layout(NamedTuple):
    """Which pieces go in which of this rank's files. It is kept while its inputs stay the same."""

    inputs: object
    files: dict[str, list[PlannedPiece]]
    shared_pieces: list[PlannedPiece]  # Whichever rank stores them. Empty for a process alone.


class ShardCopier:
    """Makes one rank's copy, save after save, in one buffer."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._buffer = StagingBuffer()
        self._common: Collection[str] = ()  # At the last save.
        self._layout: _Layout | None = None

    def copy(self, state: FlatState, parameters: Iterable[torch.Tensor], *, defer: bool) -> RankShards:
        """Every rank must call this. Afterwards the live state may change, and with `defer` once it is fenced."""
        ranks = self._ranks
        tensors = state.tensors
        if ranks.size == 1 and not all(part.is_whole for part in state.parts.values()):
            raise ConfigurationError(
                "One process cannot save a DTensor alone. Use PreemptCheckpoint, or full_tensor()."
            )
        weights = _weights_among(tensors, parameters)
        frozen = {name for name, is_trained in weights.items() if not is_trained}
        deferred = _deferrable(state, weights) if defer else set()
        unread = {name for name in deferred if name in self._common and tensors[name].is_cpu and ranks.size > 1}
        whole = (
            {name: tensor for name, tensor in tensors.items() if name not in state.parts} if state.parts else tensors
        )
        common = self._common = _in_common(whole, frozen, unread, ranks)
        replicated = unread.intersection(common)

        forms = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
        inputs = forms, common, frozen, state.parts, _stored_by_others(state.parts, ranks) if state.parts else set()
        if self._layout is None or self._layout.inputs != inputs:
            self._layout = _Layout(inputs, *_lay_out(state, common, frozen, inputs[-1], ranks))
        files = self._layout.files
        staged, later = self._buffer.stage(tensors, list(files.values()), deferred)
        replicas = [piece for piece in self._layout.shared_pieces if piece.tensor in replicated]
        others = {piece: view_of(tensors[piece.tensor], piece) for piece in replicas if piece not in later}
        return RankShards(
            state.tree,
            dict(zip(files, staged, strict=True)),
            forms,
            common,
            state.parts,
            weights,
            {name for name in tensors if name.startswith("state_dict/")} - weights.keys() if weights else (),
            state.needs_code,
            state.needs_class,
            DeferredCopy(later, others, replicated) if later or others else None,
        )

    def release(self) -> None:
        self._buffer.release()
        self._layout = None


def _weights_among(tensors: dict[str, torch.Tensor], parameters: Iterable[torch.Tensor]) -> dict[str, bool]:
    """Each with whether it is being trained."""
    is_trained = {local(each).data_ptr(): each.requires_grad for each in parameters if not is_lazy(each)}
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()} if is_trained else {}
    return {name: is_trained[address] for name, address in addresses.items() if address in is_trained}


def _deferrable(state: FlatState, weights: Collection[str]) -> set[str]:
    """Not the parts of sharded weights, whose memory their strategy manages during a forward pass."""
    return {
        name
        for name, tensor in state.tensors.items()
        if tensor.nbytes >= MIN_DEFERRED_BYTES
        and (name.startswith(_OPTIMIZER_STATE) or (name in weights and name not in state.parts))
        and can_defer(tensor)
    }


def _lay_out(
    state: FlatState, common: Collection[str], frozen: Collection[str], left_to_others: Collection[str], ranks: Ranks
) -> tuple[dict[str, list[PlannedPiece]], list[PlannedPiece]]:
    groups: dict[tuple[str, bool, bool], dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in state.tensors.items():
        if name not in left_to_others:
            kind = "part" if name in state.parts else "shared" if name in common else "private"
            # A shard is spared its upload only if nothing in it changes, and adapters and buffers tend to be small.
            groups[kind, name not in frozen, tensor.nbytes < _SMALL_BYTES][name] = tensor
    files = dict[str, list[PlannedPiece]]()
    counts = Counter[str]()
    shared_pieces = list[PlannedPiece]()
    for (kind, is_trained, _), tensors in sorted(groups.items(), key=lambda item: item[0]):
        is_divided = kind == "shared" and ranks.size > 1
        label = "frozen" if kind == "shared" and not is_trained else kind
        for pieces in plan_shards(tensors, ranks.rank, ranks.size) if is_divided else plan_shards(tensors):
            files[names.shard_file(ranks.rank, label, counts[label])] = pieces
            counts[label] += 1
        shared_pieces += cut(tensors, ranks.size) if is_divided else []
    return files, shared_pieces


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


def _in_common(
    tensors: dict[str, torch.Tensor], frozen: Collection[str], unread: Collection[str], ranks: Ranks
) -> set[str]:
    """The tensors that are equal on all ranks, and frozen on all or none, so that all work out the same plan."""
    if ranks.size == 1:
        return set(tensors)
    mine = {name: digest ^ (name in frozen) for name, digest in fingerprints(tensors, unread=unread).items()}
    everywhere = ranks.combine(set(mine.values()), lambda of_each_rank: set.intersection(*of_each_rank))
    return {name for name, digest in mine.items() if digest in everywhere}
