"""Concurrency on daemon threads.

`concurrent.futures` joins its threads at exit, so one hung write would keep a dying job alive.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_THREAD_NAME = "lightning-preempt"


class AbandonedError(TimeoutError):
    """A call ran out of time and could not be stopped. It may still touch its file and its buffers."""


def in_background(function: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


def is_background() -> bool:
    """Whether this thread is one of `in_background`."""
    return threading.current_thread().name == _THREAD_NAME


def after(before: "Future[Any] | None", function: Callable[[], R]) -> Future[R]:
    """In the background, once `before` has ended. It keeps no chain of earlier work alive."""
    waiting = [before] if before else []

    def run() -> R:
        wait(waiting)
        waiting.clear()
        return function()

    return in_background(run)


def with_timeout(function: Callable[[], R], seconds: float) -> R:
    future = in_background(function)
    if not wait([future], seconds).done:
        raise AbandonedError
    return future.result()


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int, *, ramp_seconds: float = 0) -> list[R]:
    """Like `map`. After a failure no further item starts, and it is raised once those under way have ended.

    With `ramp_seconds`, one more thread joins in after each such time. Quick work then leaves the other cores alone.
    """
    results: dict[int, R] = {}
    remaining = iter(list(enumerate(items)))
    stop = threading.Event()

    def work() -> None:
        try:
            for index, item in remaining:
                if stop.is_set():
                    return
                results[index] = function(item)
        except BaseException:
            stop.set()
            raise

    workers: list[Future[None]] = []
    try:
        while len(workers) < min(threads, len(items)) and not (workers and wait(workers[:1], ramp_seconds).done):
            workers.append(in_background(work))
        wait(workers)
    finally:
        stop.set()
    for worker in workers:
        worker.result()
    return [results[index] for index in range(len(items))]
