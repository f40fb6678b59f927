"""A job's folder: its checkpoints and the record of its attempts."""

import json
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.files import Files
from lightning_preempt._store.manifest import Manifest
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.retention import expendable
from lightning_preempt._store.store import PARALLEL_REQUESTS, MissingObjectError, Store
from lightning_preempt._store.threads import in_parallel


@dataclass(frozen=True)
class History:
    """A job as one look at the store found it."""

    files: dict[CheckpointName, dict[str, int]]
    recorded_attempts: list[Attempt]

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


class _Facts(NamedTuple):
    is_finite: bool = False
    chunks: Collection[str] = ()
    is_newer_format: bool = False


Records = dict[Attempt, tuple[dict[str, Any], dict[str, Any]]]  # How each began and ended, as far as is known.
_START_NUMBERS = ("step", "time", "ranks", "restoring_seconds")
_END_NUMBERS = ("step", "seconds", "saving_seconds")


class Job:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._facts: dict[CheckpointName, _Facts] = {}  # Manifests never change, so each is read once.

    def folder(self, name: CheckpointName) -> Store:
        return self.store / f"{names.CHECKPOINTS}/{name}"

    def history(self) -> History:
        files: dict[CheckpointName, dict[str, int]] = {}
        for key, size in (self.store / names.CHECKPOINTS).list().items():
            folder, _, file = key.partition("/")
            if name := CheckpointName.parse(folder):
                files.setdefault(name, {})[file] = size
        return History(files, self.recorded_attempts())

    def recorded_attempts(self) -> list[Attempt]:
        attempts = (Attempt.parse(key.removesuffix(".json")) for key in (self.store / names.ATTEMPTS).list())
        return sorted(attempt for attempt in attempts if attempt)

    def claim(self, attempt: Attempt, record: Mapping[str, Any]) -> None:
        """From here on, older attempts that are still alive stop when they see this record."""
        self.store.put(f"{names.ATTEMPTS}/{attempt}.json", json.dumps(record).encode())

    def record_end(self, attempt: Attempt, record: Mapping[str, Any]) -> None:
        self.store.put(f"{names.ATTEMPTS}/{attempt}-end.json", json.dumps(record).encode())

    def records(self) -> Records:
        folder = self.store / names.ATTEMPTS

        def read(key: str, numbers: Collection[str]) -> dict[str, Any]:
            with suppress(MissingObjectError, ValueError):  # A kill may have torn it, and it has no checksum.
                record = json.loads(folder.get(key))
                if isinstance(record, dict) and all(isinstance(record.get(name), int | float) for name in numbers):
                    return record
            return {}

        def read_both(attempt: Attempt) -> tuple[dict[str, Any], dict[str, Any]]:
            return read(f"{attempt}.json", _START_NUMBERS), read(f"{attempt}-end.json", _END_NUMBERS)

        attempts = self.recorded_attempts()
        return dict(zip(attempts, in_parallel(read_both, attempts, PARALLEL_REQUESTS), strict=True))

    def note_manifest(self, name: CheckpointName, manifest: Manifest) -> None:
        self._facts[name] = _Facts(manifest.is_finite, manifest.chunks)

    def prune(self, newest: CheckpointName, keep_last: int, damaged: Collection[CheckpointName] = ()) -> None:
        """Call once `newest` is committed."""
        history = self.history()
        usable = dict.fromkeys(name for name in history.candidates(newest.fit) if name not in damaged)
        healthy = next((name for name in usable if name <= newest and self._facts_of(name).is_finite), None)
        candidates = expendable(history.files, usable, newest, keep_last, healthy)
        doomed = [name for name in candidates if not self._facts_of(name).is_newer_format]
        for name in doomed:
            checkpoint.delete(self.folder(name), history.files[name])
        gone = [self._facts.pop(name) for name in doomed]
        if doomed and any(facts.chunks for facts in (*gone, self._facts_of(newest))):
            self.collect_garbage(newest.attempt)

    def collect_garbage(self, attempt: Attempt) -> None:
        """Deletes the chunks of synced files, stored by `attempt` or earlier, that no checkpoint names."""
        facts = in_parallel(self._facts_of, self.history().committed, PARALLEL_REQUESTS)
        if not any(each.is_newer_format for each in facts):
            Files(self.store).collect_garbage((chunk for each in facts for chunk in each.chunks), attempt)

    def delete(self) -> None:
        """Deletes all that we wrote for this job, and nothing else."""
        history = self.history()
        for name, files in sorted(history.files.items()):
            checkpoint.delete(self.folder(name), files)
        Files(self.store).collect_garbage(())
        for attempt in history.recorded_attempts:
            self.store.delete(f"{names.ATTEMPTS}/{attempt}-end.json")
            self.store.delete(f"{names.ATTEMPTS}/{attempt}.json")
        for folder in (names.CHECKPOINTS, names.FILES, names.ATTEMPTS):
            (self.store / folder).delete_if_empty()
        self.store.delete_if_empty()

    def _facts_of(self, name: CheckpointName) -> _Facts:
        if name not in self._facts:
            try:
                self.note_manifest(name, checkpoint.read_manifest(self.folder(name)))
            except (CheckpointNotFoundError, DamagedCheckpointError):
                self._facts[name] = _Facts()
            except IncompatibleCheckpointError:
                self._facts[name] = _Facts(is_newer_format=True)
        return self._facts[name]
