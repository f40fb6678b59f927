"""A job's folder: its checkpoints and the record of its attempts."""

import itertools
import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

import msgspec

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.history import History
from lightning_preempt._store.manifest import (
    Manifest,
    SyncedFolders,
    chunks_in,
    decode_synced,
    encode_synced,
)
from lightning_preempt._store.names import Attempt, CheckpointName, Label
from lightning_preempt._store.records import (
    AttemptCheck,
    AttemptEnd,
    AttemptStart,
    Beat,
    ErrorRecord,
    Records,
    Whereabouts,
)
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel


class _RetentionInfo(NamedTuple):
    """What pruning needs of a manifest."""

    is_finite: bool = False
    chunks: Collection[str] | None = ()  # `None` where we cannot tell.
    is_newer_format: bool = False
    is_milestone: bool = False
    bad_buffers: int = 0

    @classmethod
    def of(cls, manifest: Manifest, *, is_whole: bool) -> "_RetentionInfo":
        is_milestone = bool(manifest.summary.get("milestone"))
        bad_buffers = manifest.summary.get("bad_buffers", 0)
        return cls(is_whole and manifest.is_finite, manifest.chunks, is_milestone=is_milestone, bad_buffers=bad_buffers)


R = TypeVar("R")
_NEWEST_FOLDERS = 8


