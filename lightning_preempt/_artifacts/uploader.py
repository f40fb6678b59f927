"""Takes the run's local files along with each save. Rank 0 does this alone."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from lightning_preempt._artifacts.gate import without_waiting
from lightning_preempt._artifacts.reading import OpenFile, Signature, memory_mapped, open_between_writes, signature_of
from lightning_preempt._artifacts.source import ArtifactSource, for_each_file
from lightning_preempt._log import log, printable
from lightning_preempt._store.chunks import ChunkStore, begins_with
from lightning_preempt._store.manifest import SyncedFile, SyncedFolders
from lightning_preempt._store.names import Attempt
from lightning_preempt._waits import Wait

SETTLING_SECONDS = 1.0  # A save waits this long, in all, for files that are being rewritten.
_MAX_OPEN_FILES = 32  # For each source. Further ones are opened when their turn comes.
_TRIES = 3


class _Version(NamedTuple):
    """What is stored of a file."""

    signature: Signature | None  # While the local file has this one, it need not be read again.
    file: SyncedFile


class ArtifactUploader:
    """Stores each version of a file once. One upload runs at a time."""

    def __init__(self, chunks: ChunkStore, sources: Mapping[str, ArtifactSource]) -> None:
        self.sources = sources
        # The last whole set of files. Those of no source go on into every manifest, so that they are never deleted.
        self.committed: SyncedFolders = {}
        self.advance: Callable[[int], None] = lambda size: None  # Gets the bytes that have been dealt with.
        self._chunks = chunks
        self._versions: dict[str, _Version] = {}
        self._warned_of: set[str] = set()

    def note_restored(self, source: ArtifactSource, path: str, file: SyncedFile) -> None:
        """Any thread may call this."""
        with suppress(OSError):
            signature = None if source.is_listed_in_background else signature_of(os.stat(path))
            self._versions[path] = _Version(signature, file)

    def capture(self) -> "FilesAtBoundary | None":
        with without_waiting():  # A logger's folder may hold model files, and a preemption's save has no time for them.
            return FilesAtBoundary(self) if self.sources or self.committed else None

    def note_commit(self, synced: SyncedFolders) -> Collection[str]:
        """Chunks that the newest manifest does not name may be deleted at any time."""
        self.committed = synced
        kept = {
            os.path.join(source.folder, name) for key, source in self.sources.items() for name in synced.get(key, ())
        }
        self._versions = {path: version for path, version in self._versions.copy().items() if path in kept}
        return self._chunks.reuse_only(file for held in synced.values() for file in held.values())

    def version(self, path: str) -> SyncedFile | None:
        found = self._versions.get(path)
        return found.file if found else None

    def is_stored(self, path: str) -> bool:
        found = self._versions.get(path)
        with suppress(OSError):
            return found is not None and found.signature == signature_of(os.stat(path))
        return False

    def open_if_changed(self, source: ArtifactSource, path: str) -> OpenFile | None:
        with self._unless_unreadable(path):
            if not self.is_stored(path):
                return OpenFile(path, at_once_up_to=math.inf if source.is_rewritten_at_will else 0)
        return None

    def begin_round(self, attempt: Attempt, pause: Callable[[], None]) -> None:
        self._chunks.begin_round(attempt, pause)
        self._versions = {path: each for path, each in self._versions.copy().items() if self._chunks.holds(each.file)}

    def store_from_boundary(self, source: ArtifactSource, path: str, file: OpenFile | None, score: str | None) -> None:
        """For Lightning's own files. One that is rewritten each time it is read stays at the version stored before."""
        for _ in range(_TRIES):
            writes = source.writes
            is_late = file is None
            # What is opened in here, away from a boundary, may be half written.
            if not (file := file or (None if writes % 2 else self.open_if_changed(source, path))):
                return
            stored = self._put(path, file)._replace(score=score)
            is_whole = source.only_grows or source.is_rewritten_at_will or file.is_unchanged()
            if is_whole and not (is_late and writes != source.writes):
                self._versions[path] = _Version(file.signature, stored)
                return
            file = None

    def store_as_found(self, path: str, is_mapped: Callable[[str], bool], deadline: float) -> None:
        """For the user's files, which may be written at any time. Each is stored as it is now, and never left stale."""
        with self._unless_unreadable(path):
            if self.is_stored(path) and not is_mapped(path):
                return
            file, is_whole = open_between_writes(path, self.version(path), deadline)
            stored = self._put(path, file)
            self._versions[path] = _Version(
                None if file.may_change_unseen or is_mapped(path) else file.signature, stored
            )
            may_be_mixed = (is_mapped(path) or not file.is_unchanged()) and not begins_with(file.read, stored)
            if not is_whole or may_be_mixed:
                self._warn(
                    path,
                    f"{path} was changing while it was read, so its stored copy may be incomplete or mix two "
                    "moments. To avoid that, write it under another name and rename it.",
                )

    def _put(self, path: str, file: OpenFile) -> SyncedFile:
        stored = self._chunks.put(
            file.read, file.size, self.version(path), is_private=not file.mode & 0o044, advance=self.advance
        )
        return stored._replace(mode=file.mode)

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


