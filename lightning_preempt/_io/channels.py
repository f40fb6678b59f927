"""The ways in which the ranks' training threads can talk. None needs any set-up beyond what the job has."""

import pickle
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_preempt._errors import StoreError

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_BYTES = 4 << 20  # The rendezvous store refuses 8 MiB at once.
_LEAVING_SECONDS = 5.0


def poll(is_ready: Callable[[], bool], seconds: float, longest_pause: float) -> bool:
    """A blocking read would lock the rendezvous store against this process's other threads."""
    began = time.monotonic()
    while not is_ready():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(max(waited / 4, 1e-4), longest_pause))
    return True


def encode(value: object) -> bytes:
    return zlib.compress(pickle.dumps(value), 1)


def decode(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class Channel:
    """Collectives. This kind is a process alone."""

    def combine(self, value: T, function: Callable[[list[T]], R]) -> R:
        """Gives every rank `function` of all their values."""
        return function([value])

    def maximum(self, values: Sequence[int]) -> list[int]:
        return self.combine(list(values), lambda rows: [max(column) for column in zip(*rows, strict=True)])

    def broadcast(self, data: NDArray[np.uint8], sender: int) -> None:
        """Fills `data` with the sender's."""

    def close(self) -> None:
        pass


class GlooChannel(Channel):
    """A group of our own, where the job itself shows that gloo can connect."""

    def __init__(self, timeout: timedelta) -> None:
        self._group, self._size = dist.new_group(backend="gloo", timeout=timeout), dist.get_world_size()

    def combine(self, value: T, function: Callable[[list[T]], R]) -> R:
        values = [value] * self._size
        dist.all_gather_object(values, value, group=self._group)
        return function(values)

    def maximum(self, values: Sequence[int]) -> list[int]:
        # Gathered, because gloo's all_reduce takes twice as many hops.
        table = torch.empty(self._size, len(values), dtype=torch.int64, device="cpu")
        dist.all_gather(list(table), torch.tensor(values, dtype=torch.int64, device="cpu"), group=self._group)
        return table.amax(0).tolist()

    def broadcast(self, data: NDArray[np.uint8], sender: int) -> None:
        dist.broadcast(torch.from_numpy(data), sender, group=self._group)

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)


class StoreChannel(Channel):
    """Through the rendezvous store, which every job has. Gloo would pick an interface by the host's name, and may hang.

    Rank 0 combines the values, so that the traffic grows only with the number of ranks.
    """

    def __init__(self, store: Any, device: torch.device, timeout: timedelta) -> None:
        self._store, self._device, self._seconds = store, device, timeout.total_seconds()
        self._rank, self._others, self._rounds = dist.get_rank(), dist.get_world_size() - 1, 0

    def combine(self, value: T, function: Callable[[list[T]], R]) -> R:
        self._rounds += 1
        answer = f"answer{self._rounds % 2}"  # A rank that has sent this round's value has read the last answer.
        if self._rank == 0:
            self._await("sent", self._rounds * self._others)
            theirs = self._store.multi_get([f"from{rank + 1}" for rank in range(self._others)])
            result = function([value, *map(decode, theirs)])
            self._write(answer, result, "answered")
            return result
        self._write(f"from{self._rank}", value, "sent")
        self._await("answered", self._rounds)
        result = cast(R, decode(self._store.get(answer)))
        self._store.add("taken", 1)
        return result

    def broadcast(self, data: NDArray[np.uint8], sender: int) -> None:
        """Too large for the store, so over the training's own group. That is idle while a checkpoint loads."""
        host = torch.from_numpy(data)
        staged = host.to(self._device) if self._rank == sender else torch.empty_like(host, device=self._device)
        dist.broadcast(staged, sender)
        if self._rank != sender:
            host.copy_(staged)

    def close(self) -> None:
        """The store may live in rank 0's process, which must not exit before the others have its last answer."""
        with suppress(RuntimeError):
            if self._rank == 0:
                poll(
                    lambda: self._store.add("taken", 0) >= self._store.add("answered", 0) * self._others,
                    _LEAVING_SECONDS,
                    0.02,
                )

    def _write(self, key: str, value: object, counter: str) -> None:
        data = encode(value)
        self._store.set(key, data[:_CHUNK_BYTES])
        for start in range(_CHUNK_BYTES, len(data), _CHUNK_BYTES):
            self._store.append(key, data[start : start + _CHUNK_BYTES])
        self._store.add(counter, 1)

    def _await(self, counter: str, count: int) -> None:
        if not poll(lambda: self._store.add(counter, 0) >= count, self._seconds, 0.02):
            raise StoreError(
                f"Rank {self._rank} has waited {self._seconds:.0f} s for another rank. See that one's log."
            )


class MeetingPoint:
    """Lets any rank call all to a meeting, while on other steps no rank waits for another.

    One value in the rendezvous store holds the furthest step that any rank has reached, and whether all are to meet
    there. It only moves forward, by compare-and-set. So a meeting is always at a step that no rank has passed.
    """

    def __init__(self, store: Any) -> None:
        self._store, self._step, self._seen = store, 0, b""

    def arrive(self, *, has_news: bool) -> bool:
        """Every rank calls this at each step, and all get `True` at the same one."""
        self._step += 1
        while True:
            furthest, is_meeting = divmod(int(self._seen or 0), 2)
            if furthest >= self._step and (is_meeting or not has_news):
                return bool(is_meeting) and furthest == self._step
            wanted = b"%d" % (2 * (furthest + 1) + has_news)
            self._seen = self._store.compare_set("meeting", self._seen, wanted)
