"""The position within one training loader, and the three ways back to it.

A leaf is one of the loaders that Lightning combines. Each keeps its own position, since `max_size_cycle` restarts
short ones in the middle of an epoch.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_preempt._log import log
from lightning_preempt._resume import remainder
from lightning_preempt._resume.datamodule import DataModuleState
from lightning_preempt._resume.generators import Generators
from lightning_preempt._resume.patches import Patches, Unpickled
from lightning_preempt._resume.tap import Tap, Workers

Position = Mapping[str, Any]

_PROGRESS_SECONDS = 10


class Leaf(Unpickled):
    """What Lightning iterates over in place of the user's loader."""

    method: ClassVar[str]

    def __init__(self, loader: Any, patches: Patches, datamodule: DataModuleState) -> None:
        self.loader = loader
        self.tap = Tap(loader, patches) if isinstance(loader, DataLoader) else None
        self.dormant = False  # Until the position is restored, so that nothing is loaded in vain.
        self.doubts: list[str] = []  # Why the resume may not be exact.
        self.generators = Generators()
        self._datamodule = datamodule
        self._iterator: Iterator[Any] | None = None
        self._resume_at: Position | None = None
        self._count = 0
        self._start: dict[str, Any] = {}  # How things stood when this pass began.
        self._workers_at_start: Workers = {}

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Leaf":
        position, self._resume_at = self._resume_at, None
        if not self.dormant:
            self.generators = Generators(loader=self.loader)
            with self._armed():
                if position:
                    self._start, self._count = dict(position["start"]), position["count"]
                    self._resume(position)
                else:
                    self._begin()
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            raise StopIteration
        if self._count:
            batch = next(self._iterator)
        else:
            with self._armed():  # A loader whose `__iter__` is a generator only starts now.
                batch = self._first(self._iterator)
        self._count += 1
        return batch

    def shape(self) -> dict[str, Any]:
        """A position means the same only while these stay the same."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        batch_size = getattr(self.loader if batch_sampler is None else batch_sampler, "batch_size", None)
        return {
            "kind of loader": self.method,
            "batch size": batch_size if isinstance(batch_size, int) else None,
            "dataset length": _length(getattr(self.loader, "dataset", self.loader)),
        }

    def mark(self) -> Callable[[], Position]:
        """Notes the position cheaply, as may be needed for every batch. Calling the result spells it out."""
        common = {"count": self._count, "start": dict(self._start), "workers": getattr(self.loader, "num_workers", 0)}
        details, workers, tap = self._details(), self._workers_to_revive(), self.tap
        return lambda: {**common, **details, "tap": tap.describe(workers) if tap and tap.birth else None}

    def resume_at(self, position: Position) -> None:
        """Takes effect at the next `iter`."""
        self._resume_at = position
        if position["workers"] != getattr(self.loader, "num_workers", 0):
            self.doubts.append("num_workers has changed, and with it what the workers draw")
        if position["workers"] and position["count"] and not position["tap"]:
            self.doubts.append("a loader's workers were started before `fit`, so what they draw is not saved")
        if position["workers"] and not getattr(self.loader, "in_order", True):
            self.doubts.append("a loader has in_order=False")

    def deal_anew(self, position: Position) -> tuple[Position, int] | None:
        return None

    def park(self) -> Position | None:
        """Describes the loader between two passes."""
        return self.tap.park() if self.tap else None

    def unpark(self, parked: Position | None) -> None:
        if self.tap:
            self.tap.unpark(parked)

    def close(self) -> None:
        self._iterator = None

    def _begin(self) -> None:
        reused = bool(self.tap and self.tap.has_persistent_workers)
        self._count, self._start = 0, {"generators": self.generators.capture(), "reused_workers": reused}
        self._iterator = iter(self.loader)
        if self.tap and reused:
            self.tap.delivered = dict(self.tap.received)
        self._workers_at_start = dict(self.tap.received) if self.tap and reused else {}

    def _first(self, iterator: Iterator[Any]) -> Any:
        # Without workers, a sampler draws its seed here and not in `iter`.
        self._start["generators_at_first"] = self.generators.capture()
        return next(iterator)

    def _reopen(self, position: Position, *, hold: bool) -> Iterator[Any]:
        """Begins the saved pass again, with the draws that began it."""
        if hasattr(self.loader, "next_iter_state"):
            self.loader.next_iter_state = None  # A datamodule may have given a StatefulDataLoader its own state.
        if self.tap and self._start["reused_workers"]:
            self.tap.unpark(position["tap"])
        self.generators.restore(self._start["generators"])
        with self.tap.reviving(position["tap"], hold=hold) if self.tap else nullcontext():
            iterator: Iterator[Any] = iter(self.loader)
        self._iterator, self._workers_at_start = iterator, dict(self.tap.received) if self.tap else {}
        has_drawn_already = hold and position["workers"]  # In `iter`, to give the workers their first work.
        if self._count and not has_drawn_already:
            self.generators.restore(self._start["generators_at_first"])
        return iterator

    def _workers_to_revive(self) -> Workers:
        return dict(self.tap.delivered) if self.tap else {}

    def _details(self) -> dict[str, Any]:
        return {}

    def _resume(self, position: Position) -> None:
        raise NotImplementedError

    def _armed(self) -> AbstractContextManager[None]:
        return self.tap.armed() if self.tap else nullcontext()


class IndexedLeaf(Leaf):
    """A map-style dataset. The sampler is run again, and no sample is loaded."""

    method = "indexed"
    tap: Tap

    def __next__(self) -> Any:
        batch = super().__next__()
        if self.tap.indices is not None:
            self.tap.indices.current.delivered()
        return batch

    def _begin(self) -> None:
        if getattr(self.loader, "_initial_iter_for_state_dict", False):
            # A StatefulDataLoader that was asked for its state has made an iterator which the tap never saw.
            self.tap.indices = None
        super()._begin()

    def shape(self) -> dict[str, Any]:
        return {**super().shape(), "number of data-parallel ranks": remainder.replicas(self.loader)[1]}

    def deal_anew(self, position: Position) -> tuple[Position, int] | None:
        """A position from which this loader gives just the samples not yet trained on, and its number of batches."""
        rest = position.get("remainder")
        if not (rest and rest["order"] and rest["of"] == len(self.loader.dataset) and remainder.is_plain(self.loader)):
            return None
        start = {"generators": Generators(loader=self.loader).capture(), "reused_workers": False, "remainder": rest}
        fresh = {"count": 0, "start": start, "workers": self.loader.num_workers, "indices": None, "tap": None}
        return fresh, remainder.count_batches(self.loader, rest)

    def _details(self) -> dict[str, Any]:
        if self.tap.indices is None:
            return {"indices": None}
        indices = self.tap.indices.current
        rest = self._start.get("remainder") or {
            "order": remainder.describe_order(self.loader, indices.at_first_draw or self.generators.capture()),
            "of": _length(self.loader.dataset),
            "done": 0,
        }
        done = rest["done"] + self._count * (self.loader.batch_size or 0) * remainder.replicas(self.loader)[1]
        return {"indices": indices.position(), "remainder": {**rest, "done": done}}

    def _resume(self, position: Position) -> None:
        iterator = self._reopen(position, hold=True)
        assert self.tap.indices is not None
        unknown = {"drawn": self._count, "exhausted": False, "ahead": [], "newest": None, "at_first_draw": None}
        source = remainder.batches(self.loader, rest) if (rest := self._start.get("remainder")) else None
        if not self.tap.indices.current.skip_to(position["indices"] or unknown, source):
            self.doubts.append("a sampler did not repeat its order, so it may be unseeded or share a generator")
        self.tap.hand_out_work(iterator, self._count)


class StatefulLeaf(Leaf):
    """A stream that can save its own position."""

    method = "stateful"
    _may_be_spent = _has_ended = False

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except StopIteration:
            self._has_ended = True
            raise

    def park(self) -> Position:
        return {**self.mark()(), "has_ended": True}

    def unpark(self, parked: Position | None) -> None:
        if parked:
            self.resume_at(parked)
            iter(self)

    def _begin(self) -> None:
        self._has_ended = False
        super()._begin()

    def _details(self) -> dict[str, Any]:
        return {"state": copy.deepcopy(self.loader.state_dict()), "has_ended": self._has_ended}

    def _resume(self, position: Position) -> None:
        self.loader.load_state_dict(position["state"])
        self.generators.restore(self._start["generators"])
        self._may_be_spent, self._has_ended = True, position["has_ended"]
        with self.tap.reviving(position["tap"], hold=self._has_ended) if self.tap else nullcontext():
            iterator = iter(self.loader)
        # Given the state of a pass that has ended, a loader begins the next, and the time for that has not come.
        self._iterator = None if self._has_ended else iterator

    def _first(self, iterator: Iterator[Any]) -> Any:
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        try:
            return next(iterator)
        except StopIteration:
            if not may_be_spent:
                raise
        # Saved before its first batch, a lazy loader still described the end of the pass before.
        self._iterator = iter(self.loader)
        return next(self._iterator)


class ReplayedLeaf(Leaf):
    """Any other iterable. It is read again from the start of the pass, and the batches are dropped."""

    method = "replayed"

    def _begin(self) -> None:
        datamodule = self._datamodule.capture()  # The stream may keep its place there.
        super()._begin()
        self._start["datamodule"] = datamodule

    def _workers_to_revive(self) -> Workers:
        return self._workers_at_start

    def _resume(self, position: Position) -> None:
        iterator = self._reopen(position, hold=False)
        if self._count:
            self._replay(iterator)

    def _replay(self, iterator: Iterator[Any]) -> None:
        log.info(
            f"Replaying {self._count} batches of a stream to reach the saved position. To avoid this, give the "
            "dataset state_dict and load_state_dict, and use torchdata's StatefulDataLoader."
        )
        reported, after_first = time.monotonic(), None
        for done in range(1, self._count + 1):
            if next(iterator, self) is self:
                self.doubts.append(f"a stream ended after {done - 1} of the {self._count} batches it gave before")
                return
            if done == 1:
                after_first = torch.get_rng_state()
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.info(f"Replayed {done} of {self._count} batches.")
        if after_first is not None and not after_first.equal(torch.get_rng_state()):
            self.doubts.append(
                "a stream draws from torch's global generator, as the model may, so if those draws decide its order "
                "it needs a generator of its own"
            )


def leaf_for(loader: Any, patches: Patches, datamodule: DataModuleState) -> Leaf:
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    known = (DataLoader.__iter__, torchdata and torchdata.StatefulDataLoader.__iter__)
    keeps_position = _is_stateful(loader)
    if isinstance(loader, DataLoader) and type(loader).__iter__ in known:
        # For a map-style dataset we do better than StatefulDataLoader, whose state lacks the workers' generators.
        if not isinstance(loader.dataset, IterableDataset):
            return IndexedLeaf(loader, patches, datamodule)
        keeps_position &= _is_stateful(loader.dataset) or type(loader).__iter__ is DataLoader.__iter__
    return (StatefulLeaf if keeps_position else ReplayedLeaf)(loader, patches, datamodule)


def _is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _length(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None
