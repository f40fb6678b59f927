"""What `loop.enumerate` hands to the script."""

import dis
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._state.code import is_installed

Pairs = Generator[tuple[int, Any], None, None]


class Batches(Iterator[tuple[int, Any]]):
    """Its pass ends with the `for` that runs over it, even while a progress bar still holds this object."""

    def __init__(self, run_pass: Callable[["Batches"], Pairs], start: int) -> None:
        self.is_wrapped = False  # By the likes of `zip` and `islice`, which would count from 0 again after a resume.
        self._pairs = run_pass(weakref.proxy(self))  # With no cycle, the pass ends as soon as this is dropped.
        self._start = start
        self._is_running = False
        self._is_left = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        caller = sys._getframe(1)
        if not is_installed(caller.f_code):  # As a progress bar is. In the script, a `for` gets here without a call.
            self.is_wrapped |= "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]
        return self._until_left()

    def __next__(self) -> tuple[int, Any]:
        if self._is_left:
            raise ConfigurationError(
                "This loop.enumerate has ended, by a break or with its epoch, and a resume could not go on with it. "
                "Call loop.enumerate anew for each loop."
            )
        self._is_running = False
        index, batch = next(self._pairs)
        self._is_running = True
        return self._start + index, batch

    def close(self) -> None:
        """Ends its pass, if that is under way."""
        if self._is_running:
            self._is_running = False
            self._is_left = True
            self._pairs.close()

    def _until_left(self) -> Pairs:
        with closing(self):
            while pair := next(self, None):
                yield pair
