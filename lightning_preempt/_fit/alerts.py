"""The warnings that this process has had, as one level of urgency."""

import enum
import signal
import time
from typing import Any

from lightning_preempt._platforms.notices import Poller
from lightning_preempt._platforms.signals import Signals


class Urgency(enum.IntEnum):
    """The ranks act on the highest that any of them has."""

    NONE = 0
    SAVE = 1
    REQUEUE = 2
    STOP = 3  # Outranks REQUEUE, because `scancel` sends SIGTERM and must not be undone.


class Alerts:
    def __init__(self, cloud: str | None) -> None:
        self.signals = Signals()
        self._poller = Poller(cloud) if cloud else None
        self._requeue_signal: int | None = None

    def listen(self, handlers: dict[int, Any], requeue_signal: int | None) -> None:
        self._requeue_signal = requeue_signal
        self.signals.listen(handlers)

    def urgency(self) -> Urgency:
        if self.signals.has_received(signal.SIGTERM):
            return Urgency.STOP
        if self.signals.has_received(self._requeue_signal):
            return Urgency.REQUEUE
        poller = self._poller
        notice = poller.notice if poller else None
        return Urgency.SAVE if poller and (poller.is_news or (notice and notice.certain)) else Urgency.NONE

    def note_save(self) -> None:
        if self._poller:
            self._poller.is_news = False

    def seconds_since_signal(self) -> float:
        return time.monotonic() - self.signals.first_at if self.signals.first_at else 0.0

    def close(self) -> None:
        self.signals.close()
        if self._poller:
            self._poller.close()
