"""Lets a preemption during a long validation save and exit without waiting for its end.

Ranks may have unequal validation batches, so they cannot meet there. Each copies its share of a checkpoint beforehand,
and its supervisor starts the upload when any rank is preempted.
"""

import threading
import time
from collections.abc import Callable


class Standby:
    """A copy that waits for its upload. `topic` is where the ranks tell each other of a notice."""

    def __init__(self, start_upload: Callable[[], None], topic: str, due_in_seconds: float) -> None:
        self.topic = topic
        self.has_started = False
        self._start_upload = start_upload
        self._due_at = time.monotonic() + due_in_seconds
        self._is_over = False
        self._lock = threading.Lock()

    def start_if_due(self, *, has_notice: bool) -> None:
        """For the supervisor."""
        with self._lock:
            if not self._is_over and (has_notice or time.monotonic() > self._due_at):
                self.start()

    def end(self) -> None:
        """From here on, the copy belongs to the training thread again."""
        with self._lock:
            self._is_over = True

    def start(self) -> None:
        if not self.has_started:
            self._start_upload()
            self.has_started = True
