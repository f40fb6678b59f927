"""What a listing tells of a job. No I/O."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lightning_preempt._store import names
from lightning_preempt._store.names import Attempt, CheckpointName


@dataclass(frozen=True)
class History:
    """A job as one listing found it."""

    files: dict[CheckpointName, dict[str, int]]
    recorded_attempts: list[Attempt]
    launches: list[str]  # The records of those that have not come as far as a claim.
    unmarked: frozenset[CheckpointName] = frozenset()  # Those of `lacking_markers` whose manifest is whole.

    @classmethod
    def parse(cls, checkpoints: Mapping[str, int], attempts: Collection[str]) -> "History":
        """From the listings of `_checkpoints` and `_attempts`."""
        files: dict[CheckpointName, dict[str, int]] = {}
        for key, size in checkpoints.items():
            folder, _, file = key.partition("/")
            if name := CheckpointName.parse(folder):
                files.setdefault(name, {})[file] = size
        recorded = filter(None, (Attempt.parse(key.removesuffix(".json")) for key in attempts))
        return cls(files, sorted(recorded), list(filter(names.is_launch, attempts)))

    @property
    def committed(self) -> list[CheckpointName]:
        """Newest first."""
        return sorted({*self._with(names.MARKER), *self.unmarked}, reverse=True)

    def lacking_markers(self) -> list[CheckpointName]:
        """Those with a manifest, in trainings that have no marker at all. Some tools do not copy empty files."""
        marked = {name.training for name in self._with(names.MARKER)}
        return [name for name in self._with(names.MANIFEST) if name.training not in marked]

    def torn(self) -> set[CheckpointName]:
        """The saves that have not come as far as a manifest."""
        return self.files.keys() - {*self._with(names.MANIFEST), *self._with(names.MARKER)}

    def abandoned(self, attempt: Attempt) -> list[CheckpointName]:
        """The torn saves that no attempt will finish."""
        ended = self.ended_before(attempt)
        return sorted(name for name in self.torn() if name.attempt in ended)

    def ended_before(self, attempt: Attempt) -> list[Attempt]:
        """Oldest first, and without the previous one, which may still be at work."""
        return sorted(each for each in self.attempts if each < attempt)[:-1]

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

    def _with(self, file: str) -> list[CheckpointName]:
        return [name for name, files in self.files.items() if file in files]
