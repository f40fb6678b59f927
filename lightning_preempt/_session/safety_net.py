"""Keeps an attribute that does not belong in a new process from crashing every retry.

A resumed launch that fails leaves a record beside the job's newest checkpoint. The records go when that one does.
"""

import re
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from lightning_preempt._errors import PreemptError, StoreError
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store.fingerprints import FingerprintStore
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._values.digest import digest

_OF_ANOTHER_RANK = re.compile(r"gloo|nccl|connection (closed|reset) by peer", re.IGNORECASE)


class Failure(NamedTuple):
    """Of one rank, in one launch."""

    launch: int
    had_attributes: bool
    error: str  # A digest of its class, its place in the code and its step. Its message may hold a secret.


def leaves_attributes(failures: Sequence[Failure]) -> bool:
    """If the last two launches had them and failed alike, and no launch without them has failed like that."""
    by_launch: dict[int, set[str]] = defaultdict(set)
    for failure in sorted(failures):
        by_launch[failure.launch] |= {failure.error} if failure.had_attributes else set()
    last_two = list(by_launch.values())[-2:]
    regardless = {failure.error for failure in failures if not failure.had_attributes}
    return len(last_two) == 2 and bool((last_two[0] & last_two[1]) - regardless)


class SafetyNet:
    """For a launch that resumes from `name`. Every rank must make it."""

    def __init__(self, job: Job, name: CheckpointName, ranks: Ranks, *, has_attributes: bool) -> None:
        self._store = FingerprintStore(job.store.with_short_timeouts())
        self._name = name
        self._rank = ranks.rank
        self._has_attributes = bool(ranks.maximum([has_attributes])[0])
        failures = ranks.on_first(self._read) if self._has_attributes else []
        self._launch = 1 + max((failure.launch for failure in failures), default=0)
        self.leaves_attributes = leaves_attributes(failures)

    def note(self, error: BaseException, step: int, committed: CheckpointName | None) -> None:
        """A kill is no failure, and neither is what the other ranks make of it."""
        is_of_script = isinstance(error, Exception) and not isinstance(error, PreemptError | dist.DistError)
        if not (self._has_attributes and is_of_script) or _OF_ANOTHER_RANK.search(str(error)):
            return
        places = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)[-1:]]
        failure = Failure(self._launch, not self.leaves_attributes, f"{digest([type(error).__name__, places, step]):x}")
        with suppress(StoreError):
            self._store.put(committed or self._name, self._rank, f"failure{self._launch}", failure._asdict())

    def _read(self) -> list[Failure]:
        with suppress(StoreError, TypeError):
            return [Failure(**record) for record in self._store.failures(self._name)]  # type: ignore[arg-type]
        return []
