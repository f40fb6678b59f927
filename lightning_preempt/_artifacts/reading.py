"""Reads a local file that the script may be writing."""

import glob
import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightning_preempt._store.chunks import CHUNK_BYTES, Read, begins_with, reader_of
from lightning_preempt._store.manifest import SyncedFile

Signature = tuple[int, ...]
_QUIET_SECONDS = 0.02  # A file that nothing has written to for this long is not in the middle of a rewrite.
_CLOCK_TICK_SECONDS = 2.0  # The coarsest of any filesystem.
_WRITABLE_MAPPING = re.compile(rb"^\S+ .w.s .*/(.+)$", re.MULTILINE)


class OpenFile:
    """Held open, a file can still be read after ModelCheckpoint has deleted it."""

    def __init__(self, path: str, *, at_once_up_to: float = 0) -> None:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        status = os.fstat(self._descriptor)
        self.signature = signature_of(status)
        self.size = status.st_size
        self.mode = status.st_mode & 0o777
        self.age = time.time() - status.st_mtime
        self.read: Read = reader_of(file)
        if self.size <= at_once_up_to:
            data = self.read(self.size, 0)
            self.read = lambda length, start: data[start : start + length]

    @property
    def may_change_unseen(self) -> bool:
        """A write within the same tick would leave the time as it is."""
        return self.age < _CLOCK_TICK_SECONDS

    def is_unchanged(self) -> bool:
        return signature_of(os.fstat(self._descriptor)) == self.signature


def signature_of(status: os.stat_result) -> Signature:
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_mode


def open_between_writes(path: str, earlier: SyncedFile | None, deadline: float) -> tuple[OpenFile, bool]:
    """Waits for a rewrite to end, but not for a log that grows. Also tells whether it found such a moment in time."""
    best = None
    while True:
        file = OpenFile(path, at_once_up_to=CHUNK_BYTES)
        if file.age > _QUIET_SECONDS * (1 if file.size else 5) and file.is_unchanged():
            return file, True
        if earlier and earlier.size and begins_with(file.read, earlier):
            return file, True
        best = file if file.size and file.is_unchanged() else best
        if time.monotonic() > deadline:
            return best or file, earlier is None
        time.sleep(_QUIET_SECONDS / 2)


def memory_mapped() -> Callable[[str], bool]:
    """Tells which files some process may be writing through memory, which changes neither their size nor their time."""
    tables = glob.glob("/proc/[0-9]*/maps")
    names = set[bytes]()
    for table in tables:
        with suppress(OSError):
            names.update(_WRITABLE_MAPPING.findall(Path(table).read_bytes()))
    return lambda path: not tables or os.fsencode(os.path.basename(path)) in names
