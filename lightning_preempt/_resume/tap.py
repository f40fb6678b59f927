"""Sees inside the iterators that one DataLoader makes. The loader keeps its type and its attributes."""

import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_preempt._resume.generators import Generators, State
from lightning_preempt._resume.indices import IndexSource
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.workers import Stamped, WorkerSide, keep_stoppable, starting_workers

Workers = dict[int, bytes]  # Each worker's generators, still pickled, as they arrive with every batch.

_armed: dict[int, "Tap"] = {}  # By loader, since one loader may serve twice and so have two taps.


class Tap:
    """Unless it acts `always`, only while `armed`, so that the user's own loops over the loader are left alone."""

    def __init__(self, loader: DataLoader[Any], patches: Patches, *, always: bool = False) -> None:
        self.loader: Any = loader
        self._always = always
        self.indices: IndexSource | None = None
        self.birth: State | None = None  # The generators when the iterator was made, which seeded its workers.
        self.delivered: Workers = {}  # After each worker's last batch that was handed on.
        self.received: Workers = {}  # After each worker's last batch that reached this process.
        self._revival: Mapping[str, Any] | None = None
        self._hold = self._is_armed = False
        patches.wrap(loader, "_get_iterator", self._make_iterator)

    @property
    def has_persistent_workers(self) -> bool:
        return bool(self.loader.persistent_workers and self.loader._iterator is not None and self.birth)

    def describe(self, workers: Workers) -> dict[str, Any]:
        """What `reviving` needs to make workers that stand where `workers` says."""
        return {"birth": self.birth, "workers": {worker: pickle.loads(state) for worker, state in workers.items()}}

    @contextmanager
    def armed(self) -> Iterator[None]:
        outermost = _armed.setdefault(id(self.loader), self) is self and not self._is_armed
        self._is_armed |= outermost
        self._adopt()
        try:
            yield
        finally:
            if outermost:
                self._is_armed = False
                del _armed[id(self.loader)]

    @contextmanager
    def reviving(self, description: Mapping[str, Any] | None, *, hold: bool) -> Iterator[None]:
        """With `hold`, an iterator made or reset in here draws no index until it is told to skip."""
        self._revival, self._hold = description, hold
        if self.indices is not None:
            self.indices.held = hold
        try:
            yield
        finally:
            self._revival, self._hold = None, False
            if self.indices is not None:
                self.indices.held = False

    def park(self) -> dict[str, Any] | None:
        """Describes persistent workers between two passes."""
        if not self.has_persistent_workers:
            return None
        iterator = self.loader._iterator
        # A pass that was cut short leaves work that still draws. A worker whose stream has ended does not answer.
        tasks, is_working = iterator._task_info, iterator._workers_status
        while any(len(task) == 1 and is_working[task[0]] for task in tasks.values()):
            key, data = iterator._get_data()
            tasks[key] += (data,)
            iterator._tasks_outstanding -= 1
            if not isinstance(_payload(data), Stamped):
                is_working[tasks[key][0]] = False
        return self.describe(self.received)

    def unpark(self, description: Mapping[str, Any] | None) -> None:
        """Starting persistent workers draws a seed, which the job that was not interrupted drew long ago."""
        if description and self.loader.persistent_workers and self.loader._iterator is None:
            with self.armed(), self.reviving(description, hold=True):
                self.loader._iterator = self.loader._get_iterator()

    def hand_out_work(self, iterator: Any, delivered: int) -> None:
        """Does the prefetching that a held iterator went without, with each batch on the worker it had before."""
        iterator._num_yielded = iterator._sampler_iter_yielded = delivered
        if workers := self.loader.num_workers:
            for _ in range(delivered % workers):
                next(iterator._worker_queue_idx_cycle)
            for _ in range(self.loader.prefetch_factor * workers):
                iterator._try_put_index()

    def _adopt(self) -> None:
        """A peek at the loader before `fit` leaves persistent workers that we did not start."""
        if self.indices is None and self.loader.persistent_workers and self.loader._iterator is not None:
            generators = Generators(loader=self.loader)
            self.indices = IndexSource(self.loader._index_sampler, generators.capture, held=False)
            self.loader._iterator._index_sampler = self.indices

    def _make_iterator(self, make: Callable[[], Any]) -> Any:
        if _armed.get(id(self.loader), self if self._always else None) is not self:
            return make()
        loader, generators = self.loader, Generators(loader=self.loader)
        self.received = {}
        if self._revival:
            generators.restore(self._revival["birth"])
            self.received = {worker: pickle.dumps(state) for worker, state in self._revival["workers"].items()}
        self.birth, self.delivered = generators.capture(), dict(self.received)
        stand_ins: dict[str, Any] = {}
        if self._hold or not isinstance(loader.dataset, IterableDataset):
            self.indices = IndexSource(loader._index_sampler, generators.capture, held=self._hold)
            stand_ins["batch_sampler" if loader._auto_collation else "sampler"] = self.indices
        with ExitStack() as stack:
            if loader.num_workers:
                side = WorkerSide(loader, self.received)
                stand_ins.update(collate_fn=side.collate, worker_init_fn=side.start)
                stack.enter_context(starting_workers())
            stack.callback(vars(loader).update, {name: vars(loader)[name] for name in stand_ins})
            vars(loader).update(stand_ins)
            iterator = make()
        if loader.num_workers:
            keep_stoppable(iterator)
            self._read_stamps(iterator)
        return iterator

    def _read_stamps(self, iterator: Any) -> None:
        # Weak, because workers shut down when the last reference to their iterator goes.
        kind, reference = type(iterator), weakref.ref(iterator)

        def get_data() -> Any:
            key, data = kind._get_data(reference())
            if isinstance(stamped := _payload(data), Stamped):
                self.received[stamped.worker] = stamped.generators
            return key, data

        def next_data() -> Any:
            stamped = kind._next_data(reference())
            self.delivered[stamped.worker] = stamped.generators
            return stamped.batch

        iterator._get_data, iterator._next_data = get_data, next_data


def _payload(data: Any) -> Any:
    return data[0] if type(data) is tuple else data  # StatefulDataLoader sends its own state along.
