"""One job's checkpoints, as one attempt sees them."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import (
    DamagedCheckpointError,
    PreemptError,
    StoreError,
    SupersededError,
)
from lightning_preempt._io.fallback import SearchResult
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.pending import PendingSave, SaveStatus
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._io.rebuild import SAFE_LOAD_FIX
from lightning_preempt._io.shards import RankShards
from lightning_preempt._log import log
from lightning_preempt._manager import retention
from lightning_preempt._manager.access import check_access
from lightning_preempt._settings import Settings
from lightning_preempt._store.job import AttemptEnd, AttemptStart, Job
from lightning_preempt._store.manifest import AttemptTotals, Manifest, Summary, SyncedFolders, has_diverged
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.store import Store
from lightning_preempt.checkpoint_io import ShardedCheckpointIO

UploadFiles = Callable[[Attempt], SyncedFolders]


class SyncedFiles(Protocol):
    """Local files that go along with each save."""

    def capture(self) -> UploadFiles: ...

    def note_commit(self, synced: SyncedFolders) -> None: ...


class AttemptStatus(NamedTuple):
    """What has become of an attempt's saves, at one instant."""

    is_saving: bool = False
    is_half_stored: bool = False  # Of the save that is running.
    committed: CheckpointName | None = None  # The newest.
    upload_seconds: float = 0.0  # Of that one.
    failure: PreemptError | None = None  # Of the last save that ended.
    failing_since: float | None = None
    is_store_failing: bool = False  # A request has failed since the last commit.

    def after(self, save: SaveStatus, name: CheckpointName) -> "AttemptStatus":
        if save.started_at is None:
            return self
        if save.committed_at is not None:
            seconds = save.committed_at - save.started_at
            return AttemptStatus(save.is_running, True, name, seconds, is_store_failing=save.has_retried)
        is_outage = save.has_ended and not save.is_cancelled and not isinstance(save.error, SupersededError)
        return self._replace(
            is_saving=save.is_running,
            is_half_stored=save.stored_share >= 0.5,
            failure=save.error if isinstance(save.error, PreemptError) else self.failure,
            failing_since=self.failing_since or (save.started_at if is_outage else None),
            is_store_failing=self.is_store_failing or save.has_retried or is_outage,
        )


