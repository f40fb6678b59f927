"""Collectives for the training thread, and messages for any thread."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_preempt._errors import PreemptError, RankLostError
from lightning_preempt._processes import Process
from lightning_preempt._ranks.mailbox import Mailbox
from lightning_preempt._ranks.meetings import MeetingPoint
from lightning_preempt._ranks.peers import Peers

T = TypeVar("T")
R = TypeVar("R")

LONG_WAIT_SECONDS = 24 * 3600.0  # For a rank that lives, in work that the process group's timeout was not meant for.
_DEFAULT_TIMEOUT = timedelta(minutes=30)
_LEAVING_SECONDS = 5.0


class Ranks:
    """By default, a process alone. Every wait ends when the awaited rank dies or leaves, or at a time limit."""

    # Only where there are several.
    _mailbox: Mailbox
    _peers: Peers
    _meeting_point: MeetingPoint
    _sends_from: torch.device

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self._rounds = 0

    @classmethod
    def join(cls, timeout: timedelta | None = None, device: torch.device | None = None) -> "Ranks":
        """Every rank of the default process group must call this. `device` is what that group sends from."""
        ranks = cls()
        ranks.rank = dist.get_rank()
        ranks.size = dist.get_world_size()
        ranks._sends_from = device if device and "gloo" not in dist.get_backend() else torch.device("cpu")
        prefix = [f"lightning_preempt/{secrets.token_hex(4)}"]  # The store outlives a fit, and even a restart.
        dist.broadcast_object_list(prefix, device=ranks._sends_from)
        c10d: Any = dist.distributed_c10d
        ranks._mailbox = Mailbox(c10d.PrefixStore(prefix[0], c10d._get_default_store()))
        ranks._peers = Peers(ranks._mailbox, ranks.rank, (timeout or _DEFAULT_TIMEOUT).total_seconds())
        wait = partial(ranks._peers.wait, ranks=range(ranks.size))
        ranks._meeting_point = MeetingPoint(ranks._mailbox, ranks.size, wait)
        ranks._peers.introduce(ranks.gather(Process.this()))
        return ranks

    def beat(self) -> None:
        """Once it has begun, a rank on another machine is taken for dead unless it does this every `BEAT_SECONDS`."""
        if self.size > 1:
            self._peers.beat()

    def leave(self) -> None:
        """The store may live in rank 0's process, which must not exit before the others have its last answer."""
        if self.size == 1:
            return
        with suppress(RuntimeError, RankLostError):
            if self.rank == 0:
                self._await("taken", self._mailbox.add("answered") * (self.size - 1), _LEAVING_SECONDS)
        self._peers.leave()

    # Collectives. Unlike one in NCCL or gloo, a wait in these can be given up.

    def combine(self, value: T, function: Callable[[list[T]], R], seconds: float | None = None) -> R:
        """`function` of all ranks' values. Rank 0 works it out, so the traffic grows only with the number of ranks."""
        if self.size == 1:
            return function([value])
        mailbox = self._mailbox
        self._rounds += 1
        answer = f"answer{self._rounds % 2}"  # A rank that has sent this round's value has read the last answer.
        if self.rank == 0:
            self._await("sent", self._rounds * (self.size - 1), seconds)
            result = function([value, *mailbox.get([f"from{rank}" for rank in range(1, self.size)])])
            mailbox.put(answer, result)
            mailbox.add("answered", 1)
            return result
        mailbox.put(f"from{self.rank}", value)
        mailbox.add("sent", 1)
        self._await("answered", self._rounds, seconds)
        (result,) = mailbox.get([answer])
        mailbox.add("taken", 1)
        return result

    def gather(self, value: T) -> list[T]:
        return self.combine(value, list)

    def maximum(self, values: Sequence[int], seconds: float | None = None) -> list[int]:
        return self.combine(list(values), lambda rows: [max(column) for column in zip(*rows, strict=True)], seconds)

    def on_all(self, function: Callable[[], T]) -> T:
        """Runs `function` on every rank. If it raises one of our errors on any, it does on all."""
        try:
            result = function()
        except PreemptError as error:
            self._raise_first(error)
            raise
        self._raise_first(None)
        return result

    def on_first(self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, and gives its result or error to all."""
        return cast(T, self.gather(self.on_all(lambda: function() if self.rank == 0 else None))[0])

    def meet(self, place: int, *, has_news: bool) -> bool:
        """For each boundary. True on all at this place or a later one, once any has news. Until then, no rank waits."""
        return self._meeting_point.meet(place, has_news=has_news) if self.size > 1 else has_news

    def skip_to(self, place: int) -> None:
        """No rank is to wait for this one at an earlier place."""
        if self.size > 1:
            self._meeting_point.move_to(place)

    def exchange(self, table: NDArray[np.uint8]) -> None:
        """Each rank has filled its own row, and gets the others. Shards go over the idle process group, for speed."""
        host = torch.from_numpy(table)
        staged = host if self._sends_from.type == "cpu" else torch.empty_like(host, device=self._sends_from)
        staged[self.rank] = host[self.rank]
        for sending in [dist.broadcast(row, rank, async_op=True) for rank, row in enumerate(staged)]:
            sending.wait()
        host.copy_(staged)

    # Messages.

    def send(self, topic: str, to: int, message: object) -> None:
        self._mailbox.put(f"{topic}/{self.rank}>{to}", message)

    def receive(self, topic: str, sender: int, seconds: float | None = None) -> Any:
        key = f"{topic}/{sender}>{self.rank}"
        self._peers.wait(lambda: self._mailbox.has(key), [sender], seconds)
        return self._mailbox.take(key)

    def announce(self, topic: str, message: object = True) -> None:
        if self.size > 1:
            self._mailbox.put(topic, message)

    def announced(self, topic: str) -> Any:
        """The latest message, if there is one."""
        return self._mailbox.get([topic])[0] if self.size > 1 and self._mailbox.has(topic) else None

    def await_announcement(self, topic: str) -> Any:
        """Of rank 0's."""
        self._peers.wait(lambda: self._mailbox.has(topic), [0], LONG_WAIT_SECONDS)
        return self.announced(topic)

    def count(self, counter: str, amount: int) -> int:
        """Adds to a counter that all ranks share, and returns it. Only where there are several."""
        return self._mailbox.add(counter, amount)

    def is_first_to(self, topic: str) -> bool:
        """True on one rank at most. Once the mailbox has gone, that can only be rank 0."""
        with suppress(RuntimeError):
            return self.size == 1 or self.count(topic, 1) == 1
        return self.rank == 0

    def _await(self, counter: str, count: int, seconds: float | None) -> None:
        awaited = [0] if self.rank else range(1, self.size)
        self._peers.wait(lambda: self._mailbox.add(counter) >= count, awaited, seconds)

    def _raise_first(self, mine: PreemptError | None) -> None:
        for rank, error in enumerate(self.gather(mine)):
            if error is not None:
                if rank == self.rank:
                    return
                raise error
