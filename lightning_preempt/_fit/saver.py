"""The saves of one attempt: their names, their background work, and what has become of them."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import ConfigurationError, PreemptError, StoreError, SupersededError
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import log
from lightning_preempt._resume.keys import DISPENSABLE
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._tensors.flatten import flatten
from lightning_preempt._tensors.rebuild import SAFE_LOAD_FIX
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.recovery import Recovery
from lightning_preempt._transfer.writer import Share, Writer


class Saver:
    """Making one claims the job. Every rank must do so, and must make the same calls of `stage`."""

    def __init__(self, job: Job, ranks: Ranks, settings: Settings, recovery: Recovery, fit: int, step: int) -> None:
        self._job = Job(job.store.reporting_retries(self._note_trouble))
        self._ranks, self._settings, self._fit = ranks, settings, fit
        self._passed_over: Collection[CheckpointName] = {*recovery.damaged, *recovery.diverged}
        self._writer = Writer(ranks)
        self._share: Share | None = None
        self.attempt, self._sequence = ranks.on_first(lambda: self._claim(recovery, step))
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
        addresses = {weight.data_ptr() for weight in weights if type(weight) is torch.nn.Parameter}
        share = self._writer.stage(state, {name for name, t in state.tensors.items() if t.data_ptr() in addresses})

        def launch() -> None:
            name = CheckpointName(self.attempt, self._sequence, self._fit, summary["step"])
            self._share, self._sequence = share, self._sequence + 1
            self._writer.start(lambda: self._store(share, name, summary))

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

    def close(self, seconds: float) -> None:
        try:
            if not self.wait(seconds):
                log.warning(f"Leaving the upload in flight unfinished after {format_duration(seconds)}.")
        finally:
            self.cancel()
            self._writer.abandon()
            self._writer.release()
            self._share = None

    def _claim(self, recovery: Recovery, step: int) -> tuple[Attempt, int]:
        history = self._job.history()  # Afresh: a restore takes time, and the later launch should win.
        attempt = history.next_attempt(new_line=not self._settings.auto_resume and self._fit == 1)
        if self._settings.auto_resume:
            attempt = replace(attempt, line=recovery.history.line)
        resumed_from = recovery.name and str(recovery.name)
        self._job.claim(attempt, {"time": time.time(), "step": step, "from": resumed_from, "ranks": self._ranks.size})
        return attempt, history.next_sequence()

    def _store(self, share: Share, name: CheckpointName, summary: Mapping[str, Any]) -> None:
        began = time.monotonic()
        try:
            is_finite = self._writer.store(share, self._job.folder(name), summary, self._check_still_newest)
        except SupersededError as error:
            self._superseded = self.failure = error
            return
        except Exception as error:
            self._note_failure(error, name, began, cancelled=share.cancelled)
            return
        self.upload_seconds, self.committed = time.monotonic() - began, name
        if self._ranks.rank == 0:
            if self._failing_since:
                log.warning(f"Saving works again: step {name.step} is committed.")
            if not is_finite and all(self._job.finite.values()):
                log.warning(
                    f"Weights at step {name.step} are NaN or infinite. The last finite checkpoint will be kept."
                )
            log.debug(f"Committed step {name.step} in {format_duration(self.upload_seconds)}.")
        self.failure, self._failing_since, self.is_troubled = None, None, False
        if self._ranks.rank == 0:
            self._job.finite[name] = is_finite
            self._prune(name)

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

    def _prune(self, newest: CheckpointName) -> None:
        if self.is_hurried:
            return
        try:
            self._job.prune(newest, self._settings.keep_last, self._passed_over)
        except PreemptError as error:
            log.warning(f"Could not delete old checkpoints, and will try again after the next save. {error}")
