"""A save: copy this rank's share now, then upload and commit in the background."""

import json
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, thread, wait  # noqa: F401  (`thread` must register its exit hook before ours)
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_preempt._errors import PreemptError, StoreError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.manifest import File, Manifest, Piece, Tensors, checksum
from lightning_preempt._store.store import PARALLEL_REQUESTS, Store
from lightning_preempt._store.threads import in_background, in_parallel
from lightning_preempt._tensors.flatten import FlatState
from lightning_preempt._tensors.staging import StagingBuffer
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.share import Share, take_share

MIN_COPY_BYTES = 256 << 10  # Below this, an upload is quicker than a copy and its checks.


class _Source(NamedTuple):
    """A stored shard that a later save may copy."""

    folder: Store
    file: str
    version: str


@dataclass
class _Receipt:
    """What one rank has stored."""

    files: dict[str, File] = field(default_factory=dict)
    pieces: list[tuple[str, Piece]] = field(default_factory=list)
    private: Tensors = field(default_factory=dict)
    parts: Tensors = field(default_factory=dict)
    finite: bool = True


class Writer:
    """Has one save in flight at most, since all saves use one buffer."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._buffer = StagingBuffer()
        self._task: Future[None] | None = None
        self._sources: deque[dict[File, _Source]] = deque(maxlen=2)  # Of the last two commits.
        _writers.add(self)

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def stage(self, state: FlatState, weights: Collection[str] = (), frozen: Collection[str] = ()) -> Share:
        """Every rank must call this, while not `busy`."""
        assert not self.busy
        return take_share(state, self._ranks, self._buffer, weights, frozen)

    def start(self, task: Callable[[], None]) -> None:
        """Runs `task` in the background, once the one before it has succeeded."""
        before = self._task

        def run() -> None:
            if before is not None:
                before.result()
            task()

        self._task = in_background(run)

    def store(
        self,
        share: Share,
        folder: Store,
        summary: Mapping[str, Any],
        before_commit: Callable[[Manifest], None],
    ) -> None:
        """For a task to call. Commits, or raises, on all ranks alike."""
        topic, stored = folder.url.rpartition("/")[2], dict[File, _Source]()
        mine = _outcome(lambda: self._upload(share, folder, stored))

        def commit() -> None:
            receipts = [mine, *(self._ranks.receive(topic, rank) for rank in range(1, self._ranks.size))]
            manifest = _manifest(share.shared, receipts, summary)
            before_commit(manifest)
            manifest.summary["time"] = time.time()
            checkpoint.commit(folder, manifest)

        if self._ranks.rank == 0:
            verdict = _outcome(commit)
            for rank in range(1, self._ranks.size):
                self._ranks.send(topic, rank, verdict)
        else:
            self._ranks.send(topic, 0, mine)
            verdict = self._ranks.receive(topic, 0)
        if isinstance(verdict, PreemptError):
            raise verdict
        self._sources.append(stored)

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

    def _upload(self, share: Share, folder: Store, stored: dict[File, _Source]) -> _Receipt:
        receipt = _Receipt(private=share.private, parts={name: share.shared[name] for name in share.parts})
        # From two saves back, so that odd and even checkpoints descend from different uploads and damage cannot
        # spread to all.
        sources = self._sources[0] if len(self._sources) == 2 else {}

        def upload(file: str) -> None:
            if share.cancelled:
                raise StoreError(f"The save to {folder} was cancelled.")
            chunks: list[Any]
            if shard := share.shards.get(file):
                chunks = [header := shard.header(), shard.data]
                receipt.pieces.extend(share.pieces(file, len(header)))
                if not shard.is_finite(share.weights):
                    receipt.finite = False
            else:
                chunks = [json.dumps(share.tree, separators=(",", ":"), allow_nan=False).encode()]
            content = receipt.files[file] = File(sum(map(len, chunks)), checksum(*chunks))
            source = sources.get(content) if content.size >= MIN_COPY_BYTES else None
            version = source and folder.copy(source.folder, source.file, source.version, file, content.size)
            if version := version or folder.put(file, *chunks):
                stored[content] = _Source(folder, file, version)
            share.bytes_stored.append(content.size)

        in_parallel(upload, [*share.shards, names.state_file(self._ranks.rank)], PARALLEL_REQUESTS)
        return receipt


def _manifest(shared: Tensors, receipts: list[Any], summary: Mapping[str, Any]) -> Manifest:
    manifest = Manifest({**summary, "finite": True}, {}, shared, [])
    for receipt in receipts:
        if isinstance(receipt, PreemptError):
            raise receipt
        manifest.summary["finite"] &= receipt.finite
        manifest.files.update(sorted(receipt.files.items()))
        manifest.private.append(receipt.private)
        shared.update({name: tensor for name, tensor in receipt.parts.items() if name not in shared})
        for name, piece in sorted(receipt.pieces):
            (receipt.private if name in receipt.private else shared)[name].pieces.append(piece)
    for name, tensor in shared.items():
        if not tensor.is_filled:
            raise PreemptError(f"The ranks' parts of {name} do not add up to the whole tensor, so it was not saved.")
    return manifest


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
