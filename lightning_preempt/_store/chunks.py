"""The user's synced files, stored beside the checkpoints in chunks that are named by their checksums."""

import itertools
import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from lightning_preempt._errors import DamagedCheckpointError
from lightning_preempt._store import names
from lightning_preempt._store.manifest import SyncedFile, checksum
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel

CHUNK_BYTES = 16 << 20
PARTIAL_SUFFIX = ".preempt-partial"
Read = Callable[[int, int], bytes]  # Takes a length and a position, as `os.pread` does.


class ChunkStore:
    """A job's `_files` folder."""

    def __init__(self, job: Store) -> None:
        self._store = job / names.FILES
        self._stored: dict[str, str] = {}  # Checksum -> name.
        self._sizes: dict[str, int] = {}  # By name.

    def reuse_only(self, files: Iterable[SyncedFile]) -> None:
        """From now on, `put` skips only the chunks of these files. Any other may be deleted at any time."""
        self._stored = {_checksum_in(chunk): chunk for file in files for chunk in file.chunks}

    def take_stock(self) -> None:
        """Call before a round of `put`, so that a chunk which the store has lost or cut short is stored again."""
        self._sizes = self._store.list() if self._stored else {}

    def holds(self, file: SyncedFile) -> bool:
        return sum(self._sizes.get(chunk, 0) for chunk in file.chunks) == file.size

    def put(self, attempt: Attempt, read: Read, size: int, *, is_private: bool = False) -> SyncedFile:
        """A chunk that is stored already is not uploaded again."""

        def put_chunk(start: int) -> str:
            data = read(min(CHUNK_BYTES, size - start), start)
            name = self._stored.get(digest := checksum(data), "")
            if self._sizes.get(name) != len(data):
                name = f"{attempt}-{digest}"
                (self._store.put_private if is_private else self._store.put)(name, data)
                self._sizes[name] = len(data)
                self._stored[digest] = name
            return name

        chunks = in_parallel(put_chunk, range(0, size, CHUNK_BYTES), PARALLEL_REQUESTS)
        return SyncedFile(sum(self._sizes[chunk] for chunk in chunks), chunks)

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

    def size(self) -> int:
        return sum(self._store.list().values())

    def stored_by(self, is_chosen: Callable[[Attempt], bool]) -> set[str]:
        owners = {chunk: names.chunk_owner(chunk) for chunk in self._store.list()}
        return {chunk for chunk, owner in owners.items() if owner and is_chosen(owner)}

    def delete(self, chunks: Iterable[str]) -> None:
        in_parallel(self._store.delete, list(chunks), PARALLEL_REQUESTS)


def is_same(file: SyncedFile, path: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != file.size:
        return False
    with open(path, "rb") as local:
        return begins_with(lambda length, start: os.pread(local.fileno(), length, start), file)


def begins_with(read: Read, file: SyncedFile) -> bool:
    return all(
        checksum(read(max(0, min(CHUNK_BYTES, file.size - start)), start)) == _checksum_in(chunk)
        for start, chunk in zip(itertools.count(0, CHUNK_BYTES), file.chunks)
    )


def _checksum_in(chunk: str) -> str:
    return chunk.rpartition("-")[2]
