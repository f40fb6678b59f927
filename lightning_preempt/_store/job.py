"""A job's folder: its checkpoints and the record of its attempts."""

import json
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.retention import expendable
from lightning_preempt._store.store import Store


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

    def candidates(self, fit: int | None = None) -> list[CheckpointName]:
        """What a resume may use, newest first."""
        line = self.line
        return [name for name in self.committed if name.attempt.line == line and fit in (None, name.fit)]

    def next_attempt(self, *, new_line: bool = False) -> Attempt:
        number = 1 + max((attempt.number for attempt in self.attempts), default=0)
        return Attempt(self.line + (new_line and number > 1), number, secrets.token_hex(4))

    def next_sequence(self) -> int:
        return 1 + max((name.sequence for name in self.files), default=0)


class Job:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.finite: dict[CheckpointName, bool] = {}  # Whether the weights are, where that is known.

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

    def prune(self, newest: CheckpointName, keep_last: int, damaged: Collection[CheckpointName] = ()) -> None:
        history = self.history()
        usable = [name for name in history.candidates(newest.fit) if name not in damaged]
        # Only while the newest weights are not finite does this read more than one manifest.
        healthy = next((name for name in usable if name <= newest and self._is_finite(name)), None)
        for name in expendable(history.files, usable, newest, keep_last, healthy):
            if name.attempt == newest.attempt or not self._has_newer_format(name):
                checkpoint.delete(self.folder(name), history.files[name])
                self.finite.pop(name, None)

    def delete(self) -> None:
        """Deletes all that we wrote for this job, and nothing else."""
        history = self.history()
        for name, files in sorted(history.files.items()):
            checkpoint.delete(self.folder(name), files)
        for attempt in history.recorded_attempts:
            self.store.delete(f"{names.ATTEMPTS}/{attempt}.json")
        for folder in (self.store / names.CHECKPOINTS, self.store / names.ATTEMPTS, self.store):
            folder.delete_if_empty()

    def _is_finite(self, name: CheckpointName) -> bool:
        if name not in self.finite:
            try:
                self.finite[name] = checkpoint.read_manifest(self.folder(name)).is_finite
            except (CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError):
                self.finite[name] = False
        return self.finite[name]

    def _has_newer_format(self, name: CheckpointName) -> bool:
        try:
            with suppress(CheckpointNotFoundError, DamagedCheckpointError):
                checkpoint.read_manifest(self.folder(name))
        except IncompatibleCheckpointError:
            return True
        return False
