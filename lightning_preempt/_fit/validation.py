"""Lets a preemption during a long validation save and exit without waiting for its end.

Ranks may have unequal validation batches, so they cannot meet in a collective there. Each copies its share of a
checkpoint beforehand, and has a thread that starts the upload when any rank is preempted.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_preempt._io.ranks import Ranks
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.7  # For the training thread to leave in good order.


class ValidationWatcher:
    """A thread for one validation. Until `stop` returns, it alone may call `upload`."""

    def __init__(
        self,
        ranks: Ranks,
        monitor: PreemptionMonitor,
        topic: str,
        *,
        upload: Callable[[], None],
        upload_after: float,
        is_uploading: Callable[[], bool],
        exit_now: Callable[[PreemptionLevel], None],
    ) -> None:
        self._ranks, self._monitor, self._topic = ranks, monitor, topic
        self._upload, self._is_uploading, self._exit_now = upload, is_uploading, exit_now
        self._upload_at = time.monotonic() + upload_after
        self.has_uploaded = False
        self.level = PreemptionLevel.NONE
        self.may_stop = False  # The save has ended, and the process should.
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="preempt-validation", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def upload(self) -> None:
        if not self.has_uploaded:
            self.has_uploaded = True
            self._upload()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            self.level = self._monitor.level()
            if self._has_notice() or time.monotonic() > self._upload_at:
                self.upload()
            if self.level >= PreemptionLevel.REQUEUE and not self._is_uploading():
                self.may_stop = True
                if not self._stopped.wait(_GRACE_SECONDS):
                    self._exit_now(self.level)

    def _has_notice(self) -> bool:
        """On any rank. The watchdog passes signals on by itself."""
        with suppress(RuntimeError):  # The rendezvous store goes with rank 0.
            if self.level and not self.has_uploaded:
                self._ranks.announce(self._topic)
            elif not self.has_uploaded:
                return bool(self._ranks.announced(self._topic))
        return bool(self.level)
