"""Finds the run's local files, and brings them back after a resume."""

import itertools
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_preempt._errors import DamagedCheckpointError, StoreError
from lightning_preempt._fit.backup import ASIDE_SUFFIX, Backup, UserFolder
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import log, printable
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.run_files import Root, TensorBoardHistory, find_roots
from lightning_preempt._store.files import Files, is_same
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Synced, SyncedFile
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Loaded


class RunFolder:
    def __init__(self, trainer: Any, settings: Settings, job: Job, patches: Patches) -> None:
        self._job, self._files = job, Files(job.store)
        self._roots = dict(find_roots(trainer, patches) if settings.sync_artifacts else {})
        taken = {settings.dirpath, settings.job_url, *(root.folder for root in self._roots.values())}
        for typed, folder in settings.sync_dirs.items():
            root = UserFolder(typed, folder, not_below=taken)
            self._roots[root.key] = root
        self._restored: Synced = {}
        self.event_files: list[str] = []  # This attempt's, for its record.

    def restore(self, loaded: Loaded | None, ranks: Ranks) -> None:
        """Every rank must call this."""
        synced = loaded.manifest.synced if loaded else {}
        ranks.on_first(lambda: self._restore(synced))
        for key in synced.keys() & self._roots.keys():
            assert loaded is not None
            self._roots[key].adapt(loaded.state)

    def backup(self) -> Backup:
        return Backup(self._files, self._roots, self._restored)

    def _restore(self, synced: Synced) -> None:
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
        try:
            if not is_same(file, path):
                self._files.fetch(
                    file, path, partial(_set_aside, path) if isinstance(root, UserFolder) else lambda: None
                )
        except DamagedCheckpointError as error:
            log.warning(f"Cannot restore {printable(path)}: {error}. Training goes on without it.")
            return False
        except OSError as error:
            raise StoreError(
                printable(f"Cannot restore {path}: {error}. Make room for it, or stop syncing it.")
            ) from None
        return True


def _set_aside(path: str) -> None:
    """The local file may hold something that was never stored."""
    if os.path.lexists(path):
        spare = (f"{path}{ASIDE_SUFFIX}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        os.rename(path, aside := next(name for name in spare if not os.path.lexists(name)))
        log.warning(printable(f"{path} differs from the checkpoint's copy, and has been moved to {aside}."))
