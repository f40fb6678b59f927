"""Sees inside the iterators that one DataLoader makes. The loader keeps its type and its attributes."""

import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypedDict

from torch.utils.data import DataLoader, IterableDataset

from lightning_preempt._patches import Patches
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.loaders.indices import SamplerProxy
from lightning_preempt._state.loaders.resharded_epoch import capture_sampler
from lightning_preempt._state.loaders.workers import WorkerBatch, WorkerHooks, keep_stoppable, starting_workers
from lightning_preempt._values.generators import GeneratorStates

WorkerStates = dict[int, bytes]  # Each worker's state, still pickled, as it arrives with every batch.

_tracking: dict[int, "LoaderTracker"] = {}  # By loader, since one loader may serve twice and so have two trackers.


class SavedWorkers(TypedDict):
    """What it takes to start a loader's workers where they stood."""

    birth: GeneratorStates  # This process's state when the iterator was made.
    workers: dict[int, GeneratorStates]


class LoaderTracker:
    """Follows the indices that a loader draws, and the state of its workers.

    Unless it acts `always`, it does so only while `tracking`, so the user's own loops over the loader are left alone.
    """

    def __init__(
        self, loader: DataLoader[object], name: str, baseline: Baseline, patches: Patches, *, always: bool = False
    ) -> None:
        self.loader: Any = loader
        self._name = name
        self._baseline = baseline
        self._always = always
        self._state = ObjectState(baseline, {name: loader}, {"loader": loader})
        self._own_state = False
        self._is_late = False
        self.indices: SamplerProxy | None = None
        self.at_creation: GeneratorStates = {}  # What seeded the workers, and what they were forked with.
        self.delivered: WorkerStates = {}  # After each worker's last batch that was handed on.
        self.received: WorkerStates = {}  # After each worker's last batch that reached this process.
        self._saved: SavedWorkers | None = None
        self._paused = False
        self._is_tracking = False
        patches.wrap(loader, "_get_iterator", self._make_iterator)

    @property
    def has_persistent_workers(self) -> bool:
        return bool(self.loader.persistent_workers and self.loader._iterator is not None and self.at_creation)

    @contextmanager
    def tracking(self) -> Iterator[None]:
        outermost = _tracking.setdefault(id(self.loader), self) is self and not self._is_tracking
        self._is_tracking |= outermost
        self._adopt_persistent_workers()
        try:
            yield
        finally:
            if outermost:
                self._is_tracking = False
                del _tracking[id(self.loader)]

    @contextmanager
    def restoring(
        self, saved: SavedWorkers | None, *, paused: bool, own_state: bool = False, is_late: bool = False
    ) -> Iterator[None]:
        """With `paused`, an iterator made or reset in here draws no index until it is told to skip.

        With `own_state`, the workers get back only their generators. An iterator that `is_late` is made after the
        generators were restored, and must leave them as they are.
        """
        self._saved = saved
        self._paused = paused
        self._own_state = own_state
        self._is_late = is_late
        if self.indices is not None:
            self.indices.paused = paused
        try:
            yield
        finally:
            self._saved = None
            self._paused = False
            self._own_state = False
            self._is_late = False
            if self.indices is not None:
                self.indices.paused = False

    def capture_idle(self) -> SavedWorkers | None:
        """Describes persistent workers between two passes."""
        if not self.has_persistent_workers:
            return None
        iterator = self.loader._iterator
        # A pass that was cut short leaves work that still draws. A worker whose stream has ended does not answer.
        tasks = iterator._task_info
        is_working = iterator._workers_status
        while any(len(task) == 1 and is_working[task[0]] for task in tasks.values()):
            key, data = iterator._get_data()
            tasks[key] += (data,)
            iterator._tasks_outstanding -= 1
            if not isinstance(_payload(data), WorkerBatch):
                is_working[tasks[key][0]] = False
        return describe_workers(self.at_creation, self.received)

    def restore_idle(self, saved: SavedWorkers | None) -> None:
        """Starting persistent workers draws a seed, which the job that was not interrupted drew long ago."""
        if saved and self.loader.persistent_workers and self.loader._iterator is None:
            with self.tracking(), self.restoring(saved, paused=True):
                self.loader._iterator = self.loader._get_iterator()

    def prefetch(self, iterator: Any, delivered: int) -> None:
        """Does the prefetching that a paused iterator went without, with each batch on the worker it had before."""
        iterator._num_yielded = iterator._sampler_iter_yielded = delivered
        if workers := self.loader.num_workers:
            for _ in range(delivered % workers):
                next(iterator._worker_queue_idx_cycle)
            for _ in range(self.loader.prefetch_factor * workers):
                iterator._try_put_index()

    def _adopt_persistent_workers(self) -> None:
        """A peek at the loader before `fit` leaves persistent workers that we did not start."""
        if self.indices is None and self.loader.persistent_workers and self.loader._iterator is not None:
            self.indices = SamplerProxy(self.loader._index_sampler, partial(capture_sampler, self.loader), paused=False)
            self.loader._iterator._index_sampler = self.indices

    def _make_iterator(self, make: Callable[[], Any]) -> object:
        if _tracking.get(id(self.loader), self if self._always else None) is not self:
            return make()
        loader = self.loader
        state = self._state
        self.received = {}
        now = state.capture_generators() if self._is_late else None
        if self._saved:
            # Other workers are forked as a pass begins, and the state of that moment is in place already.
            has_own_moment = loader.persistent_workers and not self._own_state
            (state.rewind if has_own_moment else state.restore_generators)(self._saved["birth"])
            self.received = {worker: pickle.dumps(state) for worker, state in self._saved["workers"].items()}
        self.at_creation = state.capture() if loader.persistent_workers else state.capture_generators()
        self.delivered = dict(self.received)
        stand_ins: dict[str, object] = {}
        if self._paused or not isinstance(loader.dataset, IterableDataset):
            self.indices = SamplerProxy(loader._index_sampler, partial(capture_sampler, loader), paused=self._paused)
            stand_ins["batch_sampler" if loader._auto_collation else "sampler"] = self.indices
        with Patches() as patches:
            if loader.num_workers:
                hooks = WorkerHooks(loader, self._name, self._baseline, self.received, self._own_state)
                stand_ins.update(collate_fn=hooks.collate, worker_init_fn=hooks.start)
                patches.enter_context(starting_workers())
            for name, stand_in in stand_ins.items():
                patches.set(loader, name, stand_in)
            iterator = make()
        if now:
            state.restore_generators(now)
        if loader.num_workers:
            keep_stoppable(iterator)
            self._unwrap_batches(iterator)
        return iterator

    def _unwrap_batches(self, iterator: Any) -> None:
        """For the iterator's whole life, since persistent workers outlive the fit."""
        # Weak, because workers shut down when the last reference to their iterator goes.
        kind = type(iterator)
        reference = weakref.ref(iterator)

        def get_data() -> object:
            key, data = kind._get_data(reference())
            if isinstance(message := _payload(data), WorkerBatch):
                self.received[message.worker] = message.generators
            return key, data

        def next_data() -> object:
            message = kind._next_data(reference())
            self.delivered[message.worker] = message.generators
            return message.batch

        iterator._get_data = get_data
        iterator._next_data = next_data


def describe_workers(at_creation: GeneratorStates, workers: WorkerStates) -> SavedWorkers:
    return {"birth": at_creation, "workers": {worker: pickle.loads(state) for worker, state in workers.items()}}


def _payload(data: object) -> object:
    return data[0] if type(data) is tuple else data  # StatefulDataLoader sends its own state along.