class CheckpointManager:
    """Call `load_latest`, `claim`, `save` as often as needed, and `close`. Every rank makes the same calls."""

    fit: int  # The number of this training within the job, from `load_latest` on.
    search: SearchResult  # Likewise, and without the checkpoint itself.
    attempt: Attempt  # From `claim` on.
    name: CheckpointName  # Of the latest save.

    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self._settings, self._ranks = settings, ranks
        self._io = ShardedCheckpointIO._across(ranks)
        self.pending: PendingSave | None = None  # The latest save.
        self._status_before = AttemptStatus()  # Without that save.
        self._last_summary: Summary = {}  # Of the checkpoint that was last loaded or committed.
        self._has_warned_of_code = False
        try:
            store = ranks.on_all(lambda: Store.open(settings.job_url, settings.storage_options))
            check_access(store, settings.dirpath, ranks)
        except StoreError as error:
            raise StoreError(f"{error} No training was done.") from None
        self.job = Job(store.reporting_retries(self._note_retry))

    def load_latest(
        self, fit: int = 1, target: LoadTarget | None = None, goes_on_from: int | None = None
    ) -> Checkpoint | None:
        """The newest valid checkpoint of training number `fit`, verified. `None` only where starting over is right.

        Until that training has a checkpoint of its own, it takes one of training `goes_on_from`.
        """
        settings, self.fit = self._settings, fit
        if not settings.auto_resume:
            self.search = SearchResult(self._ranks.on_first(self.job.history))
            return None
        if goes_on_from and not self._ranks.on_first(self.job.history).candidates(fit):
            fit = goes_on_from
        found = self._io._load_newest(
            self.job, settings.weights_only, target or LoadTarget(), fit, settings.max_rollback_steps
        )
        if found.checkpoint is None and found.history.candidates(fit) and settings.on_corrupt == "error":
            problems = [f"step {name.step}: {problem}" for name, problem in found.damaged.items()]
            problems += [f"step {name.step}: its weights are not finite" for name in found.diverged]
            if found.too_old:
                problems.append(f"the rest lie more than max_rollback_steps={settings.max_rollback_steps} behind")
            raise DamagedCheckpointError(
                f"No checkpoint of {settings.label} in {self.job.store} is usable ({'; '.join(problems)}). No training "
                'was done. Put back a good copy, or pass on_corrupt="restart" to start over.'
            )
        self.search = replace(found, checkpoint=None)  # Or the weights would stay in memory twice.
        self._last_summary = found.checkpoint.manifest.summary if found.checkpoint else {}
        return found.checkpoint

    def claim(self, record: AttemptStart, files: SyncedFiles | None = None) -> None:
        """Makes this the job's newest attempt. Older ones that are still alive stop at their next save."""

        def write_claim() -> tuple[Attempt, int]:
            history = self.job.history()  # Afresh: a restore takes time, and the later launch should win.
            attempt = history.next_attempt(new_line=not self._settings.auto_resume and self.fit == 1)
            if self._settings.auto_resume:
                attempt = replace(attempt, line=self.search.history.line)
            resumed_from = str(self.search.name) if self.search.name else None
            self.job.claim(attempt, {**record, "time": time.time(), "from": resumed_from, "ranks": self._ranks.size})
            return attempt, history.next_sequence()

        self._files = files
        self.attempt, self._sequence = self._ranks.on_first(write_claim)

    def save(self, state: StateTree, summary: Summary, parameters: Iterable[torch.Tensor] = ()) -> PendingSave:
        """Waits for the save before, and copies this rank's share. Until the next call, any thread may start it."""
        self.wait()
        shards = self._io._copy(state, parameters)
        if shards.needs_code and self._settings.weights_only and not self._has_warned_of_code:
            self._has_warned_of_code = True
            objects = "; ".join(f"{place} is a {kind}" for place, kind in list(shards.needs_code.items())[:5])
            log.warning(f"A resume will be refused, as it would run code from the store: {objects}. {SAFE_LOAD_FIX}")
        upload_files = self._files.capture() if self._files else lambda attempt: {}
        self._status_before = self.status()
        self._sequence += bool(self.pending and self.pending.status().has_ended)
        name = self.name = CheckpointName(self.attempt, self._sequence, self.fit, summary["step"])
        self.pending = PendingSave(lambda save: self._upload(save, shards, name, summary, upload_files))
        return self.pending

    @property
    def is_saving(self) -> bool:
        return self.pending is not None and self.pending.status().is_running

    def status(self) -> AttemptStatus:
        return self._status_before.after(self.pending.status(), self.name) if self.pending else self._status_before

    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether no save is running. A failed save shows in `status`, and only a bug is raised."""
        has_ended = not self.pending or self.pending.wait(seconds)
        if self.pending and (error := self.pending.status().error) and not isinstance(error, PreemptError):
            raise error
        return has_ended

    def fatal_error(self, status: AttemptStatus) -> PreemptError | None:
        """A reason not to train on."""
        limit = self._settings.max_outage_seconds
        if limit and status.failing_since and time.monotonic() - status.failing_since > limit:
            return StoreError(
                f"Saves of {self._settings.label} have been failing for more than max_outage={format_duration(limit)}, "
                f"so training stops rather than go on unprotected. {status.failure}"
            )
        return status.failure if isinstance(status.failure, SupersededError) else None

    def record_end(self, outcome: str, step: int, totals: AttemptTotals) -> None:
        if self._ranks.rank == 0:
            record: AttemptEnd = {"outcome": outcome, "step": step, **totals, "time": time.time()}
            with suppress(StoreError):  # Without it, `status` estimates.
                Job(self.job.store.with_short_timeouts()).record_end(self.attempt, record)

    def close(self, seconds: float) -> None:
        """Gives the upload in flight `seconds` to finish."""
        try:
            if not self.wait(seconds):
                log.warning(f"Leaving the upload in flight unfinished after {format_duration(seconds)}.")
        finally:
            if self.pending:
                self.pending.cancel()
                self._status_before, self.pending = self.status(), None  # One that never started holds the copy.
            self._io.teardown()

    # The rest runs on the upload thread.

    def _upload(
        self, save: PendingSave, shards: RankShards, name: CheckpointName, summary: Summary, upload_files: UploadFiles
    ) -> None:
        def before_commit(manifest: Manifest) -> None:
            manifest.synced = upload_files(self.attempt)
            self._check_still_newest()
            if manifest.summary.get("infinite") and self._last_summary.get("infinite"):
                # Steps with infinite weights that give no NaN show that those are meant.
                manifest.summary["finite"] = self._last_summary["finite"] or name.step > self._last_summary["step"]

        try:
            manifest = self._io._upload(shards, self.job.folder(name), summary, save, before_commit)
        except Exception as error:
            failure = error if isinstance(error, PreemptError) else StoreError(f"Lost touch with a rank: {error!r}")
            if self._ranks.rank == 0 and not save.status().is_cancelled and not isinstance(error, SupersededError):
                log.error(f"The save at step {name.step} failed. {failure}")
            raise failure from None
        if manifest:  # On rank 0.
            self._note_commit(name, manifest)
            if not save.status().is_urgent:  # Pruning can wait for the next attempt.
                self._prune(name)

    def _check_still_newest(self) -> None:
        newest = max(self.job.recorded_attempts(), default=self.attempt)
        if newest > self.attempt:
            raise SupersededError(
                f"Attempt {newest.number} of {self._settings.label} has taken over, so attempt {self.attempt.number} "
                "stops. If the two are different trainings, give each its own job_id= or name=."
            )

    def _note_commit(self, name: CheckpointName, manifest: Manifest) -> None:
        if self._status_before.failing_since:
            log.warning(f"Saving works again: step {name.step} is committed.")
        if has_diverged(manifest.summary) and not has_diverged(self._last_summary):
            log.warning(f"Weights at step {name.step} are NaN or infinite. The last finite checkpoint is kept.")
        self._last_summary = manifest.summary
        log.debug(f"Committed step {name.step} in {format_duration(self.status().upload_seconds)}.")
        self.job.note_manifest(name, manifest)
        if self._files:
            self._files.note_commit(manifest.synced)

    def _prune(self, newest: CheckpointName) -> None:
        try:
            retention.prune(self.job, newest, self._settings.keep_last, {*self.search.damaged, *self.search.diverged})
        except PreemptError as error:
            log.warning(f"Could not delete old checkpoints, and will try again after the next save. {error}")

    def _note_retry(self) -> None:
        if self.pending:
            self.pending.note_retry()
