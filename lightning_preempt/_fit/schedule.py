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
        self._began = self._last_save_at = self._last_committed_at = time.monotonic()
        self._trained_before, self._last_saved_step = trained_before, step
        self._saves, self._saving_seconds = 0, 0.0
        self._stall_seconds = self._announced_interval = 0.0
        self._last_commit: object = None
        self._last_step_at = self._began
        self._pace = {False: [0.0, 0], True: [0.0, 0]}  # Seconds and steps, without and with an upload under way.
        self._is_uploading = False

    @property
    def trained_seconds(self) -> float:
        """Over all attempts, without the work that was lost."""
        return self._trained_before + time.monotonic() - self._began

    def so_far(self, *, saves_to_come: int = 0) -> dict[str, float]:
        """This attempt's figures, for `status`."""
        seconds = time.monotonic() - self._began
        return {"seconds": seconds, "saving_seconds": self._saving_seconds, "saves": self._saves + saves_to_come}

    def is_step_due(self, step: int) -> bool:
        return self._every is not None and cadence.is_step_due(step, self._last_saved_step, self._every)

    def is_time_due(self, *, has_failed: bool) -> bool:
        waited = time.monotonic() - self._last_save_at
        return (has_failed and waited >= cadence.RETRY_SECONDS) or (
            self._interval is not None and waited >= self._interval
        )

    def note_step(self, *, is_uploading: bool, is_typical: bool) -> None:
        now = time.monotonic()
        if is_typical:
            self._pace[self._is_uploading][0] += now - self._last_step_at
            self._pace[self._is_uploading][1] += 1
        self._last_step_at, self._is_uploading = now, is_uploading

    def note_save(self, step: int | None, stall_seconds: float) -> None:
        self._last_save_at, self._stall_seconds = time.monotonic(), stall_seconds
        self._saves, self._saving_seconds = self._saves + 1, self._saving_seconds + stall_seconds
        self._last_step_at, self._is_uploading = self._last_save_at, True
        if step is not None:
            self._last_saved_step = step

    def note_commit(self, saver: Saver) -> dict[str, float] | None:
        """After a new commit, on the rank that speaks, returns its figures."""
        if saver.committed is self._last_commit or saver.busy or not self._speaks:
            return None
        figures = {
            "stall_seconds": self._stall_seconds,
            "durable_seconds": self._stall_seconds + saver.upload_seconds,
            # Of the checkpoint that this one replaced: the most work that a kill could have cost.
            "checkpoint_age_seconds": self._last_save_at + saver.upload_seconds - self._last_committed_at,
        }
        self._last_commit, self._last_committed_at = saver.committed, self._last_save_at
        if self._notice and (seconds := self._stall_seconds + saver.upload_seconds) > self._notice[0]:
            log.warning(
                f"A save takes {format_duration(seconds)}, and {self._notice[1]} gives "
                f"{format_duration(self._notice[0])} of notice by default. A preemption may then lose the steps since "
                "the last regular save."
            )
            self._notice = None
        if self._is_automatic:
            self._adapt(saver)
        return figures

    def _adapt(self, saver: Saver) -> None:
        lifetime = cadence.seconds_between_preemptions(self.trained_seconds, saver.attempt.number)
        (busy_seconds, busy_steps), (idle_seconds, idle_steps) = self._pace[True], self._pace[False]
        slowdown = cadence.slowdown(busy_seconds, int(busy_steps), idle_seconds, int(idle_steps))
        cost = self._stall_seconds + min(slowdown, saver.upload_seconds)
        self._pace = {False: [0.0, 0], True: [0.0, 0]}
        self._interval = cadence.automatic_interval(cost, saver.upload_seconds, lifetime)
        if not 0.5 < self._announced_interval / self._interval < 2:
            self._announced_interval = self._interval
            log.info(
                f"Saving every {format_duration(self._interval)}: a save costs training "
                f"{format_duration(cost)} and uploads in {format_duration(saver.upload_seconds)}, and "
                f"we expect a preemption every {format_duration(lifetime)}."
            )
