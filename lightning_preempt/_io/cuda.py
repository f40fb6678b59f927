"""What a copy from a CUDA device needs to run at the speed of the bus."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray

_PORTABLE = 1  # Pinned for every device.


class PinnedMemory:
    """Page-locks memory in place. Torch's pinned allocator would round it up to a power of two, and keep it."""

    def __init__(self, memory: NDArray[np.uint8], device: torch.device) -> None:
        self._memory = memory
        self._process = os.getpid()
        self._runtime = torch.cuda.cudart()
        with torch.cuda.device(device):  # Or the call would make a context on the first GPU.
            self._is_pinned = int(self._runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)) == 0
        if not self._is_pinned:
            # The copy is then only slower. But the error stays latched until a kernel's launch reports it, and that
            # must not be the script's. Torch does not expose `cudaGetLastError`.
            with suppress(RuntimeError):
                torch.empty(1, device=device).fill_(1)

    def __del__(self) -> None:
        if getattr(self, "_is_pinned", False) and self._process == os.getpid():  # A forked child cannot call CUDA.
            self._runtime.cudaHostUnregister(self._memory.ctypes.data)


@contextmanager
def on_side_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Copies queued in here come after the work queued so far, and have ended on leaving."""
    with ExitStack() as stack:
        for device in devices:
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            stack.callback(stream.synchronize)
            stack.enter_context(torch.cuda.stream(stream))
        yield


class QueuedCopies:
    """Copies to the host that run on side streams while the training's own kernels go on."""

    def __init__(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._events: dict[torch.device, torch.cuda.Event] = {}
        for device in {source.device for _, source in copies}:
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                for target, source in copies:
                    if source.device == device:
                        target.copy_(source, non_blocking=True)
                        source.record_stream(stream)
            self._events[device] = torch.cuda.Event(blocking=True)
            self._events[device].record(stream)

    def hold_back_training(self) -> None:
        """Kernels that are queued from now on wait for the copies. The host does not."""
        for device, event in self._events.items():
            torch.cuda.current_stream(device).wait_event(event)

    def wait(self) -> None:
        for event in self._events.values():
            event.synchronize()
