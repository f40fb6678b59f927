"""What a listing tells of a job. No I/O."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from lightning_preempt._store import names
from lightning_preempt._store.names import Attempt, CheckpointName, Label


@dataclass(frozen=True)
class History:
    """A job as one listing found it."""

    files: dict[CheckpointName, dict[str, int]]
    recorded_attempts: list[Attempt]
    launches: list[str]  # The records of those that have not come as far as a claim.
    labels: list[Label]
    unmarked: frozenset[CheckpointName] = frozenset()  # Those of `lacking_markers` whose manifest is whole.
    unlisted: frozenset[CheckpointName] = frozenset()  # Folders of which only the name is known.
    failures: tuple[str, ...] = ()  # The records of launches that have ended with an error.

    @classmethod
    def parse(cls, checkpoints: Mapping[str, int], attempts: Collection[str]) -> "History":
        """From the listings of `_checkpoints` and `_attempts`."""
        files: dict[CheckpointName, dict[str, int]] = {}
        for key, size in checkpoints.items():
            folder, _, file = key.partition("/")
            if name := CheckpointName.parse(folder):
                files.setdefault(name, {})[file] = size
        recorded = filter(None, (Attempt.parse(key.removesuffix(".json")) for key in attempts))
        labels = sorted(filter(None, map(Label.parse, attempts)), key=lambda label: label.attempt)
        launches = list(filter(names.is_launch, attempts))
        return cls(files, sorted(recorded), launches, labels, failures=tuple(filter(names.is_failure, attempts)))

    @cached_property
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

    def abandoned(self, attempt: Attempt, fit: int) -> list[CheckpointName]:
        """The torn saves of that training that no attempt will finish."""
        ended = self.ended_before(attempt, fit)
        return sorted(name for name in self.torn() if name.attempt in ended)

    def ended_before(self, attempt: Attempt, fit: int) -> list[Attempt]:
        """Oldest first, and without the previous one, which may still be at work."""
        return [each for each in self.attempts_of(fit) if each < attempt][:-1]

    @cached_property
    def attempts(self) -> set[Attempt]:
        # A lifecycle rule may have taken a record and left its checkpoints.
        return {*self.recorded_attempts, *self.fits, *(label.attempt for label in self.labels)}

    @cached_property
    def fits(self) -> dict[Attempt, int]:
        """The training of each attempt. Formats 1 and 2 tell that only for one that has a checkpoint."""
        named: list[CheckpointName | Label] = [*self.files, *self.unlisted, *self.labels]
        return {each.attempt: each.fit for each in named if each.fit is not None}

    def attempts_of(self, fit: int | None) -> list[Attempt]:
        """Oldest first. One whose training is not known counts for each."""
        return sorted(each for each in self.attempts if fit is None or self.fits.get(each, fit) == fit)

    @cached_property
    def line(self) -> int:
        return max((attempt.line for attempt in self.attempts), default=1)

    def trainings(self) -> dict[int, list[Attempt]]:
        """The attempts of each training of the newest line, oldest first. The latest training comes first."""
        found: dict[int, list[Attempt]] = {}
        for attempt in sorted((each for each in self.fits if each.line == self.line), reverse=True):
            found.setdefault(self.fits[attempt], []).insert(0, attempt)
        return found

    def candidates(self, fit: int | None = None, line: int | None = None) -> list[CheckpointName]:
        """What a resume may use, newest first."""
        line = line or self.line
        of_training = (name for name in self.committed if name.attempt.line == line and fit in (None, name.fit))
        return [name for name in of_training if not self.is_rewound(name)]

    def unlisted_of(self, fit: int | None) -> list[CheckpointName]:
        """Those that may be further candidates, newest first."""
        of_training = (name for name in self.unlisted if name.attempt.line == self.line and fit in (None, name.fit))
        return sorted((name for name in of_training if not self.is_rewound(name)), reverse=True)

    @property
    def is_being_deleted(self) -> bool:
        return any(label.deletes and label.attempt == max(self.attempts) for label in self.labels[-1:])

    def is_rewound(self, name: CheckpointName) -> bool:
        """Only a training's latest rewind counts, so a further one can undo it."""
        if name.training not in self._rewinds:
            return False
        attempt, step = self._rewinds[name.training]
        return name.attempt < attempt and name.step > step

    @cached_property
    def _rewinds(self) -> dict[tuple[int, int | None], tuple[Attempt, int]]:
        return {(attempt.line, fit): (attempt, step) for attempt, fit, step, _ in self.labels if step is not None}

    def next_attempt(self, *, new_line: bool = False) -> Attempt:
        number = 1 + max((attempt.number for attempt in self.attempts), default=0)
        return Attempt(self.line + (new_line and number > 1), number, secrets.token_hex(4))

    def next_sequence(self) -> int:
        return 1 + max((name.sequence for name in (*self.files, *self.unlisted)), default=0)

    def _with(self, file: str) -> list[CheckpointName]:
        return [name for name, files in self.files.items() if file in files]
