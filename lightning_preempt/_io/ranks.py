"""How the ranks talk, without ever using the training's own process group or an accelerator."""

import pickle
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_preempt._errors import PreemptError, StoreError

T = TypeVar("T")

_DEFAULT_TIMEOUT = timedelta(minutes=30)


class Ranks:
    """Collectives, for the training thread, and messages, for background threads. By default, a process alone."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._group: dist.ProcessGroup | None = None
        self._mailbox: Any = None  # The rendezvous store. Torch's stubs deny that it takes bytes.
        self._wait_limit = _DEFAULT_TIMEOUT

    @classmethod
    def join(cls, timeout: timedelta | None = None) -> "Ranks":
        """Every rank of the default process group must call this."""
        ranks = cls()
        ranks.rank, ranks.size = dist.get_rank(), dist.get_world_size()
        ranks._wait_limit = timeout or _DEFAULT_TIMEOUT
        ranks._group = dist.new_group(backend="gloo", timeout=ranks._wait_limit)
        c10d: Any = dist.distributed_c10d
        prefix = ranks.gather(f"lightning_preempt/{secrets.token_hex(4)}")[0]  # The store outlives a fit.
        ranks._mailbox = c10d.PrefixStore(prefix, c10d._get_default_store())
        return ranks

    def leave(self) -> None:
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def maximum(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        # Gathered, because gloo's all_reduce takes twice as many hops, and this runs at every step.
        table = torch.empty(self.size, len(values), dtype=torch.int64, device="cpu")
        dist.all_gather(list(table), torch.tensor(values, dtype=torch.int64, device="cpu"), group=self._group)
        return table.amax(0).tolist()

    def broadcast(self, data: NDArray[np.uint8], sender: int) -> None:
        """Fills `data` with the sender's."""
        dist.broadcast(torch.from_numpy(data), sender, group=self._group)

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
        self._mailbox.set(f"{topic}/{self.rank}>{to}", zlib.compress(pickle.dumps(message), 1))

    def announce(self, topic: str) -> None:
        if self.size > 1:
            self._mailbox.set(topic, b"1")

    def is_announced(self, topic: str) -> bool:
        return bool(self.size > 1 and self._mailbox.check([topic]))

    def receive(self, topic: str, sender: int, seconds: float | None = None) -> object:
        """Polls, because a blocking read would lock the rendezvous store against the training thread."""
        key = f"{topic}/{sender}>{self.rank}"
        deadline = time.monotonic() + (seconds or self._wait_limit.total_seconds())
        pause = 0.001
        while not self._mailbox.check([key]):
            if time.monotonic() > deadline:
                raise StoreError(f"Rank {sender} did not finish its part of the save in time.")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.1)
        message = pickle.loads(zlib.decompress(self._mailbox.get(key)))
        self._mailbox.delete_key(key)
        return message

    def _raise_first(self, mine: PreemptError | None) -> None:
        for rank, error in enumerate(self.gather(mine)):
            if error is not None:
                if rank == self.rank:
                    return
                raise error
