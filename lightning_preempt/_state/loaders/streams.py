"""The two ways back to a position within a stream: by its own state, and by reading it again."""

import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import cast

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_preempt._io.keys import StateTree
from lightning_preempt._log import log
from lightning_preempt._patches import Patches
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.rules import TOO_LARGE
from lightning_preempt._state.attributes.scope import Key
from lightning_preempt._state.loaders.positions import (
    EarlierPasses,
    IdleLoader,
    IndexedPosition,
    LoaderPosition,
    RecentBatch,
    SavedPosition,
)
from lightning_preempt._state.loaders.tracker import WorkerStates
from lightning_preempt._state.repeat import Input, repeatable
from lightning_preempt._values.arrays import size_in_bytes
from lightning_preempt._values.digest import digest
from lightning_preempt._values.generators import GeneratorStates
from lightning_preempt._values.types import Kind
from lightning_preempt._values.walk import members, walk
from lightning_preempt._waits import Wait

_VALUES_COPIED_PER_BATCH = 1000  # Of a stream's own state. A larger one is copied less often.


class ReplayedPosition(LoaderPosition):
    """Any iterable. It is read again from the start of the pass, and the batches are dropped."""

    method = "replayed"

    def __init__(self, loader: object, name: str, baseline: Baseline, step: Input, patches: Patches) -> None:
        super().__init__(loader, name, baseline, step, patches)
        # One from each worker.
        self._recent = deque[tuple[Callable[[], SavedPosition | None], GeneratorStates, int, int]](
            maxlen=self._num_workers or 1
        )
        self._held: list[object] = []  # The stream's own iterators, from before this pass.
        self._has_ended = False
        self._remakes_iterators = False

    def __next__(self) -> object:
        if self._iterator is None:
            raise StopIteration
        before = self._here()
        generators = self.state.capture_generators()
        try:
            batch = super().__next__()
        except StopIteration:
            self._has_ended = True
            raise
        self._recent.append((before, generators, digest(batch, sampled=True), self._step.capture()))
        if self._count == 1:
            self._start.setdefault("first_batch", self._recent[-1][2])
            held = self._held
            self._held = []
            self._remakes_iterators = bool(held) and {*map(id, held)}.isdisjoint(map(id, self._own_iterators()))
            if self._remakes_iterators:
                self._start.pop("earlier", None)
        return batch

    def capture_lazily(self) -> Callable[[], SavedPosition]:
        capture = super().capture_lazily()
        recent = list(self._recent)

        def spell_out() -> SavedPosition:
            batches: list[RecentBatch] = [
                {"before": None if index else before(), "generators": generators, "digest": value, "step": step}
                for index, (before, generators, value, step) in enumerate(recent)
            ]
            return {**capture(), "recent": batches}

        return spell_out

    def capture_idle(self) -> IdleLoader:
        earlier = self._passes_so_far()
        return SavedPosition(start={"earlier": earlier}) if earlier else super().capture_idle()

    def restore_idle(self, saved: IdleLoader) -> None:
        if saved and "start" in saved:
            self._start = cast(SavedPosition, saved)["start"].copy()
            self._replay_earlier_passes()
        else:
            super().restore_idle(saved)

    def _here(self) -> Callable[[], SavedPosition | None]:
        return lambda: None

    def _begin(self) -> None:
        earlier = self._passes_so_far()
        self._held = self._own_iterators()
        self._has_ended = False
        self._recent.clear()
        super()._begin()
        if earlier:
            self._start["earlier"] = earlier

    def _own_iterators(self) -> list[object]:
        return [] if self._num_workers else self.state.iterators()  # Workers advance copies of them.

    def _passes_so_far(self) -> EarlierPasses | None:
        """`None` unless an iterator may outlive this pass."""
        earlier = self._start.get("earlier")
        if not self._count or self._remakes_iterators or not self._own_iterators():
            return None if self._count else earlier
        first = earlier["generators"] if earlier else [self._start["generators"], self._start["generators_at_first"]]
        calls = [*(earlier["calls"] if earlier else ()), self._count + self._has_ended]
        return {"generators": first, "calls": calls, "last_batch": self._recent[-1][2] if self._recent else None}

    def _replay_earlier_passes(self) -> None:
        earlier = self._start["earlier"]
        batch = None
        log.info(f"Replaying {sum(earlier['calls'])} batches of earlier epochs, since one iterator serves them all.")
        self.state.rewind(earlier["generators"][0])
        with _replaying(sum(earlier["calls"])) as advance:
            for number, calls in enumerate(earlier["calls"]):
                iterator = iter(self.loader)
                if not number:
                    self.state.restore_generators(earlier["generators"][1])
                for _ in range(calls):
                    batch = next(iterator, batch)
                    advance(1)
        if earlier["last_batch"] not in (None, digest(batch, sampled=True)):
            self.caveats.append("a stream did not give the same batches when its earlier epochs were read again")

    def _workers_to_save(self) -> WorkerStates:
        return self._workers_at_start

    def _resume(self, position: SavedPosition) -> None:
        if "earlier" in self._start:
            self._replay_earlier_passes()
        self._reopen(position, paused=False)
        why = "To avoid this, give the dataset state_dict and load_state_dict, and use torchdata's StatefulDataLoader."
        if not self._count:  # No batch can tell. A pipeline makes its own machinery again, but not its data.
            self.lost = [name for name in self.lost if name.endswith(TOO_LARGE)]
        elif self._replay(position, why, gives_up=False):
            self.lost.clear()  # It made no difference.
        else:
            self.caveats.append(
                "a stream did not give the same batches when it was read again, so it depends on the model's weights, "
                "on the world outside, or on a generator without a seed"
            )

    def _replay(self, position: SavedPosition, why: str, *, gives_up: bool) -> bool:
        """From the start of the pass. Tells whether the first and the last batches are those of before."""
        log.info(f"Replaying {position['count']} batches of a stream to reach the saved position. {why}")
        is_same = self._read(0, 1, position)
        after_first = torch.get_rng_state()
        if is_same or not gives_up:
            is_same &= self._read(1, position["count"], position)
        if "recent" not in position and not after_first.equal(torch.get_rng_state()):
            self.caveats.append(
                "a stream draws from torch's global generator, as the model may, so if those draws decide its order "
                "it needs a generator of its own"
            )
        return is_same

    def _read(self, start: int, stop: int, position: SavedPosition) -> bool:
        """Drops the batches from `start` to `stop`, and tells whether those that `position` knows are the same."""
        recent = dict(enumerate(position.get("recent", ()), position["count"] - len(position.get("recent", ()))))
        self._count = start
        is_same = True
        with _replaying(stop - start) as advance:
            for index in range(start, stop):
                if index in recent:
                    self.state.restore_generators(recent[index]["generators"])
                expected = (
                    recent[index]["digest"] if index in recent else None if index else self._start.get("first_batch")
                )
                try:
                    # A stream may ask for the step, most often as it starts.
                    with repeatable(recent.get(index, self._start).copy(), step=self._step):
                        next(self)
                except StopIteration:
                    self._count = stop
                    return False
                is_same &= expected in (None, self._recent[-1][2])
                advance(1)
        return is_same


