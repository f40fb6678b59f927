"""The one thread beside training and the upload. It ends the job in time after a signal, at a time limit or in a hang.

It never blocks: whatever may wait for a store, a rank or a cloud is an errand, whose result it picks up later.
"""

import logging
import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Generic, NoReturn, TypeVar

from lightning_preempt._durations import format_duration
from lightning_preempt._log import log
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._platforms.time_limit import TimeLimit
from lightning_preempt._ranks.peers import BEAT_SECONDS
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._secrets import redacted
from lightning_preempt._session import hangs
from lightning_preempt._session.attempt import RunningAttempt
from lightning_preempt._session.reporter import Reporter
from lightning_preempt._session.shutdown import REQUEUE_SECONDS, Farewell
from lightning_preempt._session.training import Launcher
from lightning_preempt._settings import Settings
from lightning_preempt._store.threads import in_background

T = TypeVar("T")

NOT_BEGUN = "Training had not begun."
STARTING_SECONDS = 1.0  # For a training that is starting to reach its first boundary, and leave there in good order.
SILENT_STORE_SECONDS = 20.0
_VALIDATING_SECONDS = 0.7  # After the save, for the training thread to reach the next batch and leave there.
_MARGIN_SECONDS = 3.0  # Of `grace_period`, kept for leaving.
_TICK_SECONDS = 0.1
_CLOCK_SECONDS = 0.5
_HANG_REPORT_SECONDS = 10.0
_GIVING_UP = "giving up"
_HANG_IS_REPORTED = "hang is reported"


