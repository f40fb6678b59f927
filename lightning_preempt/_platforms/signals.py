"""Turns signals into flags. Nothing is saved in a handler, which runs at an arbitrary instant."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | int | None  # As `signal.getsignal` gives it.


class Signals:
    """Records which signals have arrived. Only the main thread can listen."""

    def __init__(self) -> None:
        self.first_at: float | None = None
        self._received: set[int] = set()
        self._theirs: dict[int, Handler] = {}
        self._replaced: dict[int, Handler] = {}
        self._pipe: tuple[int, int] | None = None
        self._handling = False

    def listen(self, handlers: Mapping[int, Handler]) -> None:
        """Takes over the given signals. The handler given for each still runs, after ours."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number, handler in handlers.items():
            self._theirs[number] = handler
            self._replaced.setdefault(number, handler)
            signal.signal(number, self._handle)
        if self not in _listening:
            _listening.add(self)
            self._open_pipe()

    def reclaim(self) -> None:
        """Takes back a signal whose handler a hook has replaced since."""
        self.listen({number: now for number in self._theirs if (now := signal.getsignal(number)) != self._handle})

    def has_received(self, number: int | None) -> bool:
        return number in self._received

    def poll(self) -> None:
        """Python runs handlers only between bytecodes, but the pipe shows a signal while a collective blocks."""
        if self._pipe:
            with suppress(OSError):
                for number in os.read(self._pipe[0], 256):
                    if number in self._theirs:
                        self._note(number)

    def close(self) -> None:
        if self not in _listening:
            return
        _listening.discard(self)
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if pipe := self._pipe:
            self._pipe = None
            signal.set_wakeup_fd(-1)
            os.close(pipe[0])
            os.close(pipe[1])

    def _open_pipe(self) -> None:
        if os.name != "posix":
            return
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        if (taken := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) == -1:
            self._pipe = reader, writer
        else:  # An event loop was there first.
            signal.set_wakeup_fd(taken)
            os.close(reader)
            os.close(writer)

    def _note(self, number: int) -> None:
        self.first_at = self.first_at or time.monotonic()
        self._received.add(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._note(number)
        # Their handler may call the one that it replaced, which is this one.
        if callable(theirs := self._theirs.get(number)) and not self._handling:
            self._handling = True
            try:
                theirs(number, frame)
            finally:
                self._handling = False


def _leave_to_parent() -> None:
    """A forked helper must die of SIGTERM as usual, and its signals must not reach our pipe."""
    for signals in list(_listening):
        signals.close()


_listening: set[Signals] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
