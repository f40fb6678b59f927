"""Memory for copies of the state."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_mappings: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def allocate(size: int) -> NDArray[np.uint8]:
    """Page-aligned, and left out of forks. The kernel would copy pinned pages whole for each new loader worker."""
    if not hasattr(mmap, "MADV_DONTFORK"):
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
        with suppress(OSError):
            mapping.madvise(advice)
    _mappings.add(mapping)
    return np.frombuffer(mapping, np.uint8)


def make_reclaimable(memory: NDArray[np.uint8]) -> None:
    """Of what `allocate` gave. Rather than run out of memory, the kernel may now turn its pages into zeros."""
    with suppress(AttributeError, OSError):
        memory.base.obj.madvise(mmap.MADV_FREE)  # type: ignore[union-attr]


def _keep_for_ever() -> None:
    """A forked child lacks these pages. To free them would unmap whatever it has put at their address since."""
    for mapping in _mappings:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