class StatefulPosition(ReplayedPosition):
    """A stream that can save its own position. If that loses samples, as a shuffle buffer's does, it is replayed."""

    method = "stateful"
    _may_be_spent = False
    _anchor: tuple[int, Callable[[], SavedPosition]] | None = None  # The count at which it is renewed, and a position.
    _leftovers: Sequence[tuple[Place, object, object]] = ()  # What a load has set that the interrupted job never did.
    _loaded: SavedPosition | None = None  # Until the first batch after a load, when a lazy loader only starts.

    def capture_idle(self) -> SavedPosition:
        return {**self.capture_lazily()(), "has_ended": True}

    def restore_idle(self, saved: IdleLoader) -> None:
        if saved and (position := cast(SavedPosition, saved))["workers"] == self._num_workers:
            self.resume_at(position)
            iter(self)

    def _begin(self) -> None:
        # A library may clear its "resuming" flag only as the pass ends, and Lightning stops short of that.
        for place, value, starting_value in self._leftovers if self._loaded is None else ():
            if place.get() is value:
                place.set(starting_value)
        self._loaded = None
        self._leftovers = ()
        self._anchor = None
        super()._begin()
        self._start["first"] = self._here()()

    def _own_iterators(self) -> list[object]:
        return []  # Its state says where they stand.

    def capture_lazily(self) -> Callable[[], SavedPosition]:
        capture = super().capture_lazily()
        earlier = self._here()
        moment = self._count, self._has_ended

        def spell_out() -> SavedPosition:
            if moment == (self._count, self._has_ended):
                return {**capture(), "state": self._own_state()}
            then = earlier()  # Another batch has been fetched since.
            return {**capture(), "state": then["state"], "tap": then["tap"], "count_of_state": then["count"]}

        return spell_out

    def _here(self) -> Callable[[], SavedPosition]:
        """Or a little before, since any batch may turn out to be the last before a save."""
        if self._anchor is None or self._count >= self._anchor[0]:
            capture = LoaderPosition.capture_lazily(self)
            state = self._own_state()
            self._anchor = (
                self._count + 1 + _size_in_values(state) // _VALUES_COPIED_PER_BATCH,
                lambda: {**capture(), "state": state, "start": {}, "changed": self._changed()},
            )
        return self._anchor[1]

    def _own_state(self) -> StateTree:
        # A lazy loader has not taken in what it was given, and asking it now may spoil that.
        return self._loaded["state"] if self._loaded else copy.deepcopy(self.loader.state_dict())

    def _changed(self) -> list[list[Key]]:
        left_over = {place.key for place, value, _ in self._leftovers if place.get() is value}
        return [list(place.path) for place in self._differences() if place.key not in left_over]

    def _differences(self) -> list[Place]:
        return [place for place in self.state.changes() if not place.mark_at(after_start=True).matches(place.get())]

    def _workers_to_save(self) -> WorkerStates:
        return LoaderPosition._workers_to_save(self)

    def _details(self) -> SavedPosition:
        return {"has_ended": self._has_ended}

    def _resume(self, position: SavedPosition) -> None:
        """A library's state is trusted only if it gives the last batches again, so it is loaded from before those."""
        if position["workers"] != self._num_workers:  # Its state is that of each worker.
            super()._resume({**position, "tap": None})
            return
        recent = position.get("recent")
        first = self._start.get("first")
        if recent and first and (before := recent[0]["before"]) and not position["has_ended"]:
            with suppress(Exception):  # A library may fail on a state of its own. Any other error comes again below.
                self._load(before)
                if self._read(before["count"], position["count"], position):
                    return
            self._load(first)
            self._restore_first()
            why = "Its own state gave other batches than before, as a shuffle buffer's does."
            if self._replay(position, why, gives_up=True):
                return
            self.caveats.append("a stream gives other batches than before, by its own state and when read again")
        count = position.get("count_of_state", position["count"])
        self._load({**position, "count": count})
        self._read(count, position["count"], position)

    def _load(self, position: SavedPosition) -> None:
        self._iterator = None
        self._anchor = None
        self._recent.clear()
        self.state.rewind(self._start["generators"])
        known = {*(place.path for place in self._differences()), *map(tuple, position.get("changed", ()))}
        self.loader.load_state_dict(copy.deepcopy(position["state"]))
        changes = self._differences() if "changed" in position else ()
        new = [(each, each.get()) for each in changes if each.path not in known]
        self._leftovers = [(each, value, each.mark.replaced_value(value)) for each, value in new]
        self._may_be_spent = True
        self.state.restore_generators(self._start["generators"])
        self._loaded = position
        self._has_ended = position["has_ended"]
        with self._restoring(position, is_late=False):
            iterator = iter(self.loader)
        # Given the state of a pass that has ended, a loader begins the next, and the time for that has not come.
        self._iterator = None if self._has_ended else iterator

    def _restoring(self, position: SavedPosition, *, is_late: bool) -> AbstractContextManager[None]:
        if not self.tracker:
            return nullcontext()
        return self.tracker.restoring(position["tap"], paused=self._has_ended, own_state=True, is_late=is_late)

    def _next(self, iterator: Iterator[object]) -> object:
        loaded = self._loaded
        self._loaded = None
        may_be_spent = self._may_be_spent
        self._may_be_spent = False
        if loaded and loaded["count"]:
            with self._tracking(), self._restoring(loaded, is_late=True):
                return next(iterator)
        try:
            return next(iterator)
        except StopIteration:
            if not may_be_spent:
                raise
        # Saved before its first batch, a lazy loader still described the end of the pass before.
        self.state.restore_generators(self._start["generators"])
        self._iterator = iter(self.loader)
        self.state.restore_generators(self._start["generators_at_first"])
        return next(self._iterator)


