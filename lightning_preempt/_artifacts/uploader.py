"""Takes the run's local files along with each save. Rank 0 does this alone."""

import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial

from lightning_preempt._artifacts.source import ArtifactSource
from lightning_preempt._log import log, printable
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.manifest import SyncedFile, SyncedFolders
from lightning_preempt._store.names import Attempt

_TRIES = 3

Signature = tuple[int, ...]


class _OpenFile:
    """Held open, a file can still be read after ModelCheckpoint has deleted it."""

    def __init__(self, source: ArtifactSource, path: str) -> None:
        self.source, self.path = source, path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.read: Callable[[int, int], bytes] = partial(os.pread, self._descriptor)
        self.signature = _signature(os.fstat(self._descriptor))
        if source.is_rewritten_at_will:
            data = self.read(self.signature[0], 0)
            self.read = lambda length, start: data[start : start + length]

    def is_unchanged(self) -> bool:
        if self.source.only_grows or self.source.is_rewritten_at_will:
            return True
        return _signature(os.fstat(self._descriptor)) == self.signature


class ArtifactUploader:
    """Stores each version of a file once. The training thread and the upload thread take turns at it."""

    def __init__(self, chunks: ChunkStore, sources: Mapping[str, ArtifactSource], restored: SyncedFolders) -> None:
        """What `restored` holds for none of the sources goes on into every manifest, so that it is never deleted."""
        self._chunks, self._sources = chunks, sources
        self._unclaimed = {key: held for key, held in restored.items() if key not in sources}
        self._versions: dict[str, tuple[Signature | None, SyncedFile]] = {
            path: (None, file) for path, file in self._by_path(restored).items()
        }
        self.note_commit(restored)

    def capture(self) -> Callable[[Attempt], SyncedFolders]:
        """Call at a boundary. The result uploads what has changed, and is for a background thread."""
        now = {
            key: self._open_changed(source)
            for key, source in self._sources.items()
            if not source.is_listed_in_background
        }

        def upload(attempt: Attempt) -> SyncedFolders:
            synced = dict(self._unclaimed)
            for key, source in self._sources.items():
                opened = now[key] if key in now else dict.fromkeys(source.files())
                versions = {
                    path: self._version(attempt, source, path, file, key in now) for path, file in opened.items()
                }
                synced[key] = {os.path.relpath(path, source.folder): file for path, file in versions.items() if file}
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

    def _open_changed(self, source: ArtifactSource) -> dict[str, _OpenFile | None]:
        return {path: self._open_if_changed(source, path) for path in source.files()}

    def _open_if_changed(self, source: ArtifactSource, path: str) -> _OpenFile | None:
        try:
            is_stored = path in self._versions and self._versions[path][0] == _signature(os.stat(path))
            return None if is_stored else _OpenFile(source, path)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning(printable(f"Cannot keep a copy of {path}: {error.strerror}."))
            return None

    def _version(
        self, attempt: Attempt, source: ArtifactSource, path: str, file: _OpenFile | None, is_from_boundary: bool
    ) -> SyncedFile | None:
        """A file that keeps changing while it is read stays at the version stored before."""
        file = file if is_from_boundary else self._open_if_changed(source, path)
        for _ in range(_TRIES):
            if file is None:
                break
            writes = source.writes
            stored = self._chunks.put(attempt, file.read, file.signature[0])
            if file.is_unchanged() and (is_from_boundary or writes == source.writes):
                self._versions[path] = file.signature, stored
                break
            # What is opened in here, away from a boundary, may be half written.
            file, is_from_boundary = None if source.writes % 2 else self._open_if_changed(source, path), False
        return self._versions[path][1] if path in self._versions else None


def _signature(status: os.stat_result) -> Signature:
    return status.st_size, status.st_mtime_ns, status.st_ino
