"""The names of everything in a job's folder. They sort a job's history without a clock."""

import re
import secrets
from dataclasses import dataclass
from typing import NamedTuple

# A job's `name=` never begins with an underscore, so it cannot collide with these.
CHECKPOINTS = "_checkpoints"
ATTEMPTS = "_attempts"
FILES = "_files"
FINGERPRINTS = "_fingerprints"
PROBES = "_probes"
JOB_FOLDERS = (CHECKPOINTS, FILES, FINGERPRINTS, PROBES, ATTEMPTS)

MANIFEST = "manifest.json"
MARKER = "COMMITTED"

_N = "(0|[1-9][0-9]{0,17})"
_ATTEMPT = re.compile(f"line{_N}-attempt{_N}-([0-9a-f]{{8}})")
_CHECKPOINT = re.compile(f"{_ATTEMPT.pattern}-fit{_N}-seq{_N}-step{_N}")
_LAUNCH = re.compile(f"launch-[0-9a-f]{{8}}(?:-fit{_N})?\\.json")
_FAILURE = re.compile(r"failure-[0-9a-f]{8}\.json")
_LABEL = re.compile(f"(?:fit{_N}|all)/{_ATTEMPT.pattern}(?:-rewind{_N}|-(deleted))?\\.json")
_DATA_FILE = re.compile(r"rank[0-9]+-(state\.json|(shared|frozen|private|part)[0-9]+\.safetensors)")


@dataclass(frozen=True, order=True)
class Attempt:
    """One launch of a job. The token separates, and orders, two launches that raced for one number."""

    line: int
    number: int
    token: str

    def __str__(self) -> str:
        return f"line{self.line}-attempt{self.number}-{self.token}"

    @classmethod
    def parse(cls, name: str) -> "Attempt | None":
        match = _ATTEMPT.fullmatch(name)
        return cls(int(match[1]), int(match[2]), match[3]) if match else None


@dataclass(frozen=True, order=True)
class CheckpointName:
    """Later is greater. `fit` is the number of its training, and each training resumes from its own."""

    attempt: Attempt
    sequence: int
    fit: int
    step: int

    def __str__(self) -> str:
        return f"{self.attempt}-fit{self.fit}-seq{self.sequence}-step{self.step}"

    @property
    def training(self) -> tuple[int, int]:
        return self.attempt.line, self.fit

    def replaces(self, other: "CheckpointName") -> bool:
        """Whether `other` is an earlier checkpoint of the same training."""
        return other < self and other.training == self.training

    @classmethod
    def parse(cls, name: str) -> "CheckpointName | None":
        match = _CHECKPOINT.fullmatch(name)
        if not match:
            return None
        attempt = Attempt(int(match[1]), int(match[2]), match[3])
        return cls(attempt, fit=int(match[4]), sequence=int(match[5]), step=int(match[6]))


class Label(NamedTuple):
    """A file whose name says which training an attempt is of, so that a listing tells.

    A rewind or a deletion counts as an attempt.
    """

    attempt: Attempt
    fit: int | None  # Or all of the job.
    rewinds_to: int | None = None
    deletes: bool = False

    def __str__(self) -> str:
        rewind = "" if self.rewinds_to is None else f"-rewind{self.rewinds_to}"
        return f"{labels_folder(self.fit)}/{self.attempt}{rewind}{'-deleted' * self.deletes}.json"

    @classmethod
    def parse(cls, name: str) -> "Label | None":
        match = _LABEL.fullmatch(name)
        if not match:
            return None
        fit, step = (None if group is None else int(group) for group in (match[1], match[5]))
        return cls(Attempt(int(match[2]), int(match[3]), match[4]), fit, step, bool(match[6]))


def labels_folder(fit: int | None) -> str:
    return "all" if fit is None else f"fit{fit}"


def state_file(rank: int) -> str:
    return f"rank{rank}-state.json"


def shard_file(rank: int, kind: str, index: int) -> str:
    return f"rank{rank}-{kind}{index}.safetensors"


class ShardName(NamedTuple):
    """Who wrote a shard, and which kind of tensor it holds."""

    rank: int
    kind: str


def parse_shard_file(name: str) -> ShardName:
    rank, _, rest = name.removeprefix("rank").partition("-")
    return ShardName(int(rank), rest.partition(".")[0].rstrip("0123456789"))


def chunk_owner(name: str) -> Attempt | None:
    """The attempt that stored this chunk of a synced file, if it is one."""
    attempt, _, digest = name.rpartition("-")
    return Attempt.parse(attempt) if re.fullmatch("[0-9a-f]{32}", digest) else None


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name))


def new_launch(fit: int) -> str:
    return f"launch-{secrets.token_hex(4)}-fit{fit}.json"


def is_launch(name: str, fit: int | None = None) -> bool:
    match = _LAUNCH.fullmatch(name)
    return bool(match and (fit is None or match[1] in (None, str(fit))))


def new_failure() -> str:
    return f"failure-{secrets.token_hex(4)}.json"


def is_failure(name: str) -> bool:
    return bool(_FAILURE.fullmatch(name))


def job_url_of(url: str) -> str | None:
    """Of the job that a checkpoint's URL lies in."""
    within = re.fullmatch(f"(.+)/{CHECKPOINTS}/([^/]+)", url, re.DOTALL)
    return within[1] if within and CheckpointName.parse(within[2]) else None
