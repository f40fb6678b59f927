"""The position within one training loader, and the way back to it for a map-style dataset.

Each of the loaders that Lightning combines keeps its own, since `max_size_cycle` restarts short ones in mid-epoch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypedDict, cast

from torch.utils.data import DataLoader

from lightning_preempt._io.keys import StateTree
from lightning_preempt._patches import NotPickled, Patches
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.rules import ITERATOR, TOO_LARGE
from lightning_preempt._state.attributes.scope import Key, spelled
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.description import length
from lightning_preempt._state.loaders import resharded_epoch
from lightning_preempt._state.loaders.indices import SamplerPosition
from lightning_preempt._state.loaders.tracker import LoaderTracker, SavedWorkers, WorkerStates, describe_workers
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input, repeatable
from lightning_preempt._values.generators import GeneratorStates

LoaderShape = dict[str, str | int | None]  # By the words that a warning uses for each.


class EarlierPasses(TypedDict):
    """Of a stream that holds one iterator for all its passes, so that each begins where the last one stopped."""

    generators: list[GeneratorStates]  # At the first pass's `iter`, and at its first `next`.
    calls: list[int]  # To `next`, in each pass.
    last_batch: int | None  # A digest.


class PassStart(TypedDict, total=False):
    """How things stood when a pass over the loader began."""

    generators: GeneratorStates  # At `iter`.
    step: int
    reused_workers: bool
    generators_at_first: GeneratorStates  # At the first `next`.
    datamodule: StateTree | None  # Only in format 1.
    first: "SavedPosition"  # Of a stream with its own state, before its first batch.
    first_batch: int  # A digest, of any stream.
    earlier: EarlierPasses
    remainder: resharded_epoch.EpochRest  # Where the pass is the rest of an epoch after a resize.


class SavedPosition(TypedDict, total=False):
    """What a `LoaderPosition` stores."""

    count: int  # Of the batches handed on.
    start: PassStart
    workers: int
    tap: SavedWorkers | None
    indices: SamplerPosition | None  # This and the next are of an indexed loader.
    remainder: resharded_epoch.EpochRest
    recent: list["RecentBatch"]  # Of any stream.
    state: StateTree  # This and the rest are of a stateful one.
    count_of_state: int  # Where that is from an earlier batch.
    has_ended: bool
    changed: list[list[Key]]  # The paths of the attributes that it has changed by itself.


class RecentBatch(TypedDict):
    """One of a stream's last batches, by which a resume tells whether it has come back to the same place."""

    before: SavedPosition | None  # Only of the earliest.
    generators: GeneratorStates
    digest: int
    step: int


IdleLoader = SavedPosition | SavedWorkers | None  # A stateful loader has a position between two passes too.


