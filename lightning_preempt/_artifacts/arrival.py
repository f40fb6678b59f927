"""Lets large files come back behind the training."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import NamedTuple

from lightning_preempt._artifacts.gate import hold_access
from lightning_preempt._errors import PreemptError
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store.threads import in_background
from lightning_preempt._waits import Wait

_WANTED = "files are wanted"
_ARRIVED = "files have arrived"
_POLL_SECONDS = 0.05
_CANCELLING_SECONDS = 1.0

Fetch = Callable[[Callable[[int], None]], list[str]]  # Reports its bytes, and returns the paths that are lost.


class _Outcome(NamedTuple):
    """What rank 0 tells the others."""

    lost: list[str]
    error: PreemptError | None = None


class Arrival:
    """Rank 0 fetches the files after the first step, or as soon as any rank needs one. Every rank makes this."""

    def __init__(
        self, entries: Collection[str], folders: Collection[str], size: int, fetch: Fetch, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self._is_due = threading.Event()
        self._waiting = threading.RLock()
        self._is_awaited = False
        self._is_cancelled = False
        self._outcome: _Outcome | None = None
        self._progress = Wait("Restoring the model files", size, is_awaited=lambda: self._is_awaited)
        self._gate = hold_access(entries, folders, self.wait)
        self._fetching: Future[_Outcome] | None = in_background(lambda: self._fetch(fetch)) if ranks.rank == 0 else None

    @property
    def is_complete(self) -> bool:
        return self._outcome is not None and self._outcome.error is None

    def after_step(self) -> None:
        """Waits for nothing."""
        self._is_due.set()
        if not self.is_complete and (self._fetching.done() if self._fetching else self._ranks.announced(_ARRIVED)):
            self.wait()

    def wait(self) -> list[str]:
        """Returns the paths that the store could not give back. Any thread may call this."""
        with self._waiting:
            if self._outcome is None:
                self._outcome = self._await_outcome()
                self._gate.close()
        if self._outcome.error:
            raise self._outcome.error
        return self._outcome.lost

    def close(self) -> None:
        """What has not arrived stays in the store."""
        self._is_cancelled = True
        self._is_due.set()
        self._gate.close()
        wait([self._fetching] if self._fetching else [], _CANCELLING_SECONDS)

    def _await_outcome(self) -> _Outcome:
        self._is_awaited = True
        self._is_due.set()
        if self._fetching:
            return self._fetching.result()
        self._ranks.announce(_WANTED)
        outcome: _Outcome = self._ranks.await_announcement(_ARRIVED)
        return outcome

    def _fetch(self, fetch: Fetch) -> _Outcome:
        while not (self._is_due.wait(_POLL_SECONDS) or self._ranks.announced(_WANTED)):
            pass
        self._advance(0)
        try:
            with self._progress.shown():
                outcome = _Outcome(fetch(self._advance))
        except PreemptError as error:
            outcome = _Outcome([], error)
        with suppress(RuntimeError):
            self._ranks.announce(_ARRIVED, outcome)
        return outcome

    def _advance(self, size: int) -> None:
        if self._is_cancelled:
            raise CancelledError
        self._progress.advance(size)
