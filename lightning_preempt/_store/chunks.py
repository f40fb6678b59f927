"""The user's synced files, stored beside the checkpoints in chunks that are named by their checksums."""

import itertools
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from lightning_preempt._errors import DamagedCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import SyncedFile, checksum
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel

CHUNK_BYTES = 16 << 20
PARTIAL_SUFFIX = ".preempt-partial"
_MERGE_FACTOR = 8  # A growing file's last chunks become one when that is this many times the first of them.
_CHUNKS_A_PAGE = 1000
Read = Callable[[int, int], bytes]  # Takes a length and a position.


class _Chunk(NamedTuple):
    """Where one lies in its file."""

    name: str
    start: int
    size: int


class ChunkStore:
    """A job's `_files` folder."""

    def __init__(self, job: Store) -> None:
        self._store = job / names.FILES
        self._stored: dict[str, str] = {}  # Checksum -> name.
        self._sizes: dict[str, int] = {}  # By name.
        self._rounds_to_listing = 0
        self._lock = threading.Lock()
        self._uploads: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()  # By checksum.

    def reuse_only(self, files: Iterable[SyncedFile]) -> set[str]:
        """From now on, `put` skips only the chunks of these files. Returns the others, which may be deleted."""
        before = set(self._stored.values())
        self._stored = {_checksum_in(chunk): chunk for file in files for chunk in file.chunks}
        return before - set(self._stored.values())

    def begin_round(self, attempt: Attempt, pause: Callable[[], None]) -> None:
        """Call before a round of `put`, which calls `pause` before each upload.

        A listing shows which chunks the store has lost or cut short. On average, a round spends one page on that.
        """
        self._attempt = attempt
        self._pause = pause
        self._rounds_to_listing -= 1
        if self._stored and self._rounds_to_listing < 0:
            self._sizes = self._store.list()
            self._rounds_to_listing = len(self._sizes) // _CHUNKS_A_PAGE

    def holds(self, file: SyncedFile) -> bool:
        return sum(self._sizes.get(chunk, 0) for chunk in file.chunks) == file.size

    def put(
        self,
        read: Read,
        size: int,
        earlier: SyncedFile | None = None,
        *,
        is_private: bool = False,
        advance: Callable[[int], None] = lambda size: None,
    ) -> SyncedFile:
        """A chunk that is stored already is not uploaded again. Of a file that has grown, only the new end is."""

        def put_chunk(place: tuple[int, int]) -> str:
            data = read(place[1] - place[0], place[0])
            digest = checksum(data)
            with self._lock:
                upload = self._uploads.setdefault(digest, threading.Lock())
            with upload:
                name = self._stored.get(digest, "")
                if self._sizes.get(name) != len(data):
                    self._pause()
                    name = f"{self._attempt}-{digest}"
                    (self._store.put_private if is_private else self._store.put)(name, data)
                    self._sizes[name] = len(data)
                    self._stored[digest] = name
            advance(len(data))
            return name

        cuts = sorted({*range(0, size, CHUNK_BYTES), *_cuts_at_end(read, size, earlier), size})
        chunks = in_parallel(put_chunk, list(itertools.pairwise(cuts)), PARALLEL_REQUESTS)
        sizes = [self._sizes[chunk] for chunk in chunks]
        is_regular = all(each == CHUNK_BYTES for each in sizes[:-1])
        return SyncedFile(sum(sizes), chunks, sizes=None if is_regular else sizes)

    def read_chunk(self, chunk: str) -> bytes:
        with suppress(MissingObjectError):
            for _ in range(2):  # The first may have been corrupted in transit.
                if checksum(data := self._store.get(chunk, CHUNK_BYTES)) == _checksum_in(chunk):
                    return data
        raise DamagedCheckpointError(f"{names.FILES}/{chunk} is missing or does not match its checksum")

    def fetch(
        self,
        file: SyncedFile,
        path: str,
        install: Callable[[str, str], None],
        advance: Callable[[int], None] = lambda size: None,
    ) -> None:
        """Only once all of the file has arrived is `install` called, to put it from beside `path` in its place."""
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = os.path.join(os.path.dirname(path), f".{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
        try:
            with open(
                os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666 if file.mode is None else file.mode), "wb"
            ) as out:
                for start in range(0, len(file.chunks), PARALLEL_REQUESTS):
                    chunks = file.chunks[start : start + PARALLEL_REQUESTS]
                    for data in in_parallel(self.read_chunk, chunks, PARALLEL_REQUESTS):
                        advance(out.write(data))
            install(partial, path)
        finally:
            with suppress(FileNotFoundError):
                os.remove(partial)

    def stored_by(self, is_chosen: Callable[[Attempt], bool]) -> set[str]:
        owners = {chunk: names.chunk_owner(chunk) for chunk in self._store.list()}
        return {chunk for chunk, owner in owners.items() if owner and is_chosen(owner)}

    def delete(self, chunks: Iterable[str]) -> None:
        in_parallel(self._store.delete, list(chunks), PARALLEL_REQUESTS)


def is_same(file: SyncedFile, path: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != file.size:
        return False
    with open(path, "rb") as local:
        return begins_with(reader_of(local), file)


def reader_of(file: BinaryIO) -> Read:
    """For any thread."""
    lock = threading.Lock()

    def read(length: int, start: int) -> bytes:
        with lock:
            file.seek(start)
            return file.read(length)

    return read


def begins_with(read: Read, file: SyncedFile) -> bool:
    return all(_is_at(read, chunk) for chunk in _chunks_of(file))


def _cuts_at_end(read: Read, size: int, earlier: SyncedFile | None) -> Sequence[int]:
    """Keeps the chunks that follow the file's last multiple of `CHUNK_BYTES`, and merges them as they pile up."""
    last_part = size - size % CHUNK_BYTES
    cuts = []
    for chunk in _chunks_of(earlier) if earlier else ():
        if chunk.start >= last_part:
            if size - chunk.start >= _MERGE_FACTOR * chunk.size or not _is_at(read, chunk):
                break
            cuts.append(min(size, chunk.start + chunk.size))
    return cuts


def _chunks_of(file: SyncedFile) -> list[_Chunk]:
    sizes = file.sizes or [max(0, min(CHUNK_BYTES, file.size - CHUNK_BYTES * at)) for at in range(len(file.chunks))]
    return list(map(_Chunk, file.chunks, itertools.accumulate(sizes, initial=0), sizes))


def _is_at(read: Read, chunk: _Chunk) -> bool:
    return checksum(read(chunk.size, chunk.start)) == _checksum_in(chunk.name)


def _checksum_in(chunk: str) -> str:
    return chunk.rpartition("-")[2]
