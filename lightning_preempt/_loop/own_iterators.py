"""Refuses a loop that takes its batches from an iterator of its own, which every resume would start again."""

import threading
import traceback
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._loop.contents import saves_itself
from lightning_preempt._patches import Patches

_WATCHED_BATCHES = 3


class OwnIterators:
    """Watches the first batches. `is_in_batch` tells that the script is running, and not our own fetch."""

    def __init__(self, is_in_batch: Callable[[], bool], patches: Patches) -> None:
        self._batch = 0
        self._last_use = WeakKeyDictionary[_BaseDataLoaderIter, int]()
        self._patches = patches.enter_context(Patches())
        training_thread = threading.get_ident()
        original = _BaseDataLoaderIter.__next__

        def watched(iterator: _BaseDataLoaderIter) -> object:
            if is_in_batch() and torch.is_grad_enabled() and threading.get_ident() == training_thread:
                self._note_use(iterator)
            return original(iterator)

        self._patches.set(_BaseDataLoaderIter, "__next__", watched)

    def end_batch(self) -> None:
        self._batch += 1
        if self._batch == _WATCHED_BATCHES:
            self._patches.close()

    def _note_use(self, iterator: _BaseDataLoaderIter) -> None:
        # With persistent workers, each pass has the same iterator, counting from 0.
        goes_on = self._last_use.get(iterator, self._batch) < self._batch and iterator._num_yielded > 0
        self._last_use[iterator] = self._batch
        if goes_on and not any(saves_itself(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)):
            raise ConfigurationError(
                "The loop takes its batches from its own iterator of a DataLoader, which a resume would start again. "
                "Let them come from loop.enumerate(loader), in a loop over epochs and with max_steps if you count "
                "steps. Join several loaders with zip."
            )
