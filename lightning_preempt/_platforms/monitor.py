"""Signals and eviction notices, as one level that the ranks can agree on."""

import enum
import signal
import time
from collections.abc import Mapping

from lightning_preempt._platforms.notices import Poller
from lightning_preempt._platforms.signals import Handler, Signals


class PreemptionLevel(enum.IntEnum):
    """What the platform asks of us. The ranks act on the highest that any of them has."""

    NONE = 0
    SAVE = 1
    REQUEUE = 2
    STOP = 3  # Outranks REQUEUE, because `scancel` sends SIGTERM and must not be undone.


class PreemptionMonitor:
    """Listens for signals, and polls `cloud` for eviction notices."""

    def __init__(self, cloud: str | None) -> None:
        self.signals = Signals()
        self._poller = Poller(cloud) if cloud else None
        self._requeue_signal: int | None = None
        self._notices_saved = 0

    def listen(self, handlers: Mapping[int, Handler], requeue_signal: int | None) -> None:
        self._requeue_signal = requeue_signal
        self.signals.listen(handlers)

    def level(self) -> PreemptionLevel:
        if self.signals.has_received(signal.SIGTERM):
            return PreemptionLevel.STOP
        if self.signals.has_received(self._requeue_signal):
            return PreemptionLevel.REQUEUE
        notice, count = (self._poller.notice, self._poller.count) if self._poller else (None, 0)
        is_save_wanted = count > self._notices_saved or (notice and notice.certain)
        return PreemptionLevel.SAVE if is_save_wanted else PreemptionLevel.NONE

    def note_save(self) -> None:
        self._notices_saved = self._poller.count if self._poller else 0

    def seconds_since_signal(self) -> float:
        return time.monotonic() - self.signals.first_at if self.signals.first_at else 0.0

    def close(self) -> None:
        self.signals.close()
        if self._poller:
            self._poller.close()
