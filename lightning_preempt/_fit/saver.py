"""The saves of one attempt: their names, their background work, and what has become of them."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import ConfigurationError, PreemptError, StoreError, SupersededError
from lightning_preempt._fit.backup import Backup
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import log
from lightning_preempt._resume.keys import DISPENSABLE
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Manifest, Synced
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._tensors.distributed import local
from lightning_preempt._tensors.flatten import flatten
from lightning_preempt._tensors.rebuild import SAFE_LOAD_FIX
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.recovery import Recovery
from lightning_preempt._transfer.share import Share
from lightning_preempt._transfer.writer import Writer


class Saver:
    """Making one claims the job. Every rank must do so, and must make the same calls of `stage`."""

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        settings: Settings,
        recovery: Recovery,
        fit: int,
        record: Mapping[str, Any],
        backup: Backup | None = None,
    ) -> None:
        self._backup, self._manifest_was_finite = backup, True
        self._job = Job(job.store.reporting_retries(self._note_trouble))
        self._ranks, self._settings, self._fit = ranks, settings, fit
        self._passed_over: Collection[CheckpointName] = {*recovery.damaged, *recovery.diverged}
        self._writer = Writer(ranks)
        self._share: Share | None = None
        self.attempt, self._sequence = ranks.on_first(lambda: self._claim(recovery, record))
        self.committed: CheckpointName | None = None
        self.upload_seconds = 0.0
        self.failure: PreemptError | None = None  # Of the last save that ended.
        self.is_troubled = False  # A request has failed since the last commit.
        self.is_hurried = False  # Pruning can wait for the next attempt.
        self.unsafe: ConfigurationError | None = None
        self._superseded: SupersededError | None = None
        self._failing_since: float | None = None

    @property
    def busy(self) -> bool:
        return self._writer.busy

    @property
    def is_far_from_durable(self) -> bool:
        return self.busy and self._share is not None and (self.is_troubled or not self._share.is_half_stored)

    def stage(
        self, checkpoint: dict[str, Any], weights: Iterable[torch.Tensor], summary: Mapping[str, Any]
    ) -> Callable[[], None]:
        """Copies this rank's share. Calling the result starts the upload, and until the next `stage` any thread may."""
        self._writer.wait()
        state = flatten(checkpoint, DISPENSABLE)
        if state.needs_code and self._settings.weights_only:
            objects = "; ".join(f"{place} is a {kind}" for place, kind in list(state.needs_code.items())[:5])
            self.unsafe = ConfigurationError(
                f"A resume would have to run code from the store: {objects}. {SAFE_LOAD_FIX}"
            )
        trained = {local(each).data_ptr(): each.requires_grad for each in weights if not is_lazy(each)}
        names = {name: trained[at] for name, tensor in state.tensors.items() if (at := tensor.data_ptr()) in trained}
        share = self._writer.stage(state, names, frozen={name for name in names if not names[name]})
        upload_files = self._backup.take() if self._backup else lambda attempt: {}

        def launch() -> None:
            name = CheckpointName(self.attempt, self._sequence, self._fit, summary["step"])
            self._share, self._sequence = share, self._sequence + 1
            self._writer.start(lambda: self._store(share, name, summary, upload_files))

        return launch

    def cancel(self) -> None:
        """Requests under way still end."""
        if self._share:
            self._share.cancelled = True

    def wait(self, seconds: float | None = None) -> bool:
        return self._writer.wait(seconds)

    def fatal(self) -> PreemptError | None:
        """A reason not to train on."""
        limit = self._settings.max_outage_seconds
        if limit and self._failing_since and self.failure and time.monotonic() - self._failing_since > limit:
            return StoreError(
                f"Saves of {self._settings.label} have been failing for more than max_outage={format_duration(limit)}, "
                f"so training stops rather than go on unprotected. {self.failure}"
            )
        return self._superseded or self.unsafe

    def record_end(self, record: Mapping[str, Any]) -> None:
        if self._ranks.rank == 0:
            with suppress(StoreError):  # Without it, `status` estimates.
                Job(self._job.store.in_parting()).record_end(self.attempt, {**record, "time": time.time()})

    def close(self, seconds: float) -> None:
        try:
            if not self.wait(seconds):
                log.warning(f"Leaving the upload in flight unfinished after {format_duration(seconds)}.")
        finally:
            self.cancel()
            self._writer.abandon()
            self._writer.release()
            self._share = None

    def _claim(self, recovery: Recovery, record: Mapping[str, Any]) -> tuple[Attempt, int]:
        history = self._job.history()  # Afresh: a restore takes time, and the later launch should win.
        attempt = history.next_attempt(new_line=not self._settings.auto_resume and self._fit == 1)
        if self._settings.auto_resume:
            attempt = replace(attempt, line=recovery.history.line)
        resumed_from = recovery.name and str(recovery.name)
        self._job.claim(attempt, {**record, "time": time.time(), "from": resumed_from, "ranks": self._ranks.size})
        return attempt, history.next_sequence()

    def _store(
        self, share: Share, name: CheckpointName, summary: Mapping[str, Any], upload_files: Callable[[Attempt], Synced]
    ) -> None:
        began, manifests = time.monotonic(), []

        def before_commit(manifest: Manifest) -> None:
            manifest.synced = upload_files(self.attempt)
            self._check_still_newest()
            manifests.append(manifest)

        try:
            self._writer.store(share, self._job.folder(name), summary, before_commit)
        except SupersededError as error:
            self._superseded = self.failure = error
            return
        except Exception as error:
            self._note_failure(error, name, began, cancelled=share.cancelled)
            return
        was_failing, self.upload_seconds, self.committed = self._failing_since, time.monotonic() - began, name
        self.failure, self._failing_since, self.is_troubled = None, None, False
        for manifest in manifests:  # On rank 0.
            if was_failing:
                log.warning(f"Saving works again: step {name.step} is committed.")
            if self._manifest_was_finite and not manifest.is_finite:
                log.warning(f"Weights at step {name.step} are NaN or infinite. The last finite checkpoint is kept.")
            self._manifest_was_finite = manifest.is_finite
            log.debug(f"Committed step {name.step} in {format_duration(self.upload_seconds)}.")
            self._tidy(name, manifest)

    def _note_trouble(self) -> None:
        self.is_troubled = True

    def _note_failure(self, error: Exception, name: CheckpointName, began: float, *, cancelled: bool) -> None:
        self.failure = error if isinstance(error, PreemptError) else StoreError(f"Lost touch with a rank: {error!r}")
        if not cancelled:
            self._failing_since, self.is_troubled = self._failing_since or began, True
            if self._ranks.rank == 0:
                log.error(f"The save at step {name.step} failed. {self.failure}")

    def _check_still_newest(self) -> None:
        newest = max(self._job.recorded_attempts(), default=self.attempt)
        if newest > self.attempt:
            raise SupersededError(
                f"Attempt {newest.number} of {self._settings.label} has taken over, so attempt {self.attempt.number} "
                "stops. If the two are different trainings, give each its own job_id= or name=."
            )

    def _tidy(self, newest: CheckpointName, manifest: Manifest) -> None:
        self._job.note_manifest(newest, manifest)
        if self._backup:
            self._backup.note_commit(manifest.synced)
        if self.is_hurried:
            return
        try:
            self._job.prune(newest, self._settings.keep_last, self._passed_over)
        except PreemptError as error:
            log.warning(f"Could not delete old checkpoints, and will try again after the next save. {error}")
