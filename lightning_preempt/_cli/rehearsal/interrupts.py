"""Ctrl+C, SIGTERM and a hangup all end a rehearsal, and none may cut its clean-up short."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn


@contextmanager
def as_keyboard_interrupts() -> Iterator[None]:
    def interrupt(_: int) -> NoReturn:
        for number in _stopping_signals():
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    with _handled_by(interrupt):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    received: list[int] = []
    with _handled_by(received.append):
        yield
    for number in received[:1]:
        signal.raise_signal(number)


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    with ExitStack() as before:
        for number in _stopping_signals():
            before.callback(signal.signal, number, signal.signal(number, lambda number, _: handler(number)))
        yield


def _stopping_signals() -> list[int]:
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)]
