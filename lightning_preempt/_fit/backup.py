"""Takes the run's local files along with each save. Rank 0 does this alone."""

import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

from lightning_preempt._log import counted, log, printable
from lightning_preempt._resume.run_files import Root
from lightning_preempt._store.files import PARTIAL_SUFFIX, Files
from lightning_preempt._store.manifest import Synced, SyncedFile
from lightning_preempt._store.names import Attempt

MAX_FOLDER_BYTES = 10 << 30
MAX_FOLDER_FILES = 10_000
ASIDE_SUFFIX = ".before-resume"
_TRIES = 3

Signature = tuple[int, ...]


class UserFolder(Root):
    """One of `sync_dirs`. It may be large, so it is walked in the background and not at the boundary."""

    PREFIX = "folder:"

    def __init__(self, typed: str, folder: str, not_below: Collection[str], others: Collection[Root]) -> None:
        super().__init__(self.PREFIX + typed, folder)
        self._not_below, self._others = not_below, others
        self._has_warned = False

    def files(self) -> list[str]:
        found, room = sorted(self._walk(self.folder)), MAX_FOLDER_BYTES
        kept = [path for size, path in found[:MAX_FOLDER_FILES] if (room := room - size) >= 0]
        if len(kept) < len(found) and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{printable(self.folder)} is over the limit of sync_dirs ({MAX_FOLDER_BYTES >> 30} GiB, "
                f"{MAX_FOLDER_FILES} files). Left out: the largest {counted(len(found) - len(kept), 'file')}."
            )
        return kept

    def leaves_alone(self, path: str) -> bool:
        is_ours = ASIDE_SUFFIX in os.path.basename(path) or path.endswith(PARTIAL_SUFFIX)
        return is_ours or any(root.owns(path) for root in self._others)

    def _walk(self, top: str) -> Iterator[tuple[int, str]]:
        for folder, below, files in os.walk(top):
            below[:] = [name for name in below if os.path.join(folder, name) not in self._not_below]
            for path in (os.path.join(folder, name) for name in files):
                if os.path.isfile(path) and not os.path.islink(path) and not self.leaves_alone(path):
                    try:
                        yield os.path.getsize(path), path
                    except FileNotFoundError:
                        continue


class _Open:
    """Held open, a file can still be read after ModelCheckpoint has deleted it."""

    def __init__(self, root: Root, path: str) -> None:
        self.root, self.path = root, path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.read: Callable[[int, int], bytes] = partial(os.pread, self._descriptor)
        self.signature = _signature(os.fstat(self._descriptor))
        if root.is_rewritten_at_will:
            data = self.read(self.signature[0], 0)
            self.read = lambda length, start: data[start : start + length]

    def is_unchanged(self) -> bool:
        if self.root.only_grows or self.root.is_rewritten_at_will:
            return True
        return _signature(os.fstat(self._descriptor)) == self.signature


class Backup:
    def __init__(self, files: Files, roots: Mapping[str, Root], restored: Synced) -> None:
        """What `restored` holds for none of the roots goes on into every manifest, so that it is never deleted."""
        self._files, self._roots = files, roots
        self._unclaimed = {key: held for key, held in restored.items() if key not in roots}
        self._versions: dict[str, tuple[Signature | None, SyncedFile]] = {
            path: (None, file) for path, file in self._by_path(restored).items()
        }
        self.note_commit(restored)

    def take(self) -> Callable[[Attempt], Synced]:
        """Call at a boundary. The result uploads what has changed, and is for a background thread."""
        now = {key: self._open_changed(root) for key, root in self._roots.items() if not isinstance(root, UserFolder)}

        def upload(attempt: Attempt) -> Synced:
            synced = dict(self._unclaimed)
            for key, root in self._roots.items():
                opened = now[key] if key in now else dict.fromkeys(root.files())
                versions = {path: self._version(attempt, root, path, file, key in now) for path, file in opened.items()}
                synced[key] = {os.path.relpath(path, root.folder): file for path, file in versions.items() if file}
            return synced

        return upload

    def note_commit(self, synced: Synced) -> None:
        """Chunks that the newest manifest does not name may be deleted at any time."""
        kept = self._by_path(synced)
        self._versions = {path: version for path, version in self._versions.items() if path in kept}
        self._files.rely_on(file for held in synced.values() for file in held.values())

    def _by_path(self, synced: Synced) -> dict[str, SyncedFile]:
        return {
            os.path.join(root.folder, name): file
            for key, root in self._roots.items()
            for name, file in synced.get(key, {}).items()
        }

    def _open_changed(self, root: Root) -> dict[str, _Open | None]:
        return {path: self._open_if_changed(root, path) for path in root.files()}

    def _open_if_changed(self, root: Root, path: str) -> _Open | None:
        try:
            is_stored = path in self._versions and self._versions[path][0] == _signature(os.stat(path))
            return None if is_stored else _Open(root, path)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                log.warning(printable(f"Cannot keep a copy of {path}: {error.strerror}."))
            return None

    def _version(
        self, attempt: Attempt, root: Root, path: str, file: _Open | None, was_looked_at: bool
    ) -> SyncedFile | None:
        """A file that keeps changing while it is read stays at the version stored before."""
        file = file if was_looked_at else self._open_if_changed(root, path)
        for _ in range(_TRIES):
            if file is None:
                break
            writes = root.writes
            stored = self._files.put(attempt, file.read, file.signature[0])
            if file.is_unchanged() and (was_looked_at or writes == root.writes):
                self._versions[path] = file.signature, stored
                break
            # What is opened in here, away from a boundary, may be half written.
            file, was_looked_at = None if root.writes % 2 else self._open_if_changed(root, path), False
        return self._versions[path][1] if path in self._versions else None


def _signature(status: os.stat_result) -> Signature:
    return status.st_size, status.st_mtime_ns, status.st_ino
