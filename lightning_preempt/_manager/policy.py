"""When to save."""

import math
import time
from dataclasses import dataclass

from rich.filesize import decimal

from lightning_preempt._durations import format_duration
from lightning_preempt._log import log
from lightning_preempt._manager.status import AttemptStatus
from lightning_preempt._settings import Settings
from lightning_preempt._store.manifest import AttemptTotals
from lightning_preempt._store.names import CheckpointName

MIN_AUTOMATIC_SECONDS = 60.0
RETRY_SECONDS = 60.0  # After a failed save, whatever the cadence.
_ASSUMED_SECONDS_BETWEEN_PREEMPTIONS = 6 * 3600.0


@dataclass
class _Pace:
    """Some steps, and the time that they took."""

    seconds: float = 0.0
    steps: int = 0


@dataclass
class SaveRequest:
    """The script's wish for a save. A plain flag, since a signal handler may set it too."""

    is_open: bool = False


class SavePolicy:
    """Says when a save is due, by steps, by time, or by what saves have cost this attempt.

    `attempts` counts those of this training, with this one. `notice` is the platform's time from a signal to the kill,
    and the platform's name.
    """

    def __init__(
        self,
        settings: Settings,
        step: int,
        trained_before: float,
        attempts: int,
        notice: tuple[float, str] | None,
        request: SaveRequest | None = None,
    ) -> None:
        self._every = settings.every_n_train_steps
        self._notice = notice
        self._is_automatic = not (settings.every_n_train_steps or settings.interval_seconds)
        self._interval = MIN_AUTOMATIC_SECONDS if self._is_automatic else settings.interval_seconds
        self._began = self._last_save_at = self._last_committed_at = self._last_step_at = time.monotonic()
        self._trained_before = trained_before
        self._attempts = attempts
        self._last_saved_step = step
        self._saves = 0
        self._saving_seconds = 0.0
        self._stall_seconds = 0.0
        self._announced_interval = 0.0
        self._last_commit: CheckpointName | None = None
        # Without and with an upload under way.
        self._idle = _Pace()
        self._busy = _Pace()
        self._is_uploading = False
        self.request = request or SaveRequest()
        self.last_step_seconds = 0.0

    @property
    def trained_seconds(self) -> float:
        """Over all attempts, without the work that was lost."""
        return self._trained_before + time.monotonic() - self._began

    def totals(self, *, saves_to_come: int = 0) -> AttemptTotals:
        seconds = time.monotonic() - self._began
        return {"seconds": seconds, "saving_seconds": self._saving_seconds, "saves": self._saves + saves_to_come}

    def is_step_due(self, step: int) -> bool:
        """By crossing a multiple, since a batch may take several optimizer steps."""
        has_crossed = self._every is not None and step // self._every > self._last_saved_step // self._every
        return has_crossed or self.request.is_open

    def is_time_due(self, *, has_failed: bool) -> bool:
        waited = time.monotonic() - self._last_save_at
        return (has_failed and waited >= RETRY_SECONDS) or (self._interval is not None and waited >= self._interval)

    def note_step(self, *, is_uploading: bool, is_typical: bool) -> None:
        now = time.monotonic()
        pace = self._busy if self._is_uploading else self._idle
        self.last_step_seconds = now - self._last_step_at
        if is_typical:
            pace.seconds = pace.seconds + now - self._last_step_at
            pace.steps = pace.steps + 1
        self._last_step_at = now
        self._is_uploading = is_uploading

    def note_save(self, step: int | None, stall_seconds: float) -> None:
        self._last_save_at = time.monotonic()
        self._stall_seconds = stall_seconds
        self._saves = self._saves + 1
        self._last_step_at = self._last_save_at
        self._is_uploading = True
        if step is not None:
            self._last_saved_step = step

    def note_fence(self, seconds: float) -> None:
        """The optimizer's step has waited this long for the rest of the copy."""
        self._stall_seconds = self._stall_seconds + seconds
        self.note_held_up(seconds)

    def note_held_up(self, seconds: float) -> None:
        """Training has waited this long for a copy, for an upload or for pruning."""
        self._saving_seconds = self._saving_seconds + seconds
        self._last_step_at = min(self._last_step_at + seconds, time.monotonic())

    @property
    def stall_seconds(self) -> float:
        """Of the latest save."""
        return self._stall_seconds

    def note_status(self, status: AttemptStatus, size: int, own_size: int) -> dict[str, float] | None:
        """For rank 0. After a new commit, returns its figures for the loggers. The sizes are in bytes."""
        if not status.committed or status.committed is self._last_commit or status.is_saving:
            return None
        durable_seconds = self._stall_seconds + status.upload_seconds
        # Of the checkpoint that this one replaced: the most work that a kill could have cost.
        age = self._last_save_at + status.upload_seconds - self._last_committed_at
        if not self._last_commit:
            self._report_first(size, own_size, durable_seconds)
        self._last_commit = status.committed
        self._last_committed_at = self._last_save_at
        if self._notice and durable_seconds > self._notice[0]:
            log.warning(
                f"A save takes {format_duration(durable_seconds)}, and {self._notice[1]} gives "
                f"{format_duration(self._notice[0])} of notice. A preemption may then lose the steps since "
                "the last regular save."
            )
            self._notice = None
        lost = slowdown(self._busy.seconds, self._busy.steps, self._idle.seconds, self._idle.steps)
        lost = min(lost, status.upload_seconds)
        self._saving_seconds += lost
        self._idle = _Pace()
        self._busy = _Pace()
        if self._is_automatic:
            self._adapt(self._stall_seconds + lost, status.upload_seconds)
        return {"stall_seconds": self._stall_seconds, "durable_seconds": durable_seconds, "checkpoint_age_seconds": age}

    def _report_first(self, size: int, own_size: int, seconds: float) -> None:
        fits = ""
        if self._notice and seconds <= self._notice[0]:
            fits = f" That fits the {format_duration(self._notice[0])} that {self._notice[1]} allows after a signal."
        log.info(
            f"The first save took {format_duration(seconds)} for {decimal(size)}, at {decimal(int(size / seconds))}/s, "
            f"and holds {decimal(own_size)} of host memory on this rank.{fits}"
        )

    def _adapt(self, cost: float, upload_seconds: float) -> None:
        lifetime = seconds_between_preemptions(self.trained_seconds, self._attempts)
        self._interval = automatic_interval(cost, upload_seconds, lifetime)
        if not 0.5 < self._announced_interval / self._interval < 2:
            self._announced_interval = self._interval
            log.info(
                f"Saving every {format_duration(self._interval)}: a save costs training {format_duration(cost)} and "
                f"uploads in {format_duration(upload_seconds)}, and we expect a preemption every "
                f"{format_duration(lifetime)}."
            )


def seconds_between_preemptions(trained_seconds: float, attempts: int) -> float:
    """This training's own mean, with one made-up attempt of six hours so that a new one has an estimate too."""
    return (trained_seconds + _ASSUMED_SECONDS_BETWEEN_PREEMPTIONS) / attempts


def slowdown(busy_seconds: float, busy_steps: int, idle_seconds: float, idle_steps: int) -> float:
    """The training time that an upload cost, by the pace of the steps during it and before it."""
    return max(0.0, busy_seconds - busy_steps * idle_seconds / idle_steps) if idle_steps else 0.0


def automatic_interval(cost_seconds: float, upload_seconds: float, between_preemptions: float) -> float:
    """Young and Daly's interval, which minimises the time lost to saves plus that lost to repeated work."""
    return max(math.sqrt(2 * cost_seconds * between_preemptions), upload_seconds, MIN_AUTOMATIC_SECONDS)
