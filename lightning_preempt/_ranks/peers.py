"""Waiting for other ranks, without waiting for one that has died."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from lightning_preempt._errors import RankLostError
from lightning_preempt._processes import Process
from lightning_preempt._ranks.mailbox import Mailbox

BEAT_SECONDS = 0.5
# A rank on another machine is dead after this many missed beats. They are counted and not timed, so that a suspended
# job survives. A call that holds the GIL also stops the beats, which is why there are so many.
MISSED_BEATS = 40
_STARTING = 0
_LEFT = -1


class Peers:
    """Watches a rank on this machine by its process, and any other by its beats in the rendezvous store."""

    def __init__(self, mailbox: Mailbox, rank: int, seconds: float) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._seconds = seconds
        self._local: dict[int, Process] = {}
        self._has_left = threading.Event()
        self._beats = _STARTING
        mailbox.put(f"beat{rank}", _STARTING)

    def introduce(self, processes: Sequence[Process]) -> None:
        self._local = {rank: process for rank, process in enumerate(processes) if process.is_local}
        self._local[self._rank] = Process.this()

    def beat(self) -> None:
        self._beats += 1
        self._mailbox.put(f"beat{self._rank}", self._beats)

    def leave(self) -> None:
        self._has_left.set()
        with suppress(RuntimeError):
            self._mailbox.put(f"beat{self._rank}", _LEFT)

    def wait(self, is_ready: Callable[[], bool], ranks: Sequence[int], seconds: float | None = None) -> None:
        """Polls, since a blocking read would lock the rendezvous store against this process's other threads."""
        began = checked = time.monotonic()
        limit = seconds or self._seconds
        silence = dict[int, tuple[int, int]]()
        while not is_ready():
            if (now := time.monotonic()) - checked > BEAT_SECONDS:
                checked = now
                problem = self._find_lost(ranks, silence)
                if problem and not is_ready():
                    raise RankLostError(f"{problem}, so rank {self._rank} stops waiting for it. See that rank's log.")
            if now - began > limit:
                raise RankLostError(f"Rank {self._rank} has waited {limit:.0f} s for another rank. See that one's log.")
            if self._has_left.wait(min(max((now - began) / 8, 1e-4), 0.02)):
                raise RankLostError(f"Rank {self._rank} has left the fit.")

    def _find_lost(self, ranks: Sequence[int], silence: dict[int, tuple[int, int]]) -> str | None:
        if not self._local:  # Until the introductions, a rank may have no key to read.
            return None
        for rank, beat in zip(ranks, self._mailbox.get([f"beat{rank}" for rank in ranks]), strict=True):
            last, missed = silence.get(rank, (_STARTING, 0))
            silence[rank] = beat, missed + 1 if beat == last != _STARTING else 0
            if beat == _LEFT:
                return f"Rank {rank} has left the fit"
            if rank in self._local and not self._local[rank].is_alive():
                return f"Rank {rank} has died"
            if rank not in self._local and silence[rank][1] >= MISSED_BEATS:
                return f"Rank {rank} has given no sign of life for {MISSED_BEATS * BEAT_SECONDS:.0f} s"
        return None
