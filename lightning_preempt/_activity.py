"""Whether this process gets on with its work. Any thread may call anything here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_mark = object()
_requests: set[object] = set()


def note() -> None:
    """Training, a validation, a replay or a transfer has got a little further."""
    global _mark
    _mark = object()


def mark() -> object:
    """The same object for as long as nothing has got further."""
    return object() if _requests else _mark


@contextmanager
def waiting_for_store() -> Iterator[None]:
    """Such a wait has its own time limit, and is never a hang."""
    request = object()
    _requests.add(request)
    try:
        yield
    finally:
        _requests.discard(request)
        note()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_requests.clear)
