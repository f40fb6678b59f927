"""What the small files in `_attempts` hold. They have no checksum, and one that is missing or torn reads as empty."""

from typing import Any, TypedDict

from lightning_preempt._store.manifest import AttemptTotals, Summary
from lightning_preempt._store.names import Attempt


class Whereabouts(TypedDict, total=False):
    """Of a rank's process, and when it wrote the record."""

    time: float
    host: str
    platform_job: str | None
    process: tuple[str, int, float]


_Resume = TypedDict("_Resume", {"from": str | None, "from_summary": Summary, "descends_from": str | None}, total=False)


class AttemptStart(Whereabouts, _Resume, total=False):
    """An attempt's claim."""

    step: int
    name: str | None
    restoring_seconds: float
    event_files: list[str]
    ranks: int
    trackers: dict[str, str]
    identity: dict[str, Any]


class Beat(Whereabouts, AttemptTotals, total=False):
    """The latest sign of life, of a launch or of an attempt."""

    step: int
    idle_seconds: float
    stack: str  # Of a training that seems to hang.


class AttemptEnd(AttemptTotals, total=False):
    """How an attempt ended."""

    outcome: str
    step: int
    time: float


class AttemptCheck(TypedDict, total=False):
    """How an attempt's resume compared with what the earlier attempt did next."""

    outcome: str
    message: str


class ErrorRecord(Whereabouts, total=False):
    """What ended a launch or an attempt, without secrets."""

    outcome: str  # "failed", "refused" or "hung".
    rank: int
    message: str
    traceback: str


Records = dict[Attempt, tuple[AttemptStart, AttemptEnd]]
