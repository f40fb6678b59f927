"""Notices that no rank gets any further, and finds out where each is stuck."""

import faulthandler
import math
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_preempt import _activity
from lightning_preempt._durations import format_duration
from lightning_preempt._log import listed
from lightning_preempt._ranks import peers
from lightning_preempt._ranks.ranks import Ranks

SUSPECT_SECONDS = 600.0  # Without `hang_timeout`, `status` takes a job for hung after this long.
LAST_RESORT_SECONDS = 15.0  # After `hang_timeout`, for a process whose GIL is held.
_MAX_FRAMES = 40


class Stuck(NamedTuple):
    """One rank's training thread."""

    collectives: int  # That it has entered.
    is_waiting: bool  # For another rank, in our mailbox.
    stack: str


class Hang(NamedTuple):
    """What a user is told."""

    message: str
    stack: str  # Of the rank that the others wait for, or else of the first.
    all_stacks: str


class HangWatch:
    """Make it on the training thread. From then on it is the supervisor's."""

    def __init__(self, timeout_seconds: float | None, ranks: Ranks) -> None:
        self.idle_seconds = 0.0
        self.seconds_between_shares = min(2.0, (timeout_seconds or math.inf) / 5)
        self._timeout_seconds = timeout_seconds
        self._ranks = ranks
        self._thread = threading.get_ident()
        self._longest_pause = 0.0
        self._ticked_at = time.monotonic()
        self._armed_at = -math.inf
        self._count_of_all = 0
        self._shared_mark = _activity.mark()
        self._seen: object = None
        self._place: object = None

    @property
    def is_hung(self) -> bool:
        return self._timeout_seconds is not None and self.idle_seconds > self._timeout_seconds

    @property
    def seems_hung(self) -> bool:
        """A job that has got over long pauses may be in another."""
        return self._timeout_seconds is None and self.idle_seconds > max(SUSPECT_SECONDS, 3 * self._longest_pause)

    def tick(self) -> None:
        now = time.monotonic()
        if self.idle_seconds:
            self._look_at_model()
        state = _activity.mark(), self._count_of_all
        if state == self._seen:
            self.idle_seconds += min(1.0, now - self._ticked_at)  # The process may have been suspended.
        else:
            self._longest_pause = max(self._longest_pause, self.idle_seconds)
            self.idle_seconds = 0.0
        self._seen = state
        self._ticked_at = now
        if self._timeout_seconds and now - self._armed_at > LAST_RESORT_SECONDS / 15:
            self._armed_at = now
            # A call that holds the GIL stops this thread too. Python's own watchdog needs none.
            faulthandler.dump_traceback_later(self._timeout_seconds + LAST_RESORT_SECONDS, file=2, exit=True)

    def share(self) -> None:
        """An errand. One rank's progress is the job's, since the others may have to wait for it."""
        mark = _activity.mark()
        self._count_of_all = self._ranks.count("progress", int(mark is not self._shared_mark))
        self._shared_mark = mark

    def close(self) -> None:
        if self._timeout_seconds:
            faulthandler.cancel_dump_traceback_later()

    def _look_at_model(self) -> None:
        """A script's own evaluation calls no hook of ours, but is seen at ever other places within a model."""
        frames = [each for each, _ in traceback.walk_stack(sys._current_frames().get(self._thread))]
        place = [(each.f_code, each.f_lasti) for each in frames]
        if place != self._place and any(code is torch.nn.Module._call_impl.__code__ for code, _ in place):
            _activity.note()
        self._place = place

    def own_state(self) -> Stuck:
        frames = traceback.extract_stack(sys._current_frames().get(self._thread), _MAX_FRAMES)
        collectives = 0
        with suppress(Exception):  # Not every backend counts them.
            collectives = dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
        return Stuck(collectives, any(frame.filename == peers.__file__ for frame in frames), "".join(frames.format()))

    def gather(self) -> dict[int, Stuck]:
        """Of the ranks that answer. Each notices the hang by itself, at about the same time."""
        ranks = self._ranks
        found = {ranks.rank: self.own_state()}
        deadline = time.monotonic() + 2 * self.seconds_between_shares + 2
        try:
            ranks.announce(f"stuck{ranks.rank}", found[ranks.rank])
            while len(found) < ranks.size and time.monotonic() < deadline:
                time.sleep(0.1)
                answers = {rank: ranks.announced(f"stuck{rank}") for rank in range(ranks.size) if rank not in found}
                found.update({rank: answer for rank, answer in answers.items() if answer})
        except RuntimeError:
            if ranks.rank:  # The mailbox has gone with rank 0, which has spoken for all.
                return {}
        return dict(sorted(found.items()))


def describe(states: Mapping[int, Stuck], size: int, seconds: float) -> Hang:
    message = f"The job has made no progress for hang_timeout={format_duration(seconds)}."
    awaited = awaited_ranks(states, size)
    if awaited:
        is_silent = awaited[0] not in states
        message += f" The others wait for {_named(awaited)}{', from which there is no answer' * is_silent}."
    by_stack = defaultdict[str, list[int]](list)
    for rank in sorted(states, key=lambda rank: rank not in awaited):
        by_stack[states[rank].stack].append(rank)
    stacks = [f"The stack of {_named(ranks)}:\n{stack}" for stack, ranks in by_stack.items()]
    return Hang(message, stacks[0], "".join(stacks).rstrip())


def awaited_ranks(states: Mapping[int, Stuck], size: int) -> list[int]:
    """Those that are silent, or behind in the collectives, or not waiting, or somewhere else than most."""
    if len(states) < size:
        return [rank for rank in range(size) if rank not in states]
    company = Counter(each.stack for each in states.values())
    standing = {rank: (each.collectives, each.is_waiting, company[each.stack]) for rank, each in states.items()}
    least = min(standing.values())
    awaited = [rank for rank in standing if standing[rank] == least]
    return awaited if len(awaited) < size else []


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks, 16, ', ')}"
