"""Sends less at once to a store that says it is busy."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_UNLIMITED_FROM = 32
_SECONDS_BETWEEN_NOTES = 60.0


class Throttle:
    """Shared by all requests to one store. A refusal halves the limit, and a round of successes raises it by one."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._under_way = 0
        self._lowered_at = -math.inf
        self._noted_at = -math.inf
        self._changed = threading.Condition()

    @contextmanager
    def turn(self, seconds: float) -> Iterator[None]:
        """After that long, the request goes anyway."""
        with self._changed:
            self._changed.wait_for(lambda: self._under_way + 1 <= self.limit, seconds)
            self._under_way += 1
        try:
            yield
            self.limit = self.limit + 1 / self.limit if self.limit < _UNLIMITED_FROM else math.inf
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify_all()

    def note_busy(self, sent_at: float) -> None:
        """Call within the turn. Requests that were refused together count once."""
        with self._changed:
            if sent_at > self._lowered_at:
                self._lowered_at = time.monotonic()
                self.limit = max(1.0, min(self.limit, self._under_way) / 2)

    def is_note_due(self) -> bool:
        """Of a long wait, for the log."""
        with self._changed:
            is_due = time.monotonic() - self._noted_at > _SECONDS_BETWEEN_NOTES
            self._noted_at = time.monotonic() if is_due else self._noted_at
        return is_due
