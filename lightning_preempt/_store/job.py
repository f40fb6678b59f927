"""A job's folder: its checkpoints and the record of its attempts."""

import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import NamedTuple, TypedDict, cast

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.manifest import AttemptTotals, Manifest, Summary
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel


@dataclass(frozen=True)
class History:
    """A job as one listing found it."""

    files: dict[CheckpointName, dict[str, int]]
    recorded_attempts: list[Attempt]

    @classmethod
    def parse(cls, checkpoints: Mapping[str, int], attempts: Iterable[str]) -> "History":
        """From the listings of `_checkpoints` and `_attempts`."""
        files: dict[CheckpointName, dict[str, int]] = {}
        for key, size in checkpoints.items():
            folder, _, file = key.partition("/")
            if name := CheckpointName.parse(folder):
                files.setdefault(name, {})[file] = size
        return cls(files, sorted(filter(None, (Attempt.parse(key.removesuffix(".json")) for key in attempts))))

    @property
    def committed(self) -> list[CheckpointName]:
        """Newest first."""
        return sorted((name for name, files in self.files.items() if names.MARKER in files), reverse=True)

    @property
    def attempts(self) -> set[Attempt]:
        # A lifecycle rule may have taken a record and left its checkpoints.
        return {*self.recorded_attempts, *(name.attempt for name in self.files)}

    @property
    def line(self) -> int:
        return max((attempt.line for attempt in self.attempts), default=1)

    def candidates(self, fit: int | None = None, line: int | None = None) -> list[CheckpointName]:
        """What a resume may use, newest first."""
        line = line or self.line
        return [name for name in self.committed if name.attempt.line == line and fit in (None, name.fit)]

    def next_attempt(self, *, new_line: bool = False) -> Attempt:
        number = 1 + max((attempt.number for attempt in self.attempts), default=0)
        return Attempt(self.line + (new_line and number > 1), number, secrets.token_hex(4))

    def next_sequence(self) -> int:
        return 1 + max((name.sequence for name in self.files), default=0)


class _RetentionInfo(NamedTuple):
    """What pruning needs of a manifest."""

    is_finite: bool = False
    chunks: Collection[str] = ()
    is_newer_format: bool = False


class AttemptEnd(AttemptTotals, total=False):
    """The record of how an attempt ended."""

    outcome: str
    step: int
    time: float


class AttemptCheck(TypedDict, total=False):
    """The record of how an attempt's resume compared with what the earlier attempt did next."""

    outcome: str
    message: str


AttemptStart = TypedDict(
    "AttemptStart",
    {"step": int, "name": str | None, "restoring_seconds": float, "event_files": list[str], "time": float, "ranks": int,
     "from": str | None, "from_summary": Summary},
    total=False,
)  # fmt: skip
Records = dict[Attempt, tuple[AttemptStart, AttemptEnd]]  # Either is empty where it is missing or torn.
_START_NUMBERS = ("step", "time", "ranks", "restoring_seconds")
_END_NUMBERS = ("step", "seconds", "saving_seconds")