class _Errand(Generic[T]):
    """A call that may block. At most one runs at a time."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._running: Future[T] | None = None
        self._started_at = -math.inf

    def repeat(self, every_seconds: float) -> T | None:
        """Starts it if that is due. Returns the result of a run that has ended since the last call."""
        result = None
        if self._running and self._running.done():
            result = None if self._running.exception() else self._running.result()
            self._running = None
        if not self._running and time.monotonic() - self._started_at >= every_seconds:
            self._started_at = time.monotonic()
            self._running = in_background(self._function)
        return result

    def wait(self, seconds: float) -> None:
        wait([self._running] if self._running else [], seconds)


class Supervisor:
    """Owns "we are stopping". The training thread leaves through `stop`, and if it is held up, the supervisor exits."""

    def __init__(
        self, settings: Settings, ranks: Ranks, monitor: PreemptionMonitor, launcher: Launcher, unsaved: str = NOT_BEGUN
    ) -> None:
        """`unsaved` says why a stop saves nothing while there is no attempt."""
        self.attempt: RunningAttempt | None = None
        self.reporter: Reporter | None = None
        self.hangs = hangs.HangWatch(settings.hang_seconds, ranks)
        self._unsaved = unsaved
        self._launcher = launcher
        self._settings = settings
        self.is_stopping = False
        self._ranks = ranks
        self._monitor = monitor
        self._exit_code = settings.exit_code
        self._grace_seconds = settings.grace_seconds
        self._margin_seconds = min(_MARGIN_SECONDS, (settings.grace_seconds or math.inf) / 4)
        self._farewell = Farewell(ranks, monitor, launcher, settings.exit_code)
        self._talk = _Errand(self._talk_to_ranks)
        self._probe = _Errand(self._is_store_silent)
        self._progress = _Errand(self.hangs.share)
        self._time_limit = TimeLimit() if ranks.rank == 0 and TimeLimit.may_exist() else None
        self._clock = _Errand(self._look_at_clock)
        self._shared_level = PreemptionLevel.SAVE  # The highest that all ranks can know of.
        self._noticed_topic: str | None = None  # Of the standby for which a rank has had a notice.
        self._standby_saved_at = math.inf
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="preempt-supervisor", daemon=True)
        self._thread.start()

    def stop(self, level: PreemptionLevel, message: str) -> NoReturn:
        """From the training thread, through the framework's teardown and the user's `finally` blocks."""
        self.is_stopping = True
        self._farewell.say(level, message, self._seconds_left())
        if max(level, self._monitor.level()) is PreemptionLevel.INTERRUPT:
            raise KeyboardInterrupt
        raise SystemExit(self._exit_code)

    def stop_if_nothing_is_unsaved(self) -> None:
        """For the training thread, between two boundaries."""
        level = self._monitor.level()
        if self.attempt and self._standby_saved_at < math.inf:
            self.is_stopping = True
            self.attempt.log_commit(self.attempt.manager.status())
            self.stop(level, self.attempt.record_preemption())
        if not self.attempt and level >= PreemptionLevel.REQUEUE and self._ranks.size == 1:
            self.stop(level, self._unsaved)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()
        self.hangs.close()
        for errand in (self._talk, self._progress):
            errand.wait(1)  # A thread that is within torch as the interpreter ends would abort the process.

    def _watch(self) -> None:
        poller = self._monitor.poller
        notices = _Errand(poller.poll) if poller else None
        while True:
            if poller and notices:
                notices.repeat(poller.cloud.period)
            if self._is_closed.wait(_TICK_SECONDS):
                return
            self._monitor.signals.poll()
            level = self._monitor.level()
            reason = self._talk.repeat(0 if level else BEAT_SECONDS) if self._ranks.size > 1 else None
            if self.attempt:
                self._serve(self.attempt, level)
            elif self._ranks.rank == 0:
                self._monitor.tell_of_signal("The job exits.")
            self._watch_progress()
            # After Ctrl+C, someone is there to insist.
            if level >= PreemptionLevel.TIME_UP and level is not PreemptionLevel.INTERRUPT:
                reason = reason or self._reason_to_give_up()
                if reason is not None:
                    self._force_exit(reason)

    def _serve(self, attempt: RunningAttempt, level: PreemptionLevel) -> None:
        attempt.tell_of_signal()
        attempt.set_pace()
        if self._time_limit and level < PreemptionLevel.TIME_UP:
            self._clock.repeat(_CLOCK_SECONDS)
        standby = attempt.standby
        if standby:
            standby.start_if_due(has_notice=bool(level) or self._noticed_topic == standby.topic)
        is_busy = attempt.manager.is_saving or attempt.manager.is_sending_files
        if standby and standby.has_started and level >= PreemptionLevel.TIME_UP and not is_busy:
            self._standby_saved_at = min(self._standby_saved_at, time.monotonic())
        else:
            self._standby_saved_at = math.inf

    def _watch_progress(self) -> None:
        if self._ranks.size > 1:
            self._progress.repeat(self.hangs.seconds_between_shares)
        self.hangs.tick()
        if self.hangs.is_hung:
            self._exit_after(self._report_hang, _HANG_REPORT_SECONDS, self._exit_code or 1)

    def _reason_to_give_up(self) -> str | None:
        waited = self._monitor.seconds_since_signal()
        if not self.is_stopping:
            if not self.attempt and waited > STARTING_SECONDS:
                return self._unsaved
            if time.monotonic() - self._standby_saved_at > _VALIDATING_SECONDS:
                return ""
        if self._grace_seconds:
            is_over = waited > self._grace_seconds - self._margin_seconds
            return f"grace_period={format_duration(self._grace_seconds)} is nearly over." if is_over else None
        # Only a probe can tell a silent store from a slow one, on which no shard has arrived yet.
        is_silent = waited > 0.75 * SILENT_STORE_SECONDS and self._probe.repeat(SILENT_STORE_SECONDS / 16)
        return "The store does not answer." if is_silent and waited >= SILENT_STORE_SECONDS else None

    def _force_exit(self, reason: str) -> NoReturn:
        """The training thread is stuck in a restore, a long batch or a collective. Nothing is left to watch."""

        def say_farewell() -> None:
            if reason:
                with suppress(RuntimeError):
                    self._ranks.announce(_GIVING_UP, reason)
            outcome = self.attempt.record_preemption() if self.attempt and reason != self._unsaved else ""
            self._farewell.say(self._monitor.level(), f"{reason} {outcome}".strip(), self._seconds_left())

        self._exit_after(say_farewell, self._seconds_left(), self._exit_code)

    def _exit_after(self, last_errand: Callable[[], None], seconds: float, status: int) -> NoReturn:
        self.is_stopping = True
        self.hangs.close()
        wait([in_background(last_errand)], seconds)
        with suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(status)

    def _seconds_left(self) -> float:
        if not self._grace_seconds:
            return 2 * REQUEUE_SECONDS
        return max(0.1, self._grace_seconds - self._margin_seconds / 3 - self._monitor.seconds_since_signal())

    # The errands.

    def _talk_to_ranks(self) -> str | None:
        """Passes signals and notices on. Returns why another rank has given up, if one has."""
        ranks = self._ranks
        attempt = self.attempt
        if attempt and not self._is_closed.is_set():  # Not during a restore, which may hold the GIL for long.
            ranks.beat()
        for level in (
            PreemptionLevel.STOP,
            PreemptionLevel.INTERRUPT,
            PreemptionLevel.REQUEUE,
            PreemptionLevel.TIME_UP,
        ):
            if level <= self._shared_level:
                break
            if self._monitor.level() == level:
                ranks.announce(level.name)
                self._shared_level = level
            elif ranks.announced(level.name):
                self._monitor.hear(level)
                self._shared_level = level
        standby = attempt.standby if attempt else None
        if standby and self._noticed_topic != standby.topic:
            if self._monitor.level() or standby.has_started:
                ranks.announce(standby.topic)
            if ranks.announced(standby.topic):
                self._noticed_topic = standby.topic
        reason: str | None = ranks.announced(_GIVING_UP) if self._shared_level >= PreemptionLevel.TIME_UP else None
        return reason

    def _look_at_clock(self) -> None:
        assert self._time_limit is not None
        assert self.attempt is not None
        left = self._time_limit.seconds_left_if_up(self.attempt.seconds_to_stop())
        if left is not None:
            log.warning(
                f"The job's time limit is in {format_duration(left)}, so it saves and exits. To go on, requeue it. "
                "With `#SBATCH --requeue --signal=USR1@120` it does that by itself."
            )
            self._monitor.hear(PreemptionLevel.TIME_UP)

    def _report_hang(self) -> None:
        """The first rank that answers speaks for all, and the others stay until it has."""
        ranks = self._ranks
        self._launcher.before_exit()
        states = self.hangs.gather()
        if ranks.rank != min(states, default=0):
            with suppress(RuntimeError):
                while not ranks.announced(_HANG_IS_REPORTED):
                    time.sleep(_TICK_SECONDS)
            return
        hang = hangs.describe(states, ranks.size, self._settings.hang_seconds or 0)
        stacks = redacted(hang.all_stacks, self._settings.storage_options)
        log.error(f"{hang.message} Exiting with {self._exit_code or 1}.\n{stacks}")
        if self.reporter:
            self.reporter.note_hang(hang)
        if self.attempt:
            self.attempt.record_end("hung")
        # SLURM retries no job for its status, and would go on requeueing one that hangs each time.
        if self.reporter and not self.reporter.manager.makes_no_progress and schedulers.can_requeue():
            schedulers.requeue()
        ranks.announce(_HANG_IS_REPORTED)
        self._launcher.after_farewell()

    def _is_store_silent(self) -> bool:
        return bool(self.attempt and self.attempt.manager.is_stuck(SILENT_STORE_SECONDS / 4))
