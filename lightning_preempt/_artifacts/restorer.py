"""Finds the run's local files, and brings them back after a resume."""

import os
from collections.abc import Callable, Set
from contextlib import closing, suppress

from lightning_preempt._artifacts.arrival import Arrival
from lightning_preempt._artifacts.folders import UserFolder
from lightning_preempt._artifacts.source import ArtifactSource, for_each_file
from lightning_preempt._artifacts.uploader import ArtifactUploader
from lightning_preempt._errors import DamagedCheckpointError, PreemptError, StoreError
from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._log import counted, log, printable
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._settings import Settings
from lightning_preempt._store.chunks import ChunkStore, is_same
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import SyncedFile, SyncedFolders
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.urls import is_in_bucket
from lightning_preempt._waits import Wait


class ArtifactRestorer:
    """Matches the stored files to this attempt's sources. Rank 0 fetches them."""

    def __init__(self, artifacts: dict[str, ArtifactSource], settings: Settings, job: Job, for_saves: Job) -> None:
        self._job = job
        self._chunks = ChunkStore(job.store)
        folders = [
            UserFolder(
                typed,
                folder,
                not_below={settings.dirpath, settings.job_url},
                others=artifacts.values(),
                is_for_bucket=is_in_bucket(settings.dirpath),
            )
            for typed, folder in settings.sync_dirs.items()
        ]
        # The folders come first, so that a stale copy in one never replaces a logger's own.
        self._sources = {**{folder.key: folder for folder in folders}, **artifacts}
        self._expected: dict[str, tuple[ArtifactSource, SyncedFile]] = {}  # By path, on rank 0.
        self.uploader = ArtifactUploader(ChunkStore(for_saves.store), self._sources)
        self._arrival: Arrival | None = None
        self.own_files: list[str] = []  # Those that this attempt has begun, for its record.

    def restore(self, checkpoint: Checkpoint | None, name: CheckpointName | None, ranks: Ranks) -> None:
        """Every rank must call this."""
        for key, (reconciled, expected) in ranks.on_first(lambda: self._restore(checkpoint, name)).items():
            if checkpoint and key in self._sources:
                self._sources[key].expected = expected
                self._sources[key].adapt(checkpoint.state, reconciled)
        late = [source for source in self._sources.values() if source.expected]
        if late:
            entries = [entry for source in late for entry in source.expected_entries()]
            size = sum(file.size for _, file in self._expected.values())
            self._arrival = Arrival(entries, [source.folder for source in late], size, self._fetch_expected, ranks)
        for source in late:
            source.arrival = self._arrival

    def after_step(self) -> None:
        if self._arrival:
            self._arrival.after_step()

    def settle(self) -> None:
        """Every rank must call this."""
        for source in self._sources.values():
            source.settle()

    def close(self, *, waits: bool) -> None:
        if self._arrival:
            with closing(self._arrival), suppress(PreemptError):
                if waits:
                    self._arrival.wait()

    def _follow_moves(self, synced: SyncedFolders) -> SyncedFolders:
        """A scratch folder's path often changes with each attempt, all but its last part."""

        def folders_named(name: str, keys: Set[str]) -> list[str]:
            paths = {key: key.removeprefix(UserFolder.PREFIX) for key in keys if key.startswith(UserFolder.PREFIX)}
            return [key for key, path in paths.items() if os.path.basename(path) == name]

        synced = dict(synced)
        for name in {os.path.basename(source.folder) for source in self._sources.values()}:
            old = folders_named(name, synced.keys() - self._sources.keys())
            new = folders_named(name, self._sources.keys() - synced.keys())
            if len(old) == len(new) == 1:
                synced[new[0]] = synced.pop(old[0])
        return synced

    def _restore(
        self, checkpoint: Checkpoint | None, name: CheckpointName | None
    ) -> dict[str, tuple[object, set[str]]]:
        synced = self._follow_moves(self._job.synced_files(name, checkpoint.manifest)) if checkpoint else {}
        kept = {key: held for key, held in synced.items() if held and key not in self._sources}
        for key, held in kept.items():
            log.warning(
                f"Not restoring {counted(len(held), 'file')} of {printable(key)}, which this attempt does not sync. "
                "They stay in the store for one that does."
            )
        self.own_files = [name for source in self._sources.values() for name in source.own_files()]
        reconciled = {}
        for key, source in self._sources.items():
            restored = self._restore_source(source, source.making_way(synced.get(key, {})))
            kept[key] = {os.path.relpath(path, source.folder): file for path, file in restored.items()}
            if checkpoint and key in synced:
                reconciled[key] = source.reconcile(checkpoint.state, restored), source.expected
            self._expected.update({path: (source, restored[path]) for path in source.expected})
        self.uploader.note_commit(kept)
        return reconciled

    def _restore_source(self, source: ArtifactSource, held: dict[str, SyncedFile]) -> dict[str, SyncedFile]:
        """Returns those that the disk now holds as they are stored, or is to hold, by path."""
        stored = {os.path.join(source.folder, name): file for name, file in held.items()}
        if source.arrives_late:
            source.expected = {
                path for path, file in stored.items() if not (os.path.lexists(path) and source.is_users(path, file))
            }
        restored = {path: stored[path] for path in source.expected}
        sizes = {path: file.size for path, file in stored.items() if path not in restored}
        progress = Wait(f"Restoring {source.folder}", sum(sizes.values()))

        def fetch(path: str) -> None:
            if self._fetch(source, path, stored[path], progress.advance):
                restored[path] = stored[path]

        with progress.shown(bool(sizes)):
            for_each_file(fetch, sizes)
        present = [
            path for path, file in stored.items() if path in restored or (file.is_given and os.path.isfile(path))
        ]
        source.restored(present)
        source.note_start({path for path, file in restored.items() if not file.is_given})
        source.hide_lost(self._files_of_earlier_attempts, restored=present)
        return dict(sorted(restored.items()))

    def _fetch_expected(self, advance: Callable[[int], None]) -> list[str]:
        """Returns those that are lost."""
        lost = []

        def fetch(path: str) -> None:
            source, file = self._expected[path]
            if not self._fetch(source, path, file, advance):
                lost.append(path)

        for_each_file(fetch, {path: file.size for path, (_, file) in self._expected.items()})
        return lost

    def _files_of_earlier_attempts(self) -> set[str]:
        records = self._job.records()
        return {name for start, _ in records.values() for name in start.get("event_files", [])} - set(self.own_files)

    def _fetch(self, source: ArtifactSource, path: str, file: SyncedFile, advance: Callable[[int], None]) -> bool:
        """Tells whether the disk now holds it."""
        if is_held := self._put_in_place(source, path, file, advance):
            self.uploader.note_restored(source, path, file)
        return is_held

    def _put_in_place(
        self, source: ArtifactSource, path: str, file: SyncedFile, advance: Callable[[int], None]
    ) -> bool:
        top = os.path.realpath(source.folder)
        if os.path.commonpath([top, os.path.realpath(os.path.dirname(path))]) != top:
            log.warning(printable(f"Not restoring {path}: a link leads out of {source.folder}."))
            return False
        if source.leaves_alone(path):
            return False
        if os.path.lexists(path) and source.is_users(path, file):
            return is_same(file, path)
        try:
            if is_same(file, path):
                advance(file.size)
            else:
                self._chunks.fetch(file, path, source.install, advance)
        except DamagedCheckpointError as error:
            log.warning(f"Cannot restore {printable(path)}: {error}. Training goes on without it.")
            return False
        except OSError as error:
            raise StoreError(
                printable(f"Cannot restore {path}: {error}. Make room for it, or stop syncing it.")
            ) from None
        if file.mode is not None and not os.path.islink(path):
            with suppress(OSError):  # Many mounts have no modes.
                os.chmod(path, file.mode)
        return True
