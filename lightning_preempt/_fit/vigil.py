"""Answers warnings while the training thread is far from a boundary, as in a long validation.

Ranks may have unequal validation batches, so they cannot meet in a collective there. Each has its share of a
checkpoint staged beforehand, and a thread that uploads it when any rank is warned.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_preempt._fit.alerts import Alerts, Urgency
from lightning_preempt._transfer.ranks import Ranks

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.7  # For the training thread to leave in good order.


class Vigil:
    def __init__(
        self,
        ranks: Ranks,
        alerts: Alerts,
        topic: str,
        *,
        upload: Callable[[], None],
        upload_after: float,
        is_uploading: Callable[[], bool],
        exit_now: Callable[[Urgency], None],
    ) -> None:
        self._ranks, self._alerts, self._topic = ranks, alerts, topic
        self._upload, self._is_uploading, self._exit_now = upload, is_uploading, exit_now
        self._upload_at = time.monotonic() + upload_after
        self.has_uploaded = False
        self.urgency = Urgency.NONE
        self.may_stop = False  # The save has ended, and the process should.
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lightning-preempt", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._over.set()
        self._thread.join()

    def upload(self) -> None:
        if not self.has_uploaded:
            self.has_uploaded = True
            self._upload()

    def _watch(self) -> None:
        while not self._over.wait(_POLL_SECONDS):
            self._hear()
            if self.urgency or time.monotonic() > self._upload_at:
                self.upload()
            if self.urgency >= Urgency.REQUEUE and not self._is_uploading():
                self.may_stop = True
                if not self._over.wait(_GRACE_SECONDS):
                    self._exit_now(self.urgency)

    def _hear(self) -> None:
        self._alerts.signals.look()
        mine = self._alerts.urgency()
        with suppress(RuntimeError):  # The rendezvous store goes with rank 0.
            if mine > self.urgency:
                self.urgency = mine
                self._ranks.announce(f"{self._topic}/{mine.name}")
            for level in Urgency:
                if level > self.urgency and self._ranks.is_announced(f"{self._topic}/{level.name}"):
                    self.urgency = level
