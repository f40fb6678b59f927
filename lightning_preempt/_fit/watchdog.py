"""Sees to it that a signal ends the job in time, wherever the training thread is held up."""

import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_preempt._durations import format_duration
from lightning_preempt._fit.controller import SaveController
from lightning_preempt._fit.shutdown import Shutdown
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor

NOT_BEGUN = "Training had not begun."
STARTING_SECONDS = 1.0  # For a fit that is starting to reach its first boundary, and leave there in good order.
SILENT_STORE_SECONDS = 20.0
_POLL_SECONDS = 0.1
_POLLS_PER_LISTENING = 5  # Until there is a signal, to spare the rendezvous store.
_GIVING_UP = "giving up"


class Watchdog:
    """A thread for one fit. It also passes signals on between the ranks, and speeds up the save under way."""

    def __init__(
        self,
        ranks: Ranks,
        monitor: PreemptionMonitor,
        shutdown: Shutdown,
        controller: Callable[[], SaveController | None],
    ) -> None:
        self._ranks, self._monitor, self._shutdown, self._controller = ranks, monitor, shutdown, controller
        self._shared = PreemptionLevel.SAVE  # The highest level that all ranks can know of.
        self._stopped, self._is_using_ranks = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="preempt-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        # A thread that is within torch as the interpreter ends would abort the process.
        if self._is_using_ranks.acquire(timeout=1):
            self._is_using_ranks.release()

    def _watch(self) -> None:
        polls = 0
        while not self._stopped.wait(_POLL_SECONDS):
            self._monitor.signals.poll()
            polls += 1
            if self._monitor.level() and (controller := self._controller()) and (save := controller.manager.pending):
                (save.hurry if self._monitor.level() >= PreemptionLevel.REQUEUE else save.speed_up)()
            if self._monitor.level() < PreemptionLevel.REQUEUE and polls % _POLLS_PER_LISTENING:
                continue
            reason = self._talk_to_ranks()
            if self._monitor.level() >= PreemptionLevel.REQUEUE and (reason := reason or self._reason_to_give_up()):
                self._give_up(reason)

    def _talk_to_ranks(self) -> str | None:
        """Returns why another rank has given up, if one has."""
        with self._is_using_ranks, suppress(RuntimeError):  # The rendezvous store goes with rank 0.
            for level in (PreemptionLevel.STOP, PreemptionLevel.REQUEUE):
                if level > self._shared and not self._stopped.is_set():
                    if self._monitor.level() == level:
                        self._ranks.announce(level.name)
                        self._shared = level
                    elif self._ranks.announced(level.name):
                        self._monitor.hear(level)
                        self._shared = level
            if self._shared >= PreemptionLevel.REQUEUE and not self._stopped.is_set():
                reason: str | None = self._ranks.announced(_GIVING_UP)
                return reason
        return None

    def _reason_to_give_up(self) -> str | None:
        waited, controller, shutdown = self._monitor.seconds_since_signal(), self._controller(), self._shutdown
        if controller is None and waited > STARTING_SECONDS and not shutdown.has_begun:
            return NOT_BEGUN
        if shutdown.grace_seconds:
            is_over = waited > shutdown.grace_seconds - shutdown.margin_seconds
            return f"grace_period={format_duration(shutdown.grace_seconds)} is nearly over." if is_over else None
        # Only a probe can tell a silent store from a slow one, on which no shard has arrived yet.
        probe_seconds = SILENT_STORE_SECONDS / 4
        if controller and waited > SILENT_STORE_SECONDS - probe_seconds:
            if not controller.manager.is_stuck(probe_seconds):
                self._stopped.wait(probe_seconds / 4)
            elif self._monitor.seconds_since_signal() >= SILENT_STORE_SECONDS:
                return "The store does not answer."
        return None

    def _give_up(self, reason: str) -> None:
        def message() -> str:
            controller = self._controller()
            return f"{reason} {controller.record_preemption()}" if controller and reason != NOT_BEGUN else reason

        if not self._stopped.is_set():
            with suppress(RuntimeError):
                self._ranks.announce(_GIVING_UP, reason)
            self._shutdown.exit_now(self._monitor.level(), message)
