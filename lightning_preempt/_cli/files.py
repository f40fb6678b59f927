"""Fetches a checkpoint's synced files. Imports no torch."""

import itertools
import os
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from lightning_preempt._cli.inventory import only_job, take_inventory
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, DamagedCheckpointError, StoreError
from lightning_preempt._log import listed, printable
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.chunks import ChunkStore, is_same
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import SyncedFile, SyncedFolders
from lightning_preempt._store.store import Store


class SyncedFiles:
    """Those of one checkpoint that match `pattern`, by the paths that a download gives them."""

    def __init__(self, store: Store, pattern: str) -> None:
        self.job, (self.folder, *self.other_trainings) = _job_and_checkpoints(store)
        files: dict[Path, SyncedFile] = {}
        taken: list[str] = []
        for key, held in _synced(Job(self.job), self.folder).items():
            taken.append(_folder_name(key, taken))
            files.update({Path(taken[-1], name): file for name, file in held.items()})
        if not files:
            raise CheckpointNotFoundError(f"{self.folder} has no synced files. See sync_artifacts and sync_dirs.")
        self.files = {
            path: file
            for path, file in files.items()
            if any(text == pattern or fnmatchcase(text, pattern) for text in (path.name, str(path)))
        }
        if not self.files:
            raise CheckpointNotFoundError(printable(f"No file matches {pattern}. These exist: {listed(list(files))}"))


class Download:
    """Making one checks all that can be checked before anything is written."""

    def __init__(self, synced: SyncedFiles, out: Path, *, force: bool) -> None:
        self.folder = synced.folder
        self._chunks = ChunkStore(synced.job)
        self.files = {out / path: file for path, file in synced.files.items()}
        if outside := [str(path) for path in self.files if not path.parent.resolve().is_relative_to(out.resolve())]:
            raise ConfigurationError(f"A link would lead {listed(outside)} out of OUT. Choose another folder.")
        self._present = {path for path, file in self.files.items() if is_same(file, str(path))}
        if not force and (others := [str(each) for each in self.files.keys() - self._present if os.path.lexists(each)]):
            raise ConfigurationError(
                f"Other files are in the way: {listed(sorted(others))}. Pass --force to replace them."
            )

    def run(self, advance: Callable[[int], None]) -> dict[Path, str]:
        """Returns the files that are damaged, and so were not written."""
        damage = {}
        for path, file in self.files.items():
            try:
                if path in self._present:
                    advance(file.size)
                else:
                    self._chunks.fetch(file, str(path), _install, advance)
            except DamagedCheckpointError as error:
                checkpoint.require_not_pruned(self.folder)
                damage[path] = str(error)
            except OSError as error:
                raise StoreError(printable(f"Cannot write {path}: {error.strerror}.")) from None
        return damage


def _install(fetched: str, path: str) -> None:
    """Nobody may read the new file who could not read the old one."""
    if os.path.exists(path):
        os.chmod(fetched, os.stat(fetched).st_mode & (os.stat(path).st_mode | 0o700))
    os.replace(fetched, path)


def _synced(job: Job, folder: Store) -> SyncedFolders:
    try:
        manifest = checkpoint.read_manifest(folder, check_sizes=False)
        return job.synced_files(names.CheckpointName.parse(folder.name), manifest)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"Checkpoint {folder} is damaged: {error}.") from None


def _job_and_checkpoints(store: Store) -> tuple[Store, list[Store]]:
    """For a job's URL, the newest checkpoint of each of its trainings, and the newest of all first."""
    if job_url := names.job_url_of(store.url):
        return Store.open(job_url, store.storage_options), [store]
    inventory = take_inventory(*only_job(store))
    if not (entries := inventory.candidates() or inventory.entries):
        raise CheckpointNotFoundError(f"{store} has no checkpoint yet.")
    newest: dict[int, Store] = {}
    for entry in entries:
        newest.setdefault(entry.name.fit, entry.folder)
    return store, list(newest.values())


def _folder_name(key: str, taken: Collection[str]) -> str:
    """The kind of source, or the name of the user's own folder."""
    kind, _, detail = key.partition(":")
    name = re.sub(r"[/\0]|^\.*$", "_", os.path.basename(detail) if kind == "folder" else kind)
    return next(
        each for each in itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2))) if each not in taken
    )