class Job:
    """Reads, writes and deletes what lies in one job's folder. What to keep is for its callers to say."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._retention_info: dict[CheckpointName, _RetentionInfo] = {}  # Manifests never change, so each is read once.

    def folder(self, name: CheckpointName) -> Store:
        return self.store / f"{names.CHECKPOINTS}/{name}"

    def history(self) -> History:
        return History.parse((self.store / names.CHECKPOINTS).list(), (self.store / names.ATTEMPTS).list())

    def recorded_attempts(self) -> list[Attempt]:
        return History.parse({}, (self.store / names.ATTEMPTS).list()).recorded_attempts

    def claim(self, attempt: Attempt, record: AttemptStart) -> None:
        """From here on, older attempts that are still alive stop when they see this record."""
        self.store.put(f"{names.ATTEMPTS}/{attempt}.json", json.dumps(record).encode())

    def record_end(self, attempt: Attempt, record: AttemptEnd) -> None:
        self.store.put(f"{names.ATTEMPTS}/{attempt}-end.json", json.dumps(record).encode())

    def record_check(self, attempt: Attempt, outcome: str, message: str) -> None:
        record = {"outcome": outcome, "message": message}
        self.store.put(f"{names.ATTEMPTS}/{attempt}-check.json", json.dumps(record).encode())

    def records(self) -> Records:
        def read_both(attempt: Attempt) -> tuple[AttemptStart, AttemptEnd]:
            start = self._read_record(f"{attempt}.json", _START_NUMBERS, int | float)
            end = self._read_record(f"{attempt}-end.json", _END_NUMBERS, int | float)
            return cast(AttemptStart, start), cast(AttemptEnd, end)

        attempts = self.recorded_attempts()
        return dict(zip(attempts, in_parallel(read_both, attempts, PARALLEL_REQUESTS), strict=True))

    def checks(self, attempts: Sequence[Attempt]) -> dict[Attempt, AttemptCheck]:
        def read(attempt: Attempt) -> AttemptCheck:
            return cast(AttemptCheck, self._read_record(f"{attempt}-check.json", ("outcome", "message"), str))

        return dict(zip(attempts, in_parallel(read, attempts, PARALLEL_REQUESTS), strict=True))

    def _read_record(self, file: str, keys: Collection[str], kind: type | UnionType) -> object:
        with suppress(MissingObjectError, ValueError):  # A kill may have torn it, and it has no checksum.
            record = json.loads((self.store / names.ATTEMPTS).get(file))
            if isinstance(record, dict) and all(isinstance(record.get(key), kind) for key in keys):
                return record
        return {}

    def note_manifest(self, name: CheckpointName, manifest: Manifest) -> None:
        self._retention_info[name] = _RetentionInfo(manifest.is_finite, manifest.chunks)

    def retention_info(self, name: CheckpointName, history: History) -> _RetentionInfo:
        if name not in self._retention_info:
            try:
                self.note_manifest(name, checkpoint.read_manifest(self.folder(name), history.files[name]))
            except (CheckpointNotFoundError, DamagedCheckpointError):
                self._retention_info[name] = _RetentionInfo()
            except IncompatibleCheckpointError:
                self._retention_info[name] = _RetentionInfo(is_newer_format=True)
        return self._retention_info[name]

    def prune(self, history: History, expendable: Iterable[CheckpointName], newest: CheckpointName) -> None:
        """Deletes `expendable`, except for newer formats, and then the synced files that nothing names any more."""
        doomed = [name for name in expendable if not self.retention_info(name, history).is_newer_format]
        for name in doomed:
            checkpoint.delete(self.folder(name), history.files[name])
        gone = [self._retention_info.pop(name) for name in doomed]
        if doomed and any(info.chunks for info in (*gone, self._retention_info[newest])):
            kept = {name: files for name, files in history.files.items() if name not in doomed}
            self.collect_garbage(History(kept, history.recorded_attempts), newest.attempt)

    def collect_garbage(self, history: History, attempt: Attempt) -> None:
        """Deletes the chunks of synced files, stored by `attempt` or earlier, that no checkpoint in `history` names."""
        kept = in_parallel(lambda name: self.retention_info(name, history), history.committed, PARALLEL_REQUESTS)
        if not any(info.is_newer_format for info in kept):
            ChunkStore(self.store).collect_garbage((chunk for info in kept for chunk in info.chunks), attempt)

    def delete(self) -> None:
        """Deletes all that we wrote for this job, and nothing else."""
        history = self.history()
        for name, files in sorted(history.files.items()):
            checkpoint.delete(self.folder(name), files)
        ChunkStore(self.store).collect_garbage(())
        FingerprintStore(self.store).delete(lambda name: True)
        for attempt in history.recorded_attempts:
            for suffix in ("-check", "-end", ""):
                self.store.delete(f"{names.ATTEMPTS}/{attempt}{suffix}.json")
        for folder in (names.CHECKPOINTS, names.FILES, names.FINGERPRINTS, names.ATTEMPTS):
            (self.store / folder).delete_if_empty()
        self.store.delete_if_empty()