class FilesAtBoundary:
    """Make it on the training thread. The rest is for the background."""

    def __init__(self, uploader: ArtifactUploader) -> None:
        self._uploader = uploader
        self._arriving: SyncedFolders = {}  # They stay as they are stored.
        self._paths: dict[str, list[str]] = {}  # By source.
        self._opened: dict[str, OpenFile | None] = {}
        self._scores: dict[str, str] = {}
        self._done: set[str] = set()
        for key, source in uploader.sources.items():
            entries = source.expected_entries()
            held = uploader.committed.get(key, {}) if entries else {}
            self._arriving[key] = {name: file for name, file in held.items() if name.split(os.sep)[0] in entries}
            if not source.is_listed_in_background:
                self._paths[key] = list(source.files())
                self._scores.update(source.scores())
                changed = [path for path in self._paths[key] if not uploader.is_stored(path)]
                self._opened.update(
                    {path: uploader.open_if_changed(source, path) for path in changed[:_MAX_OPEN_FILES]}
                )

    def upload(self, attempt: Attempt, pause: Callable[[], None], is_awaited: Callable[[], bool]) -> SyncedFolders:
        uploader = self._uploader
        uploader.begin_round(attempt, pause)
        deadline = time.monotonic() + SETTLING_SECONDS
        for key, source in uploader.sources.items():
            if source.is_listed_in_background:
                self._paths[key] = list(source.files())
            sizes = [_size(path) for path in self._paths[key] if not uploader.is_stored(path)]
            progress = Wait(f"Syncing {source.folder}", int(sum(filter(math.isfinite, sizes))), is_awaited=is_awaited)
            with progress.shown(bool(sizes)) as uploader.advance:
                self._upload_source(source, self._paths[key], deadline)
        return {**uploader.committed, **{key: self._table(key) for key in uploader.sources}}

    def stored_so_far(self) -> SyncedFolders:
        """What is not of this boundary gives way to a local file, where the disk has survived."""
        synced = dict(self._uploader.committed)
        for key in self._uploader.sources:
            older = {name: file._replace(is_given=True) for name, file in synced.get(key, {}).items()}
            paths = self._paths.get(key)
            is_whole = paths is not None and all(map(self._is_current, paths))
            synced[key] = self._table(key) if is_whole else {**older, **self._table(key, only=self._is_current)}
        return synced

    def _upload_source(self, source: ArtifactSource, paths: list[str], deadline: float) -> None:
        is_mapped = memory_mapped() if paths and source.is_listed_in_background else None

        def store(path: str) -> None:
            if is_mapped:
                self._uploader.store_as_found(path, is_mapped, deadline)
            else:
                self._uploader.store_from_boundary(source, path, self._opened.pop(path, None), self._scores.get(path))
            self._done.add(path)

        for_each_file(store, {path: _size(path) for path in paths})

    def _is_current(self, path: str) -> bool:
        return path in self._done or self._uploader.is_stored(path)

    def _table(self, key: str, only: Callable[[str], bool] = lambda path: True) -> dict[str, SyncedFile]:
        source = self._uploader.sources[key]
        versions = {path: self._uploader.version(path) for path in self._paths.get(key, ()) if only(path)}
        return self._arriving[key] | {
            os.path.relpath(path, source.folder): file._replace(is_given=source.is_given(path))
            for path, file in versions.items()
            if file
        }


def _size(path: str) -> float:
    with suppress(OSError):
        return os.path.getsize(path)
    return math.inf  # It has been deleted, and is held open.
