"""One job's checkpoints, as one attempt sees them."""

import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import (
    DamagedCheckpointError,
    PreemptError,
    StateChangedError,
    StoreError,
    SupersededError,
)
from lightning_preempt._io.deferred import DeferredCopy
from lightning_preempt._io.fallback import SearchResult
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._io.rebuild import SAFE_LOAD_FIX
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._io.shards import RankShards
from lightning_preempt._log import log
from lightning_preempt._manager.access import check_access, check_new_job
from lightning_preempt._manager.committer import Committer, FilesAtBoundary, SyncedFiles
from lightning_preempt._manager.liveness import whereabouts
from lightning_preempt._manager.progress import lack_of_progress
from lightning_preempt._manager.status import AttemptStatus
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._settings import Settings
from lightning_preempt._store.history import History
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import AttemptTotals, Summary
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.records import AttemptEnd, AttemptStart, Beat, ErrorRecord
from lightning_preempt._store.store import Store
from lightning_preempt._store.unexpanded import refuse_unexpanded
from lightning_preempt._store.urls import scheme_of

_PRUNING_SECONDS = 1.0  # For that to end, when the attempt does.
_ASSUMED_BYTES_PER_SECOND = 100e6


class CheckpointManager:
    """Call `load_latest`, `claim`, `save` as often as needed, and `close`. Every rank makes the same calls."""

    fit: int  # The number of this training within the job, from `load_latest` on.
    search: SearchResult  # Likewise, and without the checkpoint itself.
    attempt: Attempt  # From `claim` on.
    name: CheckpointName  # Of the latest save.

    def __init__(self, settings: Settings, io: ShardedIO, ranks: Ranks) -> None:
        self._settings = settings
        self._io = io
        self._ranks = ranks
        self.pending: PendingSave | None = None  # The latest save.
        self._status_before = AttemptStatus()  # Without that save.
        self.last_summary: Summary = {}  # Of the checkpoint that was loaded.
        self.has_discarded = False
        self._has_warned_of_code = False
        self.makes_no_progress = False  # On rank 0: the attempts before this one were in vain.
        self._launch: str | None = None  # Rank 0's record, until the claim.
        self._launch_lock = threading.Lock()  # Or a heartbeat could bring back that record.
        self._has_claimed = False
        self._committer: Committer | None = None  # On rank 0.
        self.own_bytes = 0  # Of this rank's share in the latest save.
        self.committed_bytes = 0  # On rank 0, of the whole of the latest commit.
        self._deferred: DeferredCopy | None = None
        self._may_defer = True
        try:
            if scheme_of(settings.dirpath):
                ranks.on_all(lambda: refuse_unexpanded(settings.dirpath, "dirpath", settings.storage_options))
            store = ranks.on_all(lambda: Store.open(settings.job_url, settings.storage_options))
            check_access(store, settings.dirpath, settings.max_outage_seconds, ranks)
        except StoreError as error:
            raise StoreError(f"{error} No training was done.") from None
        self.job = Job(store.reporting_retries(self._note_retry, self._sleep))
        self.patient_job = Job(store.with_patience(settings.max_outage_seconds))  # Until training begins.

    def load_latest(
        self, fit: int = 1, target: LoadTarget | None = None, goes_on_from: int | None = None
    ) -> Checkpoint | None:
        """The newest valid checkpoint of training number `fit`, verified. `None` only where starting over is right.

        Until that training has a checkpoint of its own, it takes one of training `goes_on_from`.
        """
        settings = self._settings
        job = self.patient_job
        self.fit = fit
        if not settings.auto_resume:
            self.search = SearchResult(self._ranks.on_first(job.glance))
            return None

        def launch() -> History:
            history = job.look_further(job.glance(), self.fit)
            if not (history.attempts or history.launches):
                check_new_job(job.store, settings)
            self._launch = self._launch or job.record_launch(self.fit, whereabouts())
            self._report_progress(history)  # Now, since a crash loop may end in the load.
            return history

        history = self._ranks.on_first(launch)
        if goes_on_from and not history.candidates(fit):
            fit = goes_on_from
        found = self._io.load_newest(job, history, target or LoadTarget(), fit, settings.max_rollback_steps)
        if found.passed_over:
            self._report_progress(history, found.passed_over)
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
        self.last_summary = found.checkpoint.manifest.summary if found.checkpoint else {}
        return found.checkpoint

    def discard_loaded(self) -> None:
        """The attempt starts from something else after all."""
        self.search = replace(self.search, name=None)
        self.last_summary = {}
        self.has_discarded = True

    def withdraw(self) -> None:
        """For a launch that ends in good order without a claim, and so is no sign of a crash loop."""
        with self._launch_lock:
            launch = self._launch
            self._launch = None
        self._forget([launch] if launch else [])

    def forget_failures(self) -> None:
        """For a launch that succeeds with nothing to commit."""
        self._forget(self.search.history.failures if self._ranks.rank == 0 else [])

    def beat(self, figures: Beat) -> None:
        """For rank 0, on any thread."""
        with self._launch_lock:
            if of := (self.attempt if self._has_claimed else self._launch):
                Job(self.job.store.for_heartbeat()).beat(of, {**figures, **whereabouts()})

    def claim(self, record: AttemptStart, files: SyncedFiles | None = None, *, is_first_fit: bool = True) -> None:
        """Makes this the training's newest attempt. Older ones that are still alive stop at their next save."""

        job = self.patient_job

        def write_claim() -> tuple[Attempt, int]:
            history = job.glance()  # Afresh: a restore takes time, and the later launch should win.
            attempt = history.next_attempt(new_line=not self._settings.auto_resume and is_first_fit)
            if self._settings.auto_resume:
                attempt = replace(attempt, line=self.search.history.line)
            claim: AttemptStart = {
                **record,
                **whereabouts(),
                "from": str(self.search.name) if self.search.name else None,
                "from_summary": self.last_summary,
                "ranks": self._ranks.size,
            }
            job.claim(attempt, self.fit, claim)
            if self.search.history.unmarked:
                job.put_back_markers(job.history())
                job.put_back_markers(self.search.history)
            self.withdraw()
            self._committer = Committer(self.job, self._settings, attempt, self.fit, claim, self.search, files)
            return attempt, history.next_sequence()

        self.attempt, self._sequence = self._ranks.on_first(write_claim)
        self._has_claimed = True
        self.job.store.pin()

    def save(
        self, state: StateTree, summary: Summary, parameters: Iterable[torch.Tensor] = (), *, defer: bool = False
    ) -> PendingSave:
        """Waits for the save before, and copies this rank's share. Until the next call, any thread may start it.

        With `defer`, the large weights and optimizer states are copied later, and must not change before `fence`.
        """
        self.wait()
        self._may_defer &= not self.status().was_dropped
        shards = self._io.copy(state, parameters, defer=defer and self._may_defer)
        self._deferred = shards.deferred
        if shards.needs_code and self._settings.weights_only and not self._has_warned_of_code:
            self._has_warned_of_code = True
            objects = "; ".join(f"{place} is a {kind}" for place, kind in list(shards.needs_code.items())[:5])
            log.warning(f"A resume will be refused, as it would run code from the store: {objects}. {SAFE_LOAD_FIX}")
        self.own_bytes = sum(len(shard.data) for shard in shards.shards.values())
        files = self._committer.files.capture() if self._committer and self._committer.files else None
        self._status_before = self.status()
        self._sequence += bool(self.pending and self.pending.status().has_ended)
        name = self.name = CheckpointName(self.attempt, self._sequence, self.fit, summary["step"])
        self.pending = PendingSave(lambda save: self._upload(save, shards, name, summary, files))
        return self.pending

    def fence(self) -> bool:
        """Waits for the rest of a deferred copy, and tells whether there was one."""
        deferred = self._deferred
        self._deferred = None
        if deferred:
            deferred.fence()
        return deferred is not None

    def cancel(self) -> None:
        """Gives up the save that is running, and waits until it has ended."""
        if self.pending:
            self.pending.cancel()
        self.wait()

    @property
    def is_saving(self) -> bool:
        return self.pending is not None and self.pending.status().is_running

    @property
    def is_sending_files(self) -> bool:
        """Those that a preemption's commit has not waited for."""
        return bool(self._committer and self._committer.is_sending_files)

    def await_pruning(self, seconds: float | None = None) -> bool:
        """Tells whether it is done."""
        return not self._committer or self._committer.pruner.wait(seconds)

    def seconds_to_store(self, size: int) -> float:
        """At the pace of the last commit. A small save says little about that."""
        seconds = self.status().upload_seconds
        return size / (self.own_bytes / seconds if seconds > 1 and self.own_bytes else _ASSUMED_BYTES_PER_SECOND)

    def status(self) -> AttemptStatus:
        return self._status_before.after(self.pending.status(), self.name) if self.pending else self._status_before

    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether no save is running. A failed save shows in `status`, and only a bug is raised."""
        has_ended = not self.pending or self.pending.wait(seconds)
        if self.pending and (error := self.pending.status().error) and not isinstance(error, PreemptError):
            raise error
        return has_ended

    def is_stuck(self, seconds: float) -> bool:
        """Whether a save is running, and in the next `seconds` neither gets on nor finds that the store answers."""
        if (
            not (pending := self.pending)
            or not (before := pending.status()).is_running
            or self.job.store.answers(seconds)
        ):
            return False
        return pending.status().is_running and pending.status().stored_share == before.stored_share

    def fatal_error(self, status: AttemptStatus) -> PreemptError | None:
        """A reason not to train on."""
        limit = self._settings.max_outage_seconds
        if limit and status.failing_since and time.monotonic() - status.failing_since > limit:
            return StoreError(
                f"Saves of {self._settings.label} have been failing for more than max_outage={format_duration(limit)}, "
                f"so training stops rather than go on unprotected. {status.failure}"
            )
        return None if status.is_outage or status.was_dropped else status.failure

    def record_end(self, outcome: str, step: int, totals: AttemptTotals) -> None:
        if self._ranks.rank == 0:
            record: AttemptEnd = {"outcome": outcome, "step": step, **totals, "time": time.time()}
            with suppress(StoreError):  # Without it, `status` estimates.
                Job(self.job.store.with_short_timeouts()).record_end(self.attempt, record)

    def record_error(self, record: ErrorRecord, *, is_of_settings: bool = False) -> None:
        """Settings that are refused make no job of a folder that was none."""
        job = Job(self.job.store.with_short_timeouts())
        with suppress(StoreError):
            if self._has_claimed or not is_of_settings or job.recorded_attempts():
                job.record_error(self.attempt if self._has_claimed else None, {**record, **whereabouts()})

    def close(self, seconds: float) -> None:
        """Gives the upload in flight `seconds` to finish."""
        try:
            if not self.wait(seconds):
                log.warning(f"Leaving the upload in flight unfinished after {format_duration(seconds)}.")
        finally:
            if self.pending:
                self.pending.cancel()
                # One that never started holds the copy.
                self._status_before = self.status()
                self.pending = None
            self.fence()
            self._io.release()
            self.await_pruning(_PRUNING_SECONDS)

    def _forget(self, records: Sequence[str]) -> None:
        with suppress(StoreError):
            Job(self.job.store.with_short_timeouts()).forget_launches(records)

    def _report_progress(self, history: History, passed_over: Collection[CheckpointName] = ()) -> None:
        if self._ranks.rank == 0 and not self.makes_no_progress:
            with suppress(StoreError):
                if warning := lack_of_progress(self.job, history, self.fit, passed_over):
                    self.makes_no_progress = True
                    log.warning(warning)

    # The rest runs in the background.

    def _upload(
        self,
        save: PendingSave,
        shards: RankShards,
        name: CheckpointName,
        summary: Summary,
        files: FilesAtBoundary | None,
    ) -> None:
        committer = self._committer
        if shards.deferred:
            shards.deferred.copy()  # First, since training will wait for it.
        if committer:
            committer.before_upload(save, has_failed=self._status_before.failure is not None)
        try:
            with self._io.upload(shards, self.job.folder(name), summary, save) as manifest:
                if committer and manifest:
                    self.committed_bytes = sum(file.size for file in manifest.files.values())
                    committer.before_commit(save, name, manifest, files)
        except Exception as error:
            failure = error if isinstance(error, PreemptError) else StoreError(f"Lost touch with a rank: {error!r}")
            if committer:
                committer.after_failure(name)
                _report_failure(save, name, failure)
            raise failure from None
        if committer and manifest:
            if self._status_before.failing_since:
                log.warning(f"Saving works again: step {name.step} is committed.")
            log.debug(f"Committed step {name.step} in {format_duration(self.status().upload_seconds)}.")
            committer.after_commit(save, name, manifest)

    def _note_retry(self) -> None:
        if self.pending:
            self.pending.note_retry()

    def _sleep(self, seconds: float) -> None:
        (self.pending.sleep if self.pending else time.sleep)(seconds)


def _report_failure(save: PendingSave, name: CheckpointName, failure: PreemptError) -> None:
    if isinstance(failure, StateChangedError):
        log.warning(
            f"The save at step {name.step} is dropped: {failure}, while it was being copied. The next one follows at "
            "once, and from now on training waits for the whole copy."
        )
    elif not save.status().is_cancelled and not isinstance(failure, SupersededError):
        log.error(f"The save at step {name.step} failed. {failure}")
