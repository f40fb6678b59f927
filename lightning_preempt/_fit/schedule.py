"""Applies the cadence to this attempt's clock and measurements."""

import time

from lightning_preempt._durations import format_duration
from lightning_preempt._fit import cadence
from lightning_preempt._fit.saver import Saver
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import log


class Schedule:
    def __init__(
        self, settings: Settings, step: int, trained_before: float, notice: tuple[float, str] | None, *, speaks: bool
    ) -> None:
        self._every = settings.every_n_train_steps
        self._is_automatic = not (settings.every_n_train_steps or settings.interval_seconds)
        self._interval = cadence.MIN_AUTOMATIC_SECONDS if self._is_automatic else settings.interval_seconds
        self._notice, self._speaks = notice, speaks
        self._began = self._last_save_at = time.monotonic()
        self._trained_before, self._last_saved_step = trained_before, step
        self._stall_seconds = self._announced_interval = 0.0
        self._last_commit: object = None

    @property
    def trained_seconds(self) -> float:
        """Over all attempts, without the work that was lost."""
        return self._trained_before + time.monotonic() - self._began

    def is_step_due(self, step: int) -> bool:
        return self._every is not None and cadence.is_step_due(step, self._last_saved_step, self._every)

    def is_time_due(self, *, has_failed: bool) -> bool:
        waited = time.monotonic() - self._last_save_at
        return (has_failed and waited >= cadence.RETRY_SECONDS) or (
            self._interval is not None and waited >= self._interval
        )

    def note_save(self, step: int | None, stall_seconds: float) -> None:
        self._last_save_at, self._stall_seconds = time.monotonic(), stall_seconds
        if step is not None:
            self._last_saved_step = step

    def note_uploads(self, saver: Saver) -> None:
        if saver.committed is self._last_commit or not self._speaks:
            return
        self._last_commit = saver.committed
        if self._notice and (seconds := self._stall_seconds + saver.upload_seconds) > self._notice[0]:
            log.warning(
                f"A save takes {format_duration(seconds)}, and {self._notice[1]} gives "
                f"{format_duration(self._notice[0])} of notice by default. A preemption may then lose the steps since "
                "the last regular save."
            )
            self._notice = None
        if self._is_automatic:
            self._adapt(saver)

    def _adapt(self, saver: Saver) -> None:
        lifetime = cadence.seconds_between_preemptions(self.trained_seconds, saver.attempt.number)
        self._interval = cadence.automatic_interval(self._stall_seconds, saver.upload_seconds, lifetime)
        if not 0.5 < self._announced_interval / self._interval < 2:
            self._announced_interval = self._interval
            log.info(
                f"Saving every {format_duration(self._interval)}: a save holds training for "
                f"{format_duration(self._stall_seconds)} and uploads in {format_duration(saver.upload_seconds)}, and "
                f"we expect a preemption every {format_duration(lifetime)}."
            )
