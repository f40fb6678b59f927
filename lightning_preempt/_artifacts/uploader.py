"""Takes the run's local files along with each save. Rank 0 does this alone."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from lightning_preempt._artifacts.reading import OpenFile, Signature, memory_mapped, open_between_writes, signature_of
from lightning_preempt._artifacts.source import ArtifactSource
from lightning_preempt._log import log, printable
from lightning_preempt._store.chunks import ChunkStore, begins_with
from lightning_preempt._store.manifest import SyncedFile, SyncedFolders
from lightning_preempt._store.names import Attempt

SETTLING_SECONDS = 1.0  # A save waits this long, in all, for files that are being rewritten.
_TRIES = 3


class _Version(NamedTuple):
    """What is stored of a file."""

    signature: Signature | None  # While the local file has this one, it need not be read again.
    file: SyncedFile


class ArtifactUploader:
    """Stores each version of a file once. The training thread and the upload thread take turns at it."""

    def __init__(self, chunks: ChunkStore, sources: Mapping[str, ArtifactSource], restored: SyncedFolders) -> None:
        """What `restored` holds for none of the sources goes on into every manifest, so that it is never deleted."""
        self._chunks = chunks
        self._sources = sources
        self._unclaimed = {key: held for key, held in restored.items() if key not in sources}
        self._versions = {path: _Version(None, file) for path, file in self._by_path(restored).items()}
        self._warned_of: set[str] = set()
        self.note_commit(restored)

    def capture(self) -> Callable[[Attempt], SyncedFolders]:
        """Call at a boundary. The result uploads what has changed, and is for a background thread."""
        opened = {
            key: {path: self._open_if_changed(source, path) for path in source.files()}
            for key, source in self._sources.items()
            if not source.is_listed_in_background
        }

        def upload(attempt: Attempt) -> SyncedFolders:
            self._chunks.take_stock()
            self._versions = {path: each for path, each in self._versions.items() if self._chunks.holds(each.file)}
            synced = dict(self._unclaimed)
            deadline = time.monotonic() + SETTLING_SECONDS
            for key, source in self._sources.items():
                if key in opened:
                    paths = list(opened[key])
                    for path, file in opened[key].items():
                        self._store_from_boundary(attempt, source, path, file)
                else:
                    self._store_as_found(attempt, paths := list(source.files()), deadline)
                stored = (path for path in paths if path in self._versions)
                synced[key] = {
                    os.path.relpath(path, source.folder): self._versions[path].file._replace(
                        is_given=source.is_given(path)
                    )
                    for path in stored
                }
            return synced

        return upload

    def note_commit(self, synced: SyncedFolders) -> None:
        """Chunks that the newest manifest does not name may be deleted at any time."""
        kept = self._by_path(synced)
        self._versions = {path: version for path, version in self._versions.items() if path in kept}
        self._chunks.reuse_only(file for held in synced.values() for file in held.values())

    def _by_path(self, synced: SyncedFolders) -> dict[str, SyncedFile]:
        return {
            os.path.join(source.folder, name): file
            for key, source in self._sources.items()
            for name, file in synced.get(key, {}).items()
        }

    def _is_stored(self, path: str) -> bool:
        return path in self._versions and self._versions[path].signature == signature_of(os.stat(path))

    def _open_if_changed(self, source: ArtifactSource, path: str) -> OpenFile | None:
        with self._unless_unreadable(path):
            if not self._is_stored(path):
                return OpenFile(path, at_once_up_to=math.inf if source.is_rewritten_at_will else 0)
        return None

    def _put(self, attempt: Attempt, file: OpenFile) -> SyncedFile:
        return self._chunks.put(attempt, file.read, file.size, is_private=not file.mode & 0o044)._replace(
            mode=file.mode
        )

    def _store_from_boundary(self, attempt: Attempt, source: ArtifactSource, path: str, file: OpenFile | None) -> None:
        """For Lightning's own files. One that is rewritten each time it is read stays at the version stored before."""
        for _ in range(_TRIES):
            writes = source.writes
            is_late = file is None
            # What is opened in here, away from a boundary, may be half written.
            if not (file := file or (None if writes % 2 else self._open_if_changed(source, path))):
                return
            stored = self._put(attempt, file)
            is_whole = source.only_grows or source.is_rewritten_at_will or file.is_unchanged()
            if is_whole and not (is_late and writes != source.writes):
                self._versions[path] = _Version(file.signature, stored)
                return
            file = None

    def _store_as_found(self, attempt: Attempt, paths: list[str], deadline: float) -> None:
        """For the user's files, which may be written at any time. Each is stored as it is now, and never left stale."""
        if not paths:
            return
        is_mapped = memory_mapped()
        for path in paths:
            with self._unless_unreadable(path):
                if self._is_stored(path) and not is_mapped(path):
                    continue
                earlier = self._versions[path].file if path in self._versions else None
                file, is_whole = open_between_writes(path, earlier, deadline)
                stored = self._put(attempt, file)
                self._versions[path] = _Version(
                    None if file.may_change_unseen or is_mapped(path) else file.signature, stored
                )
                if not is_whole or (
                    (is_mapped(path) or not file.is_unchanged()) and not begins_with(file.read, stored)
                ):
                    self._warn(
                        path,
                        f"{path} was changing while it was read, so its stored copy may be incomplete or mix two "
                        "moments. To avoid that, write it under another name and rename it.",
                    )

    @contextmanager
    def _unless_unreadable(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                self._warn(path, f"Cannot keep a copy of {path}: {error.strerror}.")

    def _warn(self, path: str, message: str) -> None:
        if path not in self._warned_of:
            self._warned_of.add(path)
            log.warning(printable(message))
