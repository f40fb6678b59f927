"""A save: copy this rank's share now, then upload and commit in the background."""

import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, thread, wait  # noqa: F401  (`thread` must register its exit hook before ours)
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_preempt._errors import PreemptError, StoreError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.manifest import File, Manifest, Piece, StoredTensor, Tensors, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_background, in_parallel
from lightning_preempt._tensors.fingerprint import fingerprints
from lightning_preempt._tensors.flatten import FlatState, torch_name
from lightning_preempt._tensors.plan import plan_shards
from lightning_preempt._tensors.staging import StagedShard, StagingBuffer
from lightning_preempt._transfer.ranks import Ranks


@dataclass
class Share:
    """One rank's part of a checkpoint, copied out of the live state."""

    tree: Any
    shards: dict[str, StagedShard]
    shared: Tensors  # As yet without pieces.
    private: Tensors
    weights: Collection[str]  # Checked for NaN and infinity.
    cancelled: bool = False
    bytes_stored: list[int] = field(default_factory=list)

    @property
    def is_half_stored(self) -> bool:
        return 2 * sum(self.bytes_stored) >= sum(len(shard.data) for shard in self.shards.values())


@dataclass
class _Receipt:
    """What one rank has stored."""

    files: dict[str, File] = field(default_factory=dict)
    pieces: list[tuple[str, Piece]] = field(default_factory=list)
    private: Tensors = field(default_factory=dict)
    finite: bool = True


class Writer:
    """Has one save in flight at most, since all saves use one buffer."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._buffer = StagingBuffer()
        self._task: Future[None] | None = None
        _writers.add(self)

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def stage(self, state: FlatState, weights: Collection[str] = ()) -> Share:
        """Every rank must call this, while not `busy`. Afterwards the live state may change."""
        assert not self.busy
        rank, common = self._ranks.rank, self._in_common(state.tensors)
        shared = {name: tensor for name, tensor in state.tensors.items() if name in common}
        private = {name: tensor for name, tensor in state.tensors.items() if name not in common}
        plans = {True: plan_shards(shared, rank, self._ranks.size), False: plan_shards(private)}
        files = {
            names.shard_file(rank, index, shared=is_shared): cuts
            for is_shared, plan in plans.items()
            for index, cuts in enumerate(plan)
        }
        shards = self._buffer.stage(state.tensors, list(files.values()))
        staged = dict(zip(files, shards, strict=True))
        return Share(state.tree, staged, _describe(shared), _describe(private), weights)

    def start(self, task: Callable[[], None]) -> None:
        """Runs `task` in the background, once the one before it has succeeded."""
        before = self._task

        def run() -> None:
            if before is not None:
                before.result()
            task()

        self._task = in_background(run)

    def store(
        self, share: Share, folder: Store, summary: Mapping[str, Any], before_commit: Callable[[], None] = lambda: None
    ) -> bool:
        """For a task to call. Commits, or raises, on all ranks alike. Tells whether the weights are finite."""
        topic = folder.url.rpartition("/")[2]
        mine = _outcome(lambda: self._upload(share, folder))

        def commit() -> bool:
            receipts = [mine, *(self._ranks.receive(topic, rank) for rank in range(1, self._ranks.size))]
            manifest = _manifest(share.shared, receipts, summary)
            before_commit()
            checkpoint.commit(folder, manifest)
            return manifest.is_finite

        if self._ranks.rank == 0:
            verdict = _outcome(commit)
            for rank in range(1, self._ranks.size):
                self._ranks.send(topic, rank, verdict)
        else:
            self._ranks.send(topic, 0, mine)
            verdict = self._ranks.receive(topic, 0)
        if isinstance(verdict, PreemptError):
            raise verdict
        return bool(verdict)

    def wait(self, timeout: float | None = None) -> bool:
        """Tells whether the task has ended, and raises, once, what went wrong in it."""
        if self._task is not None:
            if not wait([self._task], timeout).done:
                return False
            task, self._task = self._task, None
            task.result()
        return True

    def abandon(self) -> None:
        """Lets the process exit without waiting for the task."""
        _writers.discard(self)

    def release(self) -> None:
        self._buffer.release()

    def _in_common(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        if self._ranks.size == 1:
            return set(tensors)
        mine = fingerprints(tensors)
        everywhere = set.intersection(*self._ranks.gather(set(mine.values())))
        return {name for name, digest in mine.items() if digest in everywhere}

    def _upload(self, share: Share, folder: Store) -> _Receipt:
        receipt = _Receipt(private=share.private)

        def upload(file: str) -> None:
            if share.cancelled:
                raise StoreError(f"The save to {folder} was cancelled.")
            chunks: list[Any]
            if shard := share.shards.get(file):
                chunks = [header := shard.header(), shard.data]
                if not shard.is_finite(share.weights):
                    receipt.finite = False
                for cut, start in shard.positions():
                    receipt.pieces.append((cut.tensor, Piece(file, len(header) + start, cut.offset, cut.shape)))
            else:
                chunks = [json.dumps(share.tree, separators=(",", ":"), allow_nan=False).encode()]
            receipt.files[file] = File(sum(map(len, chunks)), checksum(*chunks))
            folder.put(file, *chunks)
            share.bytes_stored.append(receipt.files[file].size)

        in_parallel(upload, [names.state_file(self._ranks.rank), *share.shards], PARALLEL_REQUESTS)
        return receipt


def _manifest(shared: Tensors, receipts: list[Any], summary: Mapping[str, Any]) -> Manifest:
    manifest = Manifest({**summary, "time": time.time(), "finite": True}, {}, shared, [])
    for receipt in receipts:
        if isinstance(receipt, PreemptError):
            raise receipt
        manifest.summary["finite"] &= receipt.finite
        manifest.files.update(sorted(receipt.files.items()))
        manifest.private.append(receipt.private)
        for name, piece in sorted(receipt.pieces):
            (shared if name in shared else receipt.private)[name].pieces.append(piece)
    return manifest


def _describe(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name: StoredTensor(torch_name(t.dtype), t.itemsize, tuple(t.shape), []) for name, t in tensors.items()}


def _outcome(function: Callable[[], Any]) -> Any:
    """The result or the error, because the other ranks must hear of either."""
    try:
        return function()
    except PreemptError as error:
        return error
    except Exception as error:
        return PreemptError(f"The save failed with {error!r}.")


def _drain() -> None:
    wait([writer._task for writer in list(_writers) if writer._task is not None])


_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()
# Not `atexit`: by then the executors that the cloud clients need are shut, and multiprocessing's children skip it.
threading._register_atexit(_drain)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_writers.clear)
