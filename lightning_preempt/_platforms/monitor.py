"""Signals and eviction notices, as one level that the ranks can agree on."""

import enum
import math
import signal
import threading
import time

from lightning_preempt._log import log
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.notices import Poller
from lightning_preempt._platforms.signals import Signals, unclaimed


class PreemptionLevel(enum.IntEnum):
    """What the platform asks of us. The ranks act on the highest that any of them has."""

    NONE = 0
    SAVE = 1
    TIME_UP = 2  # The job is about to reach its time limit. From here on, it saves and exits.
    REQUEUE = 3
    INTERRUPT = 4  # Ctrl+C. The job saves, and then raises KeyboardInterrupt as it would have.
    STOP = 5  # Outranks REQUEUE, because `scancel` sends SIGTERM and must not be undone.


class PreemptionMonitor:
    """What this process knows of signals, and of the eviction notices of `cloud`."""

    def __init__(self, cloud: str | None) -> None:
        self.signals = Signals()
        self.poller = Poller(cloud) if cloud else None
        self._requeue_signal: int | None = None
        self._stop_signals: list[int] = []
        self._notices_saved = 0
        self._heard = PreemptionLevel.NONE
        self._heard_at = math.inf
        self._untold = threading.Lock()

    def listen(self, requeue_signal: int | None) -> None:
        if requeue_signal and signal.getsignal(requeue_signal) not in (None, signal.SIG_DFL):
            requeue_signal = None  # It has an owner, such as submitit.
        self._requeue_signal = requeue_signal
        self._stop_signals = [
            *schedulers.stop_signals(),
            *(each for each in unclaimed("SIGHUP") if each != requeue_signal),
        ]
        self.signals.interrupt = None if signal.SIGINT in self._stop_signals else next(iter(unclaimed("SIGINT")), None)
        self.signals.listen([*self._stop_signals, *filter(None, [requeue_signal, self.signals.interrupt])])

    def settle_handlers(self) -> None:
        """The script's set-up is over. If it has taken the warning for itself, as submitit does, it keeps that."""
        if self._requeue_signal and not self.signals.holds(self._requeue_signal):
            self.signals.give_up(self._requeue_signal)
            self._requeue_signal = None
        self.signals.reclaim(as_original=True)

    def level(self) -> PreemptionLevel:
        if any(map(self.signals.has_received, self._stop_signals)):
            return PreemptionLevel.STOP
        if self.signals.has_received(self.signals.interrupt):
            return max(PreemptionLevel.INTERRUPT, self._heard)
        if self.signals.has_received(self._requeue_signal):
            return max(PreemptionLevel.REQUEUE, self._heard)
        is_save_wanted = self.poller and (self.poller.count > self._notices_saved or self.poller.is_imminent)
        return max(PreemptionLevel.SAVE if is_save_wanted else PreemptionLevel.NONE, self._heard)

    def hear(self, level: PreemptionLevel) -> None:
        """Another rank has had a signal, or the time is up."""
        self._heard = max(level, self._heard)
        if level > PreemptionLevel.TIME_UP:
            self._heard_at = min(time.monotonic(), self._heard_at)

    def tell_of_signal(self, plan: str) -> None:
        """Once, from whichever thread comes first. Ctrl+C has its answer from the handler."""
        if self.level() in (PreemptionLevel.REQUEUE, PreemptionLevel.STOP) and self._untold.acquire(blocking=False):
            own = [each for each in (*self._stop_signals, self._requeue_signal) if self.signals.has_received(each)]
            what = f"Got {signal.Signals(own[0]).name}" if own and own[0] else "Another rank has got a signal"
            log.warning(f"{what}. {plan}")

    def note_save(self) -> None:
        self._notices_saved = self.poller.count if self.poller else 0

    def seconds_since_signal(self) -> float:
        return max(0.0, time.monotonic() - min(self.signals.first_at or math.inf, self._heard_at))
