"""How the ranks leave after a signal, once their last save has ended."""

import logging
import math
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import NoReturn, cast

from lightning_preempt._bases import Trainer
from lightning_preempt._durations import format_duration
from lightning_preempt._errors import RankLostError
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import launchers
from lightning_preempt._log import log
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._settings import Settings
from lightning_preempt._store.threads import in_background

_Report = tuple[PreemptionLevel, float]  # With the seconds since that rank's signal.

_TOPIC = "shutdown"
_MARGIN_SECONDS = 3.0  # Of `grace_period`, kept for leaving.
_REPORT_SECONDS = 5.0
_REQUEUE_SECONDS = 30.0


class Shutdown:
    """Ends all ranks together, with one message and one requeue, whichever thread asks first."""

    def __init__(self, trainer: Trainer, ranks: Ranks, monitor: PreemptionMonitor, settings: Settings) -> None:
        self._trainer, self._ranks, self._monitor, self._exit_code = trainer, ranks, monitor, settings.exit_code
        self.grace_seconds = settings.grace_seconds
        self.margin_seconds = min(_MARGIN_SECONDS, (self.grace_seconds or math.inf) / 4)
        self._once = threading.Lock()
        self.has_begun = False

    def exit(self, level: PreemptionLevel, message: str) -> NoReturn:
        """From the training thread, through Lightning's teardown and the user's `finally` blocks."""
        self._prepare(level, message)
        raise SystemExit(self._exit_code)

    def exit_now(self, level: PreemptionLevel, message: Callable[[], str]) -> NoReturn:
        """From any thread, while the training thread is stuck in a restore, a long batch or a collective."""
        wait([in_background(lambda: self._prepare(level, message()))], self._seconds_left())
        with suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.kill()
        os._exit(self._exit_code)

    def _seconds_left(self) -> float:
        if not self.grace_seconds:
            return 2 * _REQUEUE_SECONDS
        return max(0.1, self.grace_seconds - self.margin_seconds / 3 - self._monitor.seconds_since_signal())

    def _prepare(self, level: PreemptionLevel, message: str) -> None:
        with self._once:
            if self.has_begun:
                return
            self.has_begun = True
            launchers.let_ranks_exit(self._trainer)
            # A launcher ends all ranks when one exits, so none leaves before all are ready.
            if self._ranks.rank == 0:
                self._coordinate(level, message)
            else:
                with suppress(RankLostError, RuntimeError):
                    self._ranks.send(_TOPIC, 0, (self._monitor.level(), self._monitor.seconds_since_signal()))
                    self._ranks.receive(_TOPIC, 0, _REQUEUE_SECONDS)
            launchers.end_spawning_parent(self._trainer)

    def _coordinate(self, level: PreemptionLevel, message: str) -> None:
        others, patience = range(1, self._ranks.size), min(_REPORT_SECONDS, self._seconds_left() / 2)
        reports = [(max(level, self._monitor.level()), self._monitor.seconds_since_signal())]
        with suppress(RankLostError, RuntimeError):
            reports += [cast(_Report, self._ranks.receive(_TOPIC, rank, patience)) for rank in others]
        level, seconds = max(each for each, _ in reports), max(seconds for _, seconds in reports)
        log.warning(f"{message} Exiting with {self._exit_code}, {format_duration(seconds)} after the signal.")
        if level is PreemptionLevel.REQUEUE:
            schedulers.requeue()
        with suppress(RuntimeError):
            for rank in others:
                self._ranks.send(_TOPIC, rank, None)