def _replaying(batches: int) -> AbstractContextManager[Callable[[int], None]]:
    is_first_rank = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    return Wait("Replaying a stream", batches, unit="batches").shown(is_first_rank)


def _size_in_values(state: object) -> int:
    size = 0
    for _, value, kind in itertools.islice(walk(state, lambda path, held, kind: members(held, kind, 8)), 200):
        size += len(value) if kind in (Kind.MAPPING, Kind.SEQUENCE) else 0
        size += size_in_bytes(value) // 1024 if kind is Kind.ARRAY else 0
    return size


def position_for(loader: object, name: str, baseline: Baseline, step: Input, patches: Patches) -> LoaderPosition:
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    known = (DataLoader.__iter__, torchdata and torchdata.StatefulDataLoader.__iter__)
    keeps_position = _is_stateful(loader)
    if isinstance(loader, DataLoader) and type(loader).__iter__ in known:
        # For a map-style dataset we do better than StatefulDataLoader, whose state lacks the workers' generators.
        if not isinstance(loader.dataset, IterableDataset):
            return IndexedPosition(loader, name, baseline, step, patches)
        keeps_position &= _is_stateful(loader.dataset) or type(loader).__iter__ is DataLoader.__iter__
    return (StatefulPosition if keeps_position else ReplayedPosition)(loader, name, baseline, step, patches)


def _is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
