"""How the ranks leave after a signal, once their last save has ended."""

import logging
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn, cast

from lightning_preempt._bases import Trainer
from lightning_preempt._durations import format_duration
from lightning_preempt._errors import StoreError
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import launchers
from lightning_preempt._log import log
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor

_Report = tuple[PreemptionLevel, float]  # With the seconds since that rank's signal.

_TOPIC = "shutdown"
_REPORT_SECONDS = 5.0
_REQUEUE_SECONDS = 30.0


class Shutdown:
    """Ends all ranks together, with one message and one requeue, whichever thread asks first."""

    def __init__(self, trainer: Trainer, ranks: Ranks, monitor: PreemptionMonitor, exit_code: int) -> None:
        self._trainer, self._ranks, self._monitor, self._exit_code = trainer, ranks, monitor, exit_code
        self._once = threading.Lock()
        self.has_begun = False

    def exit(self, level: PreemptionLevel, message: str) -> NoReturn:
        """From the training thread, through Lightning's teardown and the user's `finally` blocks."""
        self._prepare(level, message)
        raise SystemExit(self._exit_code)

    def exit_now(self, level: PreemptionLevel, message: str) -> NoReturn:
        """From any thread, while the training thread is stuck in a long batch or a collective."""
        self._prepare(level, message)
        with suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.kill()
        os._exit(self._exit_code)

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
                with suppress(StoreError, RuntimeError):
                    self._ranks.send(_TOPIC, 0, (self._monitor.level(), self._monitor.seconds_since_signal()))
                    self._ranks.receive(_TOPIC, 0, _REQUEUE_SECONDS)
            launchers.end_spawning_parent(self._trainer)

    def _coordinate(self, level: PreemptionLevel, message: str) -> None:
        others = range(1, self._ranks.size)
        reports = [(max(level, self._monitor.level()), self._monitor.seconds_since_signal())]
        with suppress(StoreError, RuntimeError):
            reports += [cast(_Report, self._ranks.receive(_TOPIC, rank, _REPORT_SECONDS)) for rank in others]
        level, seconds = max(each for each, _ in reports), max(seconds for _, seconds in reports)
        log.warning(f"{message} Exiting with {self._exit_code}, {format_duration(seconds)} after the signal.")
        if level is PreemptionLevel.REQUEUE:
            schedulers.requeue()
        with suppress(RuntimeError):
            for rank in others:
                self._ranks.send(_TOPIC, rank, None)
