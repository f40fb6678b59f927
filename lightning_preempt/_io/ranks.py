"""How the ranks talk: collectives for the training thread, and messages for background threads."""

import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_preempt._errors import PreemptError
from lightning_preempt._io.channels import Channel, StoreChannel, decode, encode
from lightning_preempt._io.meetings import MeetingPoint
from lightning_preempt._io.peers import Peers, Process

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_TIMEOUT = timedelta(minutes=30)


class Ranks:
    """By default, a process alone."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._channel = Channel()
        self._meeting_point: MeetingPoint | None = None
        self._mailbox: Any = None  # The rendezvous store. Torch's stubs deny that it takes bytes.
        self._peers: Peers | None = None

    @classmethod
    def join(cls, timeout: timedelta | None = None, device: torch.device | None = None) -> "Ranks":
        """Every rank of the default process group must call this. `device` is what that group sends from."""
        ranks, cpu = cls(), torch.device("cpu")
        ranks.rank, ranks.size = dist.get_rank(), dist.get_world_size()
        device = cpu if "gloo" in dist.get_backend() else device or cpu
        prefix = [f"lightning_preempt/{secrets.token_hex(4)}"]  # The store outlives a fit, and even a restart.
        dist.broadcast_object_list(prefix, device=device)
        c10d: Any = dist.distributed_c10d
        store = ranks._mailbox = c10d.PrefixStore(prefix[0], c10d._get_default_store())
        peers = ranks._peers = Peers(store, ranks.rank, (timeout or _DEFAULT_TIMEOUT).total_seconds())
        ranks._channel = StoreChannel(store, device, peers)
        ranks._meeting_point = MeetingPoint(store, ranks.size, partial(peers.wait, ranks=range(ranks.size)))
        peers.introduce(ranks.gather(Process.this()))
        return ranks

    def start_heartbeat(self) -> None:
        if self._peers:
            self._peers.start_beating()

    def leave(self) -> None:
        channel, self._channel = self._channel, Channel()
        channel.close()
        if self._peers:
            self._peers.leave()

    def combine(self, value: T, function: Callable[[list[T]], R]) -> R:
        """`function` of all ranks' values, which may be worked out on one rank alone."""
        return self._channel.combine(value, function)

    def gather(self, value: T) -> list[T]:
        return self.combine(value, list)

    def maximum(self, values: Sequence[int]) -> list[int]:
        return self._channel.maximum(values)

    def exchange(self, table: NDArray[np.uint8]) -> None:
        """Each rank has filled its own row, and gets all the others."""
        self._channel.exchange(table)

    def meet(self, place: int, *, has_news: bool) -> bool:
        """For each boundary. True on all at this place or a later one, once any has news. Until then, no rank waits."""
        return self._meeting_point.meet(place, has_news=has_news) if self._meeting_point else has_news

    def skip_to(self, place: int) -> None:
        """No rank is to wait for this one at an earlier place."""
        if self._meeting_point:
            self._meeting_point.move_to(place)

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

    def send(self, topic: str, to: int, message: object) -> None:
        self._mailbox.set(f"{topic}/{self.rank}>{to}", encode(message))

    def announce(self, topic: str, message: object = True) -> None:
        if self.size > 1:
            self._mailbox.set(topic, encode(message))

    def announced(self, topic: str) -> Any:
        """The latest message, if there is one."""
        return decode(self._mailbox.get(topic)) if self.size > 1 and self._mailbox.check([topic]) else None

    def receive(self, topic: str, sender: int, seconds: float | None = None) -> object:
        assert self._peers
        key = f"{topic}/{sender}>{self.rank}"
        self._peers.wait(lambda: self._mailbox.check([key]), [sender], seconds)
        message = decode(self._mailbox.get(key))
        self._mailbox.delete_key(key)
        return message

    def _raise_first(self, mine: PreemptError | None) -> None:
        for rank, error in enumerate(self.gather(mine)):
            if error is not None:
                if rank == self.rank:
                    return
                raise error
