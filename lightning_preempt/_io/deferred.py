"""Copies weights and optimizer state during the next forward and backward pass, which leave them as they are.

The idea is that of DataStates-LLM (Maurya et al., 2024). A script may break that rule, and through `.data` it does so
unseen by a tensor's version counter. So each piece gets a digest at the boundary, and its copy must agree with that.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
import xxhash

from lightning_preempt._errors import StateChangedError
from lightning_preempt._io.cuda import QueuedCopies
from lightning_preempt._io.fingerprint import digest_on_host, digests, marginal_sums
from lightning_preempt._io.plan import PlannedPiece
from lightning_preempt._patches import Patches

ON_CUDA = False  # Until `make test-gpu`, which switches this on, has passed on a GPU.
_FREEING_METHODS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")  # Of a storage.


def can_defer(tensor: torch.Tensor) -> bool:
    return (tensor.is_cpu or (ON_CUDA and tensor.is_cuda)) and tensor.is_contiguous()


class DeferredCopy:
    """The part of one rank's copy that is still to come. Make it at the boundary.

    `copies` has the place in the buffer and the source of each piece that this rank stores. The `replicated` tensors
    are taken to be equal on all ranks, as they were at the last save. `others` are the pieces of those that other ranks
    store. We digest them in the background, and the commit compares.
    """

    def __init__(
        self,
        copies: Mapping[PlannedPiece, tuple[torch.Tensor, torch.Tensor]],
        others: Mapping[PlannedPiece, torch.Tensor],
        replicated: Collection[str],
    ) -> None:
        self._targets = {piece: (target, source.is_cpu) for piece, (target, source) in copies.items()}
        self._digests = dict(zip(copies, digests([source for _, source in copies.values()]), strict=True))
        self._replicated = replicated
        self._on_device = QueuedCopies([pair for pair in copies.values() if pair[1].is_cuda])
        self._tasks = deque[Callable[[], None]]()
        self._tasks += [partial(_copy, *pair, pair[1].data_ptr()) for pair in copies.values() if pair[1].is_cpu]
        self._tasks += [partial(self._digest, piece, source, source.data_ptr()) for piece, source in others.items()]
        self._unfinished = len(self._tasks)
        self._changed = threading.Condition()
        self._guards = Patches()  # Until the copy is made, whatever would free memory waits for it.
        for name in _FREEING_METHODS:
            self._guards.set(torch.UntypedStorage, name, self._after_copy(getattr(torch.UntypedStorage, name)))

    def fence(self) -> None:
        """For the training thread, before the optimizer's step. It takes a share of what is left."""
        self.copy()
        self._on_device.hold_back_training()

    def copy(self) -> None:
        """Afterwards nothing reads the host's live tensors. Any thread may join in."""
        while task := self._take():
            try:
                task()
            finally:
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)
            self._guards.close()

    def verify(self) -> int:
        """Raises unless the copy is of the boundary. Returns a digest that must be the same on all ranks, or 0."""
        self.copy()
        self._on_device.wait()
        for piece, (target, is_from_host) in self._targets.items():
            if digest_on_host(target if is_from_host else marginal_sums(target)) != self._digests[piece]:
                raise StateChangedError(f"{piece.tensor} changed before the optimizer's step")
        shared = sorted(item for item in self._digests.items() if item[0].tensor in self._replicated)
        return xxhash.xxh3_64_intdigest(repr(shared).encode()) if self._replicated else 0

    def _after_copy(self, method: Callable[..., object]) -> Callable[..., object]:
        def guarded(*args: object, **kwargs: object) -> object:
            self.copy()
            return method(*args, **kwargs)

        return guarded

    def _take(self) -> Callable[[], None] | None:
        with self._changed:
            return self._tasks.popleft() if self._tasks else None

    def _digest(self, piece: PlannedPiece, source: torch.Tensor, address: int) -> None:
        if source.data_ptr() == address:
            self._digests[piece] = digest_on_host(source)


def _copy(target: torch.Tensor, source: torch.Tensor, address: int) -> None:
    """On one core and without the GIL, where torch would take all of training's threads."""
    if source.data_ptr() == address:  # Or its storage has been resized, and the digest will tell.
        ctypes.memmove(target.data_ptr(), address, source.nbytes)
