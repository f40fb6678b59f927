"""What a copy from a CUDA device needs to run at the speed of the bus."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray


class PinnedMemory:
    """Page-locks memory in place. Torch's pinned allocator would round it up to a power of two, and keep it."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._runtime = torch.cuda.cudart()
        # Where the system allows no more locked memory, the copy is only slower.
        self._is_pinned = int(self._runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0

    def __del__(self) -> None:
        if getattr(self, "_is_pinned", False):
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
