"""One save in the background, and all that its threads share."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import thread  # noqa: F401  (It must register its exit hook before ours.)
from contextlib import contextmanager
from typing import NamedTuple

from lightning_preempt._errors import StoreError

PACE_SECONDS = 0.05
_URGENT_PAUSE_SECONDS = 2.0


class SaveStatus(NamedTuple):
    """How a save stands at one instant."""

    started_at: float | None = None  # On the monotonic clock, as is the next.
    committed_at: float | None = None
    has_ended: bool = False
    error: BaseException | None = None
    stored_share: float = 0.0  # Of this rank's bytes.
    has_retried: bool = False  # A request has failed, and since the commit if there is one.
    is_cancelled: bool = False
    is_awaited: bool = False  # Then it no longer yields to training.
    is_pressed: bool = False  # The machine is about to go, so the commit waits for nothing that can be done later.
    is_urgent: bool = False  # The process is about to exit.

    @property
    def is_running(self) -> bool:
        return self.started_at is not None and not self.has_ended


class PendingSave:
    """Runs `upload` on a thread of its own once it is started. Any thread may call any method."""

    def __init__(self, upload: Callable[["PendingSave"], None]) -> None:
        self._upload: Callable[[PendingSave], None] | None = upload
        self._status = SaveStatus()
        self._changed = threading.Condition()
        self._next_in_line = threading.Lock()
        self._files_under_way = 0
        self._last_file_at = 0.0

    def status(self) -> SaveStatus:
        return self._status

    def start(self) -> None:
        """Does nothing the second time."""
        with self._changed:
            upload = self._upload
            self._upload = None
            if upload:
                self._status = self._status._replace(started_at=time.monotonic())
                threading.Thread(target=self._run, args=(upload,), name="preempt-upload", daemon=True).start()
                _started.add(self)

    def wait(self, seconds: float | None = None) -> bool:
        """Tells whether the save is no longer running. One that was never started is not."""
        self.speed_up()
        with self._changed:
            return self._changed.wait_for(lambda: not self._status.is_running, seconds)

    def cancel(self) -> None:
        """No further file is uploaded, and the process does not wait at its exit. Requests under way still end."""
        self._update(lambda status: status._replace(is_cancelled=True))

    def speed_up(self) -> None:
        self._update(lambda status: status._replace(is_awaited=True))

    def hurry(self, *, is_urgent: bool = True) -> None:
        self._update(lambda status: status._replace(is_awaited=True, is_pressed=True, is_urgent=is_urgent))

    def sleep(self, seconds: float) -> None:
        """Between two tries of a request. A cancelled save makes no further one, and an urgent one soon."""
        deadline = time.monotonic() + seconds
        was_urgent = self._status.is_urgent
        with self._changed:
            self._changed.wait_for(lambda: self._status.is_cancelled or self._status.is_urgent, seconds)
        if self._status.is_cancelled:
            raise StoreError("The save was cancelled.")
        time.sleep(min(max(0.0, deadline - time.monotonic()), _URGENT_PAUSE_SECONDS) if was_urgent else 0)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For each file. A routine save takes one at a time, and another beside it only while the store is slow.

        So it keeps about one core busy. It keeps its priority too, and ends even if training wants every core.
        """
        with self._next_in_line, self._changed:
            self._changed.wait_for(
                lambda: not self._files_under_way or self._status.is_awaited or self._status.is_cancelled,
                self._last_file_at + PACE_SECONDS - time.monotonic(),
            )
            self._files_under_way = self._files_under_way + 1
            self._last_file_at = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._files_under_way -= 1
                self._changed.notify_all()

    def note_stored(self, share: float) -> None:
        self._update(lambda status: status._replace(stored_share=status.stored_share + share))

    def note_retry(self) -> None:
        self._update(lambda status: status._replace(has_retried=True))

    def note_commit(self) -> None:
        self._update(lambda status: status._replace(committed_at=time.monotonic(), has_retried=False))

    def _run(self, upload: Callable[["PendingSave"], None]) -> None:
        failure = None
        try:
            upload(self)
        except BaseException as error:
            failure = error
        self._update(lambda status: status._replace(has_ended=True, error=failure))

    def _update(self, change: Callable[[SaveStatus], SaveStatus]) -> None:
        with self._changed:
            self._status = change(self._status)
            self._changed.notify_all()


def _finish_saves() -> None:
    for save in list(_started):
        if not save.status().is_cancelled:
            save.wait()


_started: "weakref.WeakSet[PendingSave]" = weakref.WeakSet()
# Not `atexit`: by then the executors that the cloud clients need are shut, and multiprocessing's children skip it.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
