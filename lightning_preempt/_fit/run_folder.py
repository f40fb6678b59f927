"""Finds the run's local files, and brings them back after a resume."""

import itertools
import os
import shutil
from collections.abc import Callable, Mapping, Set
from typing import Any

from lightning_preempt._errors import DamagedCheckpointError, StoreError
from lightning_preempt._fit.backup import ASIDE_SUFFIX, Backup, UserFolder
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import counted, log, printable
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.run_files import BestModels, Root, TensorBoardHistory, find_roots
from lightning_preempt._store.files import Files, is_same
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Synced, SyncedFile
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Loaded


class RunFolder:
    def __init__(self, trainer: Any, settings: Settings, job: Job, patches: Patches) -> None:
        self._job, self._files = job, Files(job.store)
        artifacts = find_roots(trainer, patches) if settings.sync_artifacts else {}
        folders = [
            UserFolder(typed, folder, not_below={settings.dirpath, settings.job_url}, others=artifacts.values())
            for typed, folder in settings.sync_dirs.items()
        ]
        # The folders come first, so that a stale copy in one never replaces a logger's own.
        self._roots = {**{folder.key: folder for folder in folders}, **artifacts}
        self._restored: Synced = {}
        self.event_files: list[str] = []  # This attempt's, for its record.

    def restore(self, loaded: Loaded | None, ranks: Ranks) -> None:
        """Every rank must call this."""
        synced = self._follow_moves(loaded.manifest.synced) if loaded else {}
        ranks.on_first(lambda: self._restore(synced))
        for key in synced.keys() & self._roots.keys():
            assert loaded is not None
            self._roots[key].adapt(loaded.state)

    def backup(self) -> Backup:
        return Backup(self._files, self._roots, self._restored)

    def _follow_moves(self, synced: Synced) -> Synced:
        """A scratch folder's path often changes with each attempt, all but its last part."""

        def folders_named(name: str, keys: Set[str]) -> list[str]:
            paths = {key: key.removeprefix(UserFolder.PREFIX) for key in keys if key.startswith(UserFolder.PREFIX)}
            return [key for key, path in paths.items() if os.path.basename(path) == name]

        synced = dict(synced)
        for name in {os.path.basename(root.folder) for root in self._roots.values()}:
            old = folders_named(name, synced.keys() - self._roots.keys())
            new = folders_named(name, self._roots.keys() - synced.keys())
            if len(old) == len(new) == 1:
                synced[new[0]] = synced.pop(old[0])
        return synced

    def _restore(self, synced: Synced) -> None:
        self._restored = {key: held for key, held in synced.items() if held and key not in self._roots}
        for key, held in self._restored.items():
            log.warning(
                f"Not restoring {counted(len(held), 'file')} of {printable(key)}, which this attempt does not sync. "
                "They stay in the store for one that does."
            )
        boards = [root for root in self._roots.values() if isinstance(root, TensorBoardHistory)]
        self.event_files = [os.path.basename(path) for board in boards if (path := board.newest_file())]
        for key, root in self._roots.items():
            self._restored[key] = {
                name: file for name, file in synced.get(key, {}).items() if self._fetch(root, name, file)
            }
            paths = [os.path.join(root.folder, name) for name in self._restored[key]]
            root.restored(paths)
            if isinstance(root, TensorBoardHistory) and len(root.files()) > len(paths) + 1:
                root.hide(self._earlier_event_files(), except_for=paths)

    def _earlier_event_files(self) -> set[str]:
        records: Mapping[Any, Any] = self._job.records()
        return {name for start, _ in records.values() for name in start.get("event_files", [])} - set(self.event_files)

    def _fetch(self, root: Root, name: str, file: SyncedFile) -> bool:
        path, top = os.path.join(root.folder, name), os.path.realpath(root.folder)
        if os.path.commonpath([top, os.path.realpath(os.path.dirname(path))]) != top:
            log.warning(printable(f"Not restoring {path}: a link leads out of {root.folder}."))
            return False
        if isinstance(root, UserFolder) and root.leaves_alone(path):
            return False
        try:
            if not is_same(file, path):
                self._files.fetch(file, path, _INSTALLERS.get(type(root), os.replace))
        except DamagedCheckpointError as error:
            log.warning(f"Cannot restore {printable(path)}: {error}. Training goes on without it.")
            return False
        except OSError as error:
            raise StoreError(
                printable(f"Cannot restore {path}: {error}. Make room for it, or stop syncing it.")
            ) from None
        return True


def _install_user_file(fetched: str, path: str) -> None:
    """The local file may hold something that was never stored."""
    spare = (f"{path}{ASIDE_SUFFIX}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    aside = next(name for name in spare if not os.path.lexists(name))
    if os.path.isfile(path) and not os.path.islink(path) and os.stat(path).st_nlink == 1 and os.access(path, os.W_OK):
        # In place, because the script may have it open already, as it does a log.
        _set_aside(path, aside, shutil.copy2)
        shutil.copyfile(fetched, path)
    else:
        _set_aside(path, aside, os.rename)
        os.replace(fetched, path)


def _install_model(fetched: str, path: str) -> None:
    """The local file is from lost steps, or another run's. Only the first and the latest stay, since they are large."""
    first = path + ASIDE_SUFFIX
    _set_aside(path, f"{first}-2" if os.path.lexists(first) else first, os.replace)
    os.replace(fetched, path)


def _set_aside(path: str, aside: str, move: Callable[[str, str], object]) -> None:
    if os.path.lexists(path):
        move(path, aside)
        log.warning(printable(f"{path} differs from the checkpoint's copy, and has been moved to {aside}."))


_INSTALLERS: dict[type, Callable[[str, str], None]] = {UserFolder: _install_user_file, BestModels: _install_model}