class LoaderPosition(NotPickled):
    """What Lightning iterates over in place of the user's loader. It counts the batches, and can go back to a count."""

    method: ClassVar[str]

    def __init__(self, loader: Any, name: str, baseline: Baseline, step: Input, patches: Patches) -> None:
        self._step = step
        self.loader = loader
        self.tracker = LoaderTracker(loader, name, baseline, patches) if isinstance(loader, DataLoader) else None
        self.paused = False  # Until the position is restored, so that nothing is loaded in vain.
        self.caveats: list[Caveat] = []
        self.lost: list[str] = []  # Attributes that the way back had to do without.
        self.state = ObjectState(baseline, {name: loader}, {"loader": loader})
        self._baseline = baseline
        self._iterator: Iterator[object] | None = None
        self._resume_at: SavedPosition | None = None
        self._count = 0
        self._start: PassStart = {}
        self._workers_at_start: WorkerStates = {}

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "LoaderPosition":
        position = self._resume_at
        self._resume_at = None
        if not self.paused:
            with self._tracking():
                if position:
                    self._start = position["start"].copy()
                    self._count = position["count"]
                    self._resume(position)
                else:
                    self._begin()
        return self

    def __next__(self) -> object:
        if self._iterator is None:
            raise StopIteration
        if self._count:
            batch = self._next(self._iterator)
        else:
            with self._tracking():  # A loader whose `__iter__` is a generator only starts now.
                batch = self._first(self._iterator)
        self._count += 1
        return batch

    @property
    def _num_workers(self) -> int:
        return getattr(self.loader, "num_workers", 0)

    def shape(self) -> LoaderShape:
        """A position means the same only while these stay the same."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(self.loader if batch_sampler is None else batch_sampler, "batch_size", None)
        return {
            "kind of loader": self.method,
            "batch size": batch_size if isinstance(batch_size, int) else None,
            "dataset length": length(getattr(self.loader, "dataset", self.loader)),
        }

    def capture_lazily(self) -> Callable[[], SavedPosition]:
        """Notes the position cheaply, as may be needed for every batch. Calling the result spells it out."""
        common: SavedPosition = {"count": self._count, "start": self._start.copy(), "workers": self._num_workers}
        details = self._details()
        workers = self._workers_to_save()
        at_creation = self.tracker.at_creation if self.tracker else {}
        return lambda: {**common, **details, "tap": describe_workers(at_creation, workers) if at_creation else None}

    def resume_at(self, position: SavedPosition) -> None:
        """Takes effect at the next `iter`."""
        self._resume_at = position
        if position["workers"] != self._num_workers:
            self.caveats.append("num_workers has changed, and with it what the workers draw")
        if position["workers"] and position["count"] and not position["tap"]:
            self.caveats.append("a loader's workers were started before `fit`, so what they draw is not saved")
        if position["workers"] and not getattr(self.loader, "in_order", True):
            self.caveats.append("a loader has in_order=False")

    def reshard(self, position: SavedPosition) -> tuple[SavedPosition, int] | None:
        return None

    def capture_idle(self) -> IdleLoader:
        """Describes the loader between two passes."""
        return self.tracker.capture_idle() if self.tracker else None

    def restore_idle(self, saved: IdleLoader) -> None:
        if self.tracker:
            self.tracker.restore_idle(cast(SavedWorkers | None, saved))

    def close(self) -> None:
        self._iterator = None

    def _begin(self) -> None:
        reused = bool(self.tracker and self.tracker.has_persistent_workers)
        self._count = 0
        self._start = {"reused_workers": reused}
        with self._start_of_pass():
            self._iterator = iter(self.loader)
        if self.tracker and reused:
            self.tracker.delivered = dict(self.tracker.received)
        self._workers_at_start = dict(self.tracker.received) if self.tracker and reused else {}

    def _start_of_pass(self) -> AbstractContextManager[None]:
        def rewind(state: GeneratorStates) -> None:
            self.lost += self.state.rewind(state).lost

        return repeatable(self._start, step=self._step, generators=Input.one_way(self.state.capture, rewind))

    def _first(self, iterator: Iterator[object]) -> object:
        # Without workers, a sampler draws its seed here and not in `iter`. The first pass of a fit begins before the
        # start hooks, whose changes it sees from here on.
        is_early = self._baseline.after_start and not self._start["generators"].get("attributes", {}).get("after_start")
        self._start["generators_at_first"] = self.state.capture() if is_early else self.state.capture_generators()
        return self._next(iterator)

    def _next(self, iterator: Iterator[object]) -> object:
        return next(iterator)

    def _reopen(self, position: SavedPosition, *, paused: bool) -> Iterator[object]:
        """Begins the saved pass again, with the draws that began it."""
        if hasattr(self.loader, "next_iter_state"):
            self.loader.next_iter_state = None  # A datamodule may have given a StatefulDataLoader its own state.
        if self.tracker and self._start["reused_workers"]:
            self.tracker.restore_idle(position["tap"])
        workers = self.tracker.restoring(position["tap"], paused=paused) if self.tracker else nullcontext()
        with self._start_of_pass(), workers:
            iterator: Iterator[object] = iter(self.loader)
        self._iterator = iterator
        self._workers_at_start = dict(self.tracker.received) if self.tracker else {}
        has_drawn_already = paused and position["workers"]  # In `iter`, to give the workers their first work.
        if self._count and not has_drawn_already:
            self._restore_first()
        return iterator

    def _restore_first(self) -> None:
        if not self._start["generators"].get("attributes", {}).get("after_start", True):
            self.state.rewind(self._start["generators_at_first"])
        self.state.restore_generators(self._start["generators_at_first"])

    def _workers_to_save(self) -> WorkerStates:
        return dict(self.tracker.delivered) if self.tracker else {}

    def _details(self) -> SavedPosition:
        return {}

    def _resume(self, position: SavedPosition) -> None:
        raise NotImplementedError

    def _tracking(self) -> AbstractContextManager[None]:
        return self.tracker.tracking() if self.tracker else nullcontext()


class IndexedPosition(LoaderPosition):
    """A map-style dataset. The sampler is run again, and no sample is loaded."""

    method = "indexed"
    tracker: LoaderTracker

    def __next__(self) -> object:
        batch = super().__next__()
        if self.tracker.indices is not None:
            self.tracker.indices.current.delivered()
        return batch

    def _begin(self) -> None:
        if getattr(self.loader, "_initial_iter_for_state_dict", False):
            # A StatefulDataLoader that was asked for its state has made an iterator which the tracker never saw.
            self.tracker.indices = None
        super()._begin()

    def shape(self) -> LoaderShape:
        return {**super().shape(), "number of data-parallel ranks": resharded_epoch.replicas(self.loader)[1]}

    def reshard(self, position: SavedPosition) -> tuple[SavedPosition, int] | None:
        """A position from which this loader gives just the samples not yet trained on, and its number of batches."""
        rest = position.get("remainder")
        if not (
            rest and rest["order"] and rest["of"] == len(self.loader.dataset) and resharded_epoch.is_plain(self.loader)
        ):
            return None
        start: PassStart = {"generators": self.state.capture(), "reused_workers": False, "remainder": rest}
        fresh: SavedPosition = {"count": 0, "start": start, "workers": self._num_workers, "indices": None, "tap": None}
        return fresh, resharded_epoch.count_batches(self.loader, rest)

    def _details(self) -> SavedPosition:
        if self.tracker.indices is None:
            return {"indices": None}
        indices = self.tracker.indices.current
        rest = self._start.get("remainder") or {
            "order": resharded_epoch.describe_order(
                self.loader, indices.at_first_draw or resharded_epoch.capture_sampler(self.loader)
            ),
            "of": length(self.loader.dataset),
            "done": 0,
        }
        done = rest["done"] + self._count * (self.loader.batch_size or 0) * resharded_epoch.replicas(self.loader)[1]
        return {"indices": indices.position(), "remainder": {**rest, "done": done}}

    def _resume(self, position: SavedPosition) -> None:
        iterator = self._reopen(position, paused=True)
        assert self.tracker.indices is not None
        unknown = SamplerPosition(drawn=self._count, exhausted=False, ahead=[], newest=None, at_first_draw=None)
        source = resharded_epoch.batches(self.loader, rest) if (rest := self._start.get("remainder")) else None
        if not self.tracker.indices.current.skip_to(position["indices"] or unknown, source):
            self.caveats.append("a sampler did not repeat its order, so its generator is shared, or has no seed")
        self.tracker.prefetch(iterator, self._count)
        for worker in position["tap"]["workers"].values() if position["tap"] else ():
            lost = worker.get("attributes", {}).get("lost", ())
            self.lost += [
                f"{spelled(each['path'])} {each['reason']}"
                for each in lost
                if each["reason"] in (TOO_LARGE, ITERATOR) and not self._baseline.scope.is_excluded(each["path"])
            ]
