"""How the ranks leave after a signal, once their last save has ended."""

import logging
import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import StoreError
from lightning_preempt._fit.alerts import Alerts, Urgency
from lightning_preempt._log import log
from lightning_preempt._platforms import schedulers
from lightning_preempt._resume import launch
from lightning_preempt._transfer.ranks import Ranks

_MEETING_SECONDS = 5.0
_REQUEUE_SECONDS = 30.0


class Departure:
    def __init__(self, trainer: Any, ranks: Ranks, alerts: Alerts, exit_code: int, topic: str) -> None:
        self._trainer, self._ranks, self._alerts, self._topic = trainer, ranks, alerts, f"{topic}/departure"
        self._exit_code = exit_code
        self._once = threading.Lock()
        self.has_begun = False

    def exit(self, urgency: Urgency, outcome: str) -> NoReturn:
        """From the training thread, through Lightning's teardown and the user's `finally` blocks."""
        self._prepare(urgency, outcome)
        raise SystemExit(self._exit_code)

    def exit_now(self, urgency: Urgency, outcome: str) -> NoReturn:
        """From any thread, while the training thread is stuck in a long batch or a collective."""
        self._prepare(urgency, outcome)
        with suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        workers = multiprocessing.active_children()
        for worker in workers:
            worker.kill()
        os._exit(self._exit_code)

    def _prepare(self, urgency: Urgency, outcome: str) -> None:
        with self._once:
            if self.has_begun:
                return
            self.has_begun = True
            launch.let_ranks_exit(self._trainer)
            # A launcher ends all ranks when one exits, so none leaves before all are ready.
            if self._ranks.rank == 0:
                self._lead(urgency, outcome)
            else:
                with suppress(StoreError, RuntimeError):
                    self._ranks.send(self._topic, 0, (self._alerts.urgency(), self._alerts.seconds_since_signal()))
                    self._ranks.receive(self._topic, 0, _REQUEUE_SECONDS)
            launch.end_spawning_parent(self._trainer)

    def _lead(self, urgency: Urgency, outcome: str) -> None:
        others = range(1, self._ranks.size)
        reports = [(max(urgency, self._alerts.urgency()), self._alerts.seconds_since_signal())]
        with suppress(StoreError, RuntimeError):
            reports += [self._ranks.receive(self._topic, rank, _MEETING_SECONDS) for rank in others]
        urgency, seconds = max(level for level, _ in reports), max(seconds for _, seconds in reports)
        log.warning(f"{outcome} Exiting with {self._exit_code}, {format_duration(seconds)} after the signal.")
        if urgency is Urgency.REQUEUE:
            schedulers.requeue()
        with suppress(RuntimeError):
            for rank in others:
                self._ranks.send(self._topic, rank, None)
