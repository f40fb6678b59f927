"""What runs inside a DataLoader's worker processes: it reports and restores their generators and attributes."""

import os
import pickle
import signal
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, _DatasetKind, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import WorkerInfo
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_preempt._patches import Patches
from lightning_preempt._platforms import signals
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.scope import WORKER_BOUNDS, Scope
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._values.generators import GeneratorStates


@dataclass
class WorkerBatch:
    """A batch on its way from a worker, with that worker's state as it was after making it."""

    batch: Any
    worker: int
    generators: bytes

    def pin_memory(self) -> "WorkerBatch":
        return WorkerBatch(pin_memory(self.batch), self.worker, self.generators)


class WorkerHooks:
    """Stands in for a loader's `worker_init_fn` and `collate_fn`."""

    def __init__(
        self, loader: DataLoader[object], name: str, baseline: Baseline, saved: Mapping[int, bytes], own_state: bool
    ) -> None:
        self._init = loader.worker_init_fn
        self._collate = loader.collate_fn
        self._saved = saved
        self._name = name
        self._own_state = own_state
        self._scope = Scope(baseline.scope.exclude, baseline.scope.include, WORKER_BOUNDS, baseline.scope.ignored)
        self._scope.restores_attributes = baseline.scope.restores_attributes
        self._signals = _preemption_signals()

    def start(self, worker: int) -> None:
        # A preemption often signals the whole process group, and the step in progress may need more batches.
        for number in self._signals:
            signal.signal(number, lambda *_: None)
        _mask(self._signals, blocked=False)
        if self._init:
            self._init(worker)
        found = {"dataset": _worker_info().dataset, "collate_fn": self._collate}
        roots = {f"{self._name}.{name}": thing for name, thing in found.items()}
        baseline = Baseline(self._scope)
        baseline.after_start = True
        if worker in self._saved:
            baseline.begin_resume()
        self._state = ObjectState(baseline, roots, found)
        if worker in self._saved:
            self._restore_once_fetcher_exists(pickle.loads(self._saved[worker]))

    def collate(self, samples: Any) -> WorkerBatch:
        batch = self._collate(samples)
        self._state.end_first_step()
        return WorkerBatch(batch, _worker_info().id, pickle.dumps(self._state.capture(is_momentary=True)))

    def _restore_once_fetcher_exists(self, state: GeneratorStates) -> None:
        """Making the fetcher calls `iter(dataset)`, whose draws are already in the saved state."""
        once = Patches()

        def create_then_restore(create_fetcher: Callable[..., object], *args: object) -> object:
            once.close()
            fetcher = create_fetcher(*args)
            (self._state.restore_generators if self._own_state else self._state.restore)(state)
            self._state.baseline.end_resume()
            return fetcher

        once.wrap(_DatasetKind, "create_fetcher", create_then_restore)


@contextmanager
def starting_workers() -> Iterator[None]:
    """Workers inherit the mask, which shields them until `WorkerHooks.start` has run."""
    _mask(numbers := _preemption_signals(), blocked=True)
    try:
        yield
    finally:
        _mask(numbers, blocked=False)


def keep_stoppable(iterator: _MultiProcessingDataLoaderIter) -> None:
    """Torch and multiprocessing stop a straggler with SIGTERM, which our workers ignore."""
    for process in iterator._workers:
        vars(process)["_popen"].terminate = partial(_kill, cast(int, process.pid), weakref.ref(iterator))


def _kill(pid: int, owner: "weakref.ref[_MultiProcessingDataLoaderIter]") -> None:
    if (iterator := owner()) is not None and iterator._worker_pids_set:  # Torch would take the death for a crash.
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))
    with suppress(ProcessLookupError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _preemption_signals() -> set[int]:
    return {signal.SIGTERM, *signals.taken()}


def _mask(numbers: set[int], *, blocked: bool) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, numbers)


def _worker_info() -> WorkerInfo:
    return cast(WorkerInfo, get_worker_info())