class Job:
    """Reads, writes and deletes what lies in one job's folder. What to keep is for its callers to say."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._retention_info: dict[CheckpointName, _RetentionInfo] = {}  # Manifests never change, so each is read once.

    def folder(self, name: CheckpointName) -> Store:
        return self.store / f"{names.CHECKPOINTS}/{name}"

    def history(self) -> History:
        folders = [self.store / names.CHECKPOINTS, self.store / names.ATTEMPTS]
        return self.history_from(*in_parallel(Store.list, folders, len(folders)))

    def glance(self) -> History:
        """With only the names of the checkpoints' folders, however many files those hold."""
        listings = [(self.store / names.CHECKPOINTS).folders, (self.store / names.ATTEMPTS).list]
        folders, attempts = in_parallel(lambda listing: listing(), listings, len(listings))
        return replace(
            History.parse({}, attempts), unlisted=frozenset(filter(None, map(CheckpointName.parse, folders)))
        )

    def look_further(self, history: History, fit: int | None) -> History:
        """Lists that training's newest folders, until it has a further candidate or there are no more."""
        known = len(history.candidates(fit))
        seen = set(history.files)
        while len(history.candidates(fit)) == known and (chosen := history.unlisted_of(fit)[:_NEWEST_FOLDERS]):
            listings = in_parallel(lambda name: self.folder(name).list(), chosen, PARALLEL_REQUESTS)
            files = {name: found for name, found in zip(chosen, listings, strict=True) if found}
            history = self._with_unmarked(
                replace(history, files={**history.files, **files}, unlisted=history.unlisted.difference(chosen))
            )
            seen.update(chosen)
            if not (history.candidates(fit) or history.unlisted_of(fit)):
                # A live attempt may have committed a newer one, and pruned these, since their names were listed.
                history = replace(history, unlisted=self.glance().unlisted - seen)
        return history

    def has_checkpoints(self) -> bool:
        return bool((self.store / names.CHECKPOINTS).folders())

    def history_from(self, checkpoints: Mapping[str, int], attempts: Collection[str]) -> History:
        return self._with_unmarked(History.parse(checkpoints, attempts))

    def _with_unmarked(self, history: History) -> History:
        def has_whole_manifest(name: CheckpointName) -> bool:
            try:
                with suppress(IncompatibleCheckpointError):
                    checkpoint.read_manifest(self.folder(name), history.files[name], check_sizes=False)
            except CheckpointNotFoundError:
                return False
            return True

        doubtful = history.lacking_markers()
        is_whole = in_parallel(has_whole_manifest, doubtful, PARALLEL_REQUESTS)
        return replace(history, unmarked=frozenset(itertools.compress(doubtful, is_whole)))

    def attempts_only(self) -> History:
        """With one listing, and no checkpoints."""
        return History.parse({}, (self.store / names.ATTEMPTS).list())

    def attempts_of(self, fit: int) -> list[Attempt]:
        """With one listing of that training's labels."""
        folder = names.labels_folder(fit)
        labels = (Label.parse(f"{folder}/{name}") for name in (self.store / names.ATTEMPTS / folder).list())
        return [label.attempt for label in labels if label]

    def launched_at(self, launch: str) -> float | None:
        return self.last_beat(launch).get("time")

    def recorded_attempts(self) -> list[Attempt]:
        return self.attempts_only().recorded_attempts

    def put_back_markers(self, history: History) -> None:
        """Or those checkpoints would pass for unfinished saves after the next commit."""
        for name in sorted(history.unmarked, reverse=True):
            self.folder(name).put(names.MARKER)

    def record_launch(self, fit: int, where: Whereabouts) -> str:
        """Claims nothing. It lets a later attempt see that this one died before its first step."""
        launch = names.new_launch(fit)
        self._put_record(launch, where)
        return launch

    def forget_launches(self, launches: Sequence[str]) -> None:
        in_parallel((self.store / names.ATTEMPTS).delete, launches, PARALLEL_REQUESTS)

    def claim(self, attempt: Attempt, fit: int, record: AttemptStart) -> None:
        """From here on, older attempts of that training that are still alive stop when they see this record."""
        self._put_time(str(Label(attempt, fit)))
        self._put_record(f"{attempt}.json", record)

    def rewind(self, history: History, fit: int | None, step: int) -> None:
        """Without a training, the whole job starts over."""
        self._put_time(str(Label(history.next_attempt(new_line=fit is None), fit, step)))

    def beat(self, of: Attempt | str, beat: Beat) -> None:
        """Of an attempt, or of a launch."""
        self._put_record(of if isinstance(of, str) else f"{of}-beat.json", beat)

    def last_beat(self, of: Attempt | str) -> Beat:
        return self._read_record(of if isinstance(of, str) else f"{of}-beat.json", Beat, "time")

    def record_error(self, attempt: Attempt | None, record: ErrorRecord) -> None:
        """Without an attempt, of a launch that has not come as far as its claim."""
        self._put_record(f"{attempt}-error.json" if attempt else names.new_failure(), record)

    def error(self, of: Attempt | str) -> ErrorRecord:
        """Of an attempt, or of one of a history's `failures`."""
        file = of if isinstance(of, str) else f"{of}-error.json"
        return self._read_record(file, ErrorRecord, "time", "outcome", "message")

    def record_end(self, attempt: Attempt, record: AttemptEnd) -> None:
        self._put_record(f"{attempt}-end.json", record)

    def record_check(self, attempt: Attempt, outcome: str, message: str) -> None:
        self._put_record(f"{attempt}-check.json", {"outcome": outcome, "message": message})

    def records(self, attempts: Sequence[Attempt] | None = None) -> Records:
        attempts = self.recorded_attempts() if attempts is None else attempts
        both = in_parallel(lambda attempt: (self.start(attempt), self.end(attempt)), attempts, PARALLEL_REQUESTS)
        return dict(zip(attempts, both, strict=True))

    def start(self, attempt: Attempt) -> AttemptStart:
        return self._read_record(f"{attempt}.json", AttemptStart, "step", "time", "ranks", "restoring_seconds")

    def end(self, attempt: Attempt) -> AttemptEnd:
        return self._read_record(f"{attempt}-end.json", AttemptEnd, "step", "seconds", "saving_seconds")

    def checks(self, attempts: Sequence[Attempt]) -> dict[Attempt, AttemptCheck]:
        def read(attempt: Attempt) -> AttemptCheck:
            return self._read_record(f"{attempt}-check.json", AttemptCheck, "outcome", "message")

        return dict(zip(attempts, in_parallel(read, attempts, PARALLEL_REQUESTS), strict=True))

    def _put_time(self, file: str) -> None:
        self._put_record(file, {"time": time.time()})

    def _put_record(self, file: str, record: Mapping[str, object]) -> None:
        (self.store / names.ATTEMPTS).put(file, json.dumps(record).encode())

    def _read_record(self, file: str, kind: type[R], *required: str) -> R:
        # A kill may have torn it, and it has no checksum.
        with suppress(MissingObjectError, ValueError, RecursionError, msgspec.ValidationError):
            record = msgspec.convert(json.loads((self.store / names.ATTEMPTS).get(file)), kind)
            if all(key in record for key in required):  # type: ignore[operator]
                return record
        return kind()

    def record_late_files(self, name: CheckpointName, synced: SyncedFolders) -> None:
        FingerprintStore(self.store).put(name, 0, "files", encode_synced(synced))

    def synced_files(self, name: CheckpointName | None, manifest: Manifest) -> SyncedFolders:
        """Those that were sent after the commit take the place of the manifest's, if they all arrived."""
        if name and manifest.summary.get("has_late_files"):
            with suppress(IncompatibleCheckpointError):
                return decode_synced(FingerprintStore(self.store).late_files(name))
        return manifest.synced

    def note_late_files(self, name: CheckpointName, synced: SyncedFolders) -> None:
        if info := self._retention_info.get(name):
            self._retention_info[name] = info._replace(chunks={*(info.chunks or ()), *chunks_in(synced)})

    def note_manifest(self, name: CheckpointName, manifest: Manifest) -> None:
        self._retention_info[name] = _RetentionInfo.of(manifest, is_whole=True)

    def retention_info(self, name: CheckpointName, history: History) -> _RetentionInfo:
        if name not in self._retention_info:
            folder = self.folder(name)
            sizes = history.files[name]
            manifest = None
            try:
                manifest = checkpoint.read_manifest(folder, sizes, check_sizes=False)
                checkpoint.check_all_sizes(folder, sizes, manifest)
                self.note_manifest(name, manifest)
                self.note_late_files(name, self.synced_files(name, manifest))
            except CheckpointNotFoundError:
                return _RetentionInfo(chunks=None)  # Pruned since the listing, so there is a newer one that we lack.
            except DamagedCheckpointError:
                # A milestone has no successor, and someone may yet mend it.
                self._retention_info[name] = (
                    _RetentionInfo.of(manifest, is_whole=False) if manifest else _RetentionInfo()
                )
            except IncompatibleCheckpointError:
                self._retention_info[name] = _RetentionInfo(chunks=None, is_newer_format=True)
        return self._retention_info[name]

    def prune(self, history: History, expendable: Iterable[CheckpointName]) -> History:
        """Deletes `expendable`, except for newer formats. Returns what is left."""
        doomed = [name for name in expendable if not self.retention_info(name, history).is_newer_format]
        for name in doomed:
            checkpoint.delete(self.folder(name), history.files[name])
            self._retention_info.pop(name, None)
        gone = set(doomed)
        kept = {name: files for name, files in history.files.items() if name not in gone}
        return replace(history, files=kept, unmarked=history.unmarked - gone)

    def collect_garbage(self, history: History, has_ended: Callable[[Attempt], bool]) -> None:
        """Deletes the chunks of synced files that no checkpoint in `history` names, and no later one will."""
        chunks = ChunkStore(self.store)
        stored = chunks.stored_by(has_ended)
        needed = self.chunks_of(history, history.committed) if stored else None
        if needed is not None:
            chunks.delete(stored - needed)

    def chunks_of(self, history: History, checkpoints: Sequence[CheckpointName]) -> set[str] | None:
        """`None` where that cannot be told of one."""
        infos = in_parallel(
            lambda name: self.retention_info(name, history), checkpoints, PARALLEL_REQUESTS, ramp_seconds=0.05
        )
        known = [info.chunks for info in infos if info.chunks is not None]
        return set().union(*known) if len(known) == len(infos) else None

    def delete_empty_folders(self, is_gone: Callable[[CheckpointName], bool]) -> None:
        """On a disk, a kill in a save or in pruning may leave one, and no listing of objects shows it."""
        with suppress(OSError):
            for name in map(CheckpointName.parse, os.listdir((self.store / names.CHECKPOINTS).url)):
                if name and is_gone(name):
                    self.folder(name).delete_if_empty()

    def begin_deletion(self, history: History) -> None:
        """Should the deletion be interrupted, this tells the next `prune` to finish it."""
        if not history.is_being_deleted:
            self._put_time(str(Label(history.next_attempt(), None, deletes=True)))

    def delete(self) -> None:
        """Deletes all that we wrote for this job, and nothing else."""
        history = self.history()
        for name, files in sorted(history.files.items()):
            checkpoint.delete(self.folder(name), files)
        chunks = ChunkStore(self.store)
        chunks.delete(chunks.stored_by(lambda attempt: True))
        FingerprintStore(self.store).delete(lambda name: True)
        for attempt in history.recorded_attempts:
            for suffix in ("-check", "-beat", "-error", "-end", ""):
                self.store.delete(f"{names.ATTEMPTS}/{attempt}{suffix}.json")
        self.forget_launches([*history.launches, *history.failures])
        for label in history.labels:  # That of the deletion is the last.
            self.store.delete(f"{names.ATTEMPTS}/{label}")
        for fit in {label.fit for label in history.labels}:
            (self.store / names.ATTEMPTS / names.labels_folder(fit)).delete_if_empty()
        self.delete_empty_folders(lambda name: True)
        for folder in names.JOB_FOLDERS:
            (self.store / folder).delete_if_empty()
        self.store.delete_if_empty()
