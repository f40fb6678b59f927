"""Collectives for the ranks' training threads. They need no set-up beyond what the job has."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from lightning_preempt._errors import RankLostError
from lightning_preempt._io.peers import Peers

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_BYTES = 4 << 20  # The rendezvous store refuses 8 MiB at once.
_LEAVING_SECONDS = 5.0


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

    def exchange(self, table: NDArray[np.uint8]) -> None:
        """Each rank has filled its own row, and gets all the others."""

    def close(self) -> None:
        pass


class StoreChannel(Channel):
    """Through the rendezvous store, which every job has. A wait there, unlike one in NCCL or gloo, can be given up.

    Rank 0 combines the values, so that the traffic grows only with the number of ranks.
    """

    def __init__(self, store: Any, device: torch.device, peers: Peers) -> None:
        self._store, self._device, self._peers = store, device, peers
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

    def exchange(self, table: NDArray[np.uint8]) -> None:
        """Too large for the store, so over the training's own group. That is idle while a checkpoint loads."""
        host = torch.from_numpy(table)
        staged = host if self._device.type == "cpu" else torch.empty_like(host, device=self._device)
        staged[self._rank] = host[self._rank]
        for sending in [dist.broadcast(row, rank, async_op=True) for rank, row in enumerate(staged)]:
            sending.wait()
        host.copy_(staged)

    def close(self) -> None:
        """The store may live in rank 0's process, which must not exit before the others have its last answer."""
        with suppress(RuntimeError, RankLostError):
            if self._rank == 0:
                self._await("taken", self._store.add("answered", 0) * self._others, _LEAVING_SECONDS)

    def _write(self, key: str, value: object, counter: str) -> None:
        data = encode(value)
        self._store.set(key, data[:_CHUNK_BYTES])
        for start in range(_CHUNK_BYTES, len(data), _CHUNK_BYTES):
            self._store.append(key, data[start : start + _CHUNK_BYTES])
        self._store.add(counter, 1)

    def _await(self, counter: str, count: int, seconds: float | None = None) -> None:
        awaited = [0] if self._rank else range(1, self._others + 1)
        self._peers.wait(lambda: self._store.add(counter, 0) >= count, awaited, seconds)
