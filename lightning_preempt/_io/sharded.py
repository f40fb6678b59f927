"""The one way from a state tree to a committed folder and back."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch

from lightning_preempt._io import fallback
from lightning_preempt._io.flatten import flatten
from lightning_preempt._io.keys import OPTIONAL_KEYS
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._io.reader import Checkpoint, LoadOptions, LoadTarget
from lightning_preempt._io.shards import RankShards, ShardCopier
from lightning_preempt._io.writer import Writer
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Manifest, Summary
from lightning_preempt._store.store import Store


class ShardedIO:
    """For a process alone, until it has `connect`ed. From then on, every rank must make the same calls."""

    def __init__(self, *, weights_only: bool = True) -> None:
        self._weights_only = weights_only
        self.connect(Ranks())

    def connect(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._copier = ShardCopier(ranks)
        self._writer = Writer(ranks)

    def copy(self, state: object, parameters: Iterable[torch.Tensor] = (), *, defer: bool = False) -> RankShards:
        """The only part of a save that training waits for. No `upload` may be running."""
        return self._copier.copy(flatten(state, OPTIONAL_KEYS), parameters, defer=defer)

    def upload(
        self, shards: RankShards, folder: Store, summary: Summary, save: PendingSave
    ) -> AbstractContextManager[Manifest | None]:
        """Checksums and uploads on entry, and commits on exit. In between, rank 0 has the manifest."""
        return self._writer.write(shards, folder, summary, save)

    def load(self, store: Store, target: LoadTarget, fit: int | None = None) -> Checkpoint:
        return fallback.load(store, LoadOptions(self._weights_only, self._ranks, target), fit)

    def load_newest(
        self, job: Job, history: History, target: LoadTarget, fit: int, max_rollback_steps: int | None
    ) -> fallback.SearchResult:
        options = LoadOptions(self._weights_only, self._ranks, target)
        found = fallback.load_newest_valid(job, options, fit, max_rollback_steps, history)
        if found.checkpoint and found.name:
            before = next(map(job.folder, filter(found.name.replaces, found.history.committed)), None)
            self._writer.continue_from(
                found.checkpoint.folder, found.checkpoint.manifest, before, is_trusted=not found.damaged
            )
        return found

    def release(self) -> None:
        """Frees the memory that holds the copy."""
        self._copier.release()
