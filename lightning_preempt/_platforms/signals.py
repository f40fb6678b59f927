"""Turns signals into flags. Nothing is saved in a handler, which runs at an arbitrary instant."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType

Handler = Callable[[int, FrameType | None], object] | int | None  # As `signal.getsignal` gives it.

_OF_TERMINAL = {getattr(signal, name) for name in ("SIGINT", "SIGHUP") if hasattr(signal, name)}
_ECHO_SECONDS = 0.25  # A launcher passes on the Ctrl+C that the terminal has sent to both.
_SAVING_FIRST = b"\nlightning-preempt: Saving first. Press Ctrl+C again to leave at once.\n"


class Signals:
    """Records which signals have arrived. Only the main thread can listen."""

    def __init__(self) -> None:
        self.first_at: float | None = None
        self.interrupt: int | None = None  # SIGINT, where it is someone's Ctrl+C.
        self.defers_interrupt = False  # Once there is something to save.
        self.is_impatient = False  # Ctrl+C has come twice.
        self._interrupted_at: float | None = None
        self._received: set[int] = set()
        self._theirs: dict[int, list[Handler]] = {}  # Newest first.
        self._replaced: dict[int, Handler] = {}
        self._pipe: tuple[int, int] | None = None
        self._depth = 0  # Of the calls of our handler.

    def listen(self, numbers: Iterable[int]) -> None:
        """Takes over the given signals. A handler that the script had set still runs, after ours."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            if (theirs := signal.getsignal(number)) != self._handle:
                self._theirs.setdefault(number, []).insert(0, None if theirs is signal.default_int_handler else theirs)
                self._replaced.setdefault(number, theirs)
                signal.signal(number, self._handle)
        if self not in _listening:
            _listening.add(self)
            self._open_pipe()

    def reclaim(self, *, as_original: bool = False) -> None:
        """Takes back a signal whose handler a hook has replaced since. `close` leaves an original handler in place."""
        if self.interrupt and self.interrupt in self._theirs and not self.holds(self.interrupt):
            self.give_up(self.interrupt)  # The script has its own plan for Ctrl+C.
        for number in self._theirs if as_original else ():
            if not self.holds(number):
                self._replaced[number] = signal.getsignal(number)
        self.listen(list(self._theirs))

    def holds(self, number: int) -> bool:
        return signal.getsignal(number) == self._handle

    def give_up(self, number: int) -> None:
        self._theirs.pop(number, None)

    def has_received(self, number: int | None) -> bool:
        return number in self._received

    def poll(self) -> None:
        """Python runs handlers only between bytecodes, but the pipe shows a signal while a collective blocks."""
        if self._pipe:
            with suppress(OSError):
                for number in os.read(self._pipe[0], 256):
                    if number in self._theirs and (number != self.interrupt or self.defers_interrupt):
                        self._note(number)

    def close(self) -> None:
        if self not in _listening:
            return
        _listening.discard(self)
        for number, handler in self._replaced.items():
            if self.holds(number):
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

    def _on_interrupt(self) -> None:
        if self._interrupted_at is None and self.defers_interrupt and self.interrupt in self._theirs:
            self._interrupted_at = time.monotonic()
            with suppress(OSError):
                os.write(2, _SAVING_FIRST)
        elif self._interrupted_at is None or time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self.is_impatient = self._interrupted_at is not None
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number in _OF_TERMINAL:
            _silence_broken_output()
        if number == self.interrupt:
            self._on_interrupt()
        self._note(number)
        # Their handler may call the one that it replaced. That is this one, and stands for the handler before.
        for theirs in filter(callable, self._theirs.get(number, [])[self._depth : self._depth + 1]):
            self._depth += 1
            try:
                theirs(number, frame)
            finally:
                self._depth -= 1


def unclaimed(name: str) -> list[int]:
    """That signal, unless the script has a handler for it, or ignores it as under `nohup`."""
    number = getattr(signal, name, None)
    return [number] if number and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler) else []


def taken() -> set[int]:
    """The signals that announce a preemption to this process."""
    return {number for signals in _listening for number in signals._theirs}


def _silence_broken_output() -> None:
    """The terminal is gone, or the signal has ended a `tee`. A `print` would then fail the step that is to be saved."""
    if not hasattr(select, "poll"):
        return
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    for descriptor, _ in outputs.poll(50):
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)


def _leave_to_parent() -> None:
    """A forked helper must die of SIGTERM as usual and outlive a warning. Its signals must not reach our pipe."""
    warnings = taken() - {signal.SIGTERM, *_OF_TERMINAL}
    for signals in list(_listening):
        signals.close()
    for number in warnings:
        signal.signal(number, lambda *_: None)


_listening: set[Signals] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
