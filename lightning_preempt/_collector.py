"""A pause of Python's collector, for work that makes many small objects and no cycles.

Such work would set off passes over the whole heap. Each holds the GIL for a good part of a second.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False  # By us, and not by the script.


@contextmanager
def gc_paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):  # A loader's worker may be forked during the upload thread's pause.
    os.register_at_fork(after_in_child=_resume)
