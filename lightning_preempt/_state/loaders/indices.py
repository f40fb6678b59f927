"""Stands between a DataLoader's iterator and its sampler, to count what is drawn and to skip without loading."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypedDict, cast

import xxhash

from lightning_preempt._values.generators import GeneratorStates
from lightning_preempt._values.objects import attributes_of
from lightning_preempt._values.types import is_plain_data

_MAX_EDITS = 10_000  # In one pass.
Settings = dict[tuple[int, str], float]  # The numbers in a sampler, and in the sampler within it.


class SamplerPosition(TypedDict, total=False):
    """How far one pass over a sampler has come."""

    drawn: int
    exhausted: bool
    ahead: list[Any]  # Indices that were drawn for workers, and not yet trained on.
    newest: int | None  # A digest of the last one drawn.
    at_first_draw: GeneratorStates | None
    edits: dict[int, Settings]  # What training had set before each draw, as when it raises the batch size.


class SamplerPass:
    """One pass over a sampler. While `paused`, it seems empty, so that workers can start without being given work."""

    def __init__(
        self, sampler: Iterable[object], capture_generators: Callable[[], GeneratorStates], *, paused: bool
    ) -> None:
        self.paused = paused
        self.at_first_draw: GeneratorStates | None = None
        self._capture_generators = capture_generators
        self._source = iter(sampler)
        self._samplers = [attributes_of(sampler), attributes_of(attributes_of(sampler).get("sampler"))]
        self._settings = self._read_settings()
        self._edits: dict[int, Settings] = {}
        self._drawn = 0
        self._exhausted = False
        self._newest: object = None
        self._in_flight: collections.deque[object] = collections.deque()  # Drawn, but not yet given to training.
        self._to_repeat: collections.deque[object] = collections.deque()
        _forward_state_methods(self, self._source)

    def __iter__(self) -> "SamplerPass":
        return self

    def __next__(self) -> object:
        if self.paused:
            raise StopIteration
        index = self._to_repeat.popleft() if self._to_repeat else self._draw()
        self._in_flight.append(index)
        return index

    def delivered(self) -> None:
        if self._in_flight:
            self._in_flight.popleft()

    def position(self) -> SamplerPosition:
        # Indices that workers were given ahead came from earlier states of the generators, so they are kept as such.
        # Those of the user's own classes cannot be, and are drawn again.
        ahead = [*self._in_flight, *self._to_repeat]
        can_keep = is_plain_data(ahead)
        self._note_edits()
        return {
            "drawn": self._drawn if can_keep else self._drawn - len(ahead),
            "exhausted": self._exhausted and can_keep,
            "ahead": ahead if can_keep else [],
            "newest": _digest(self._newest) if can_keep else None,
            "at_first_draw": self.at_first_draw,
            "edits": dict(self._edits),
        }

    def skip_to(self, position: SamplerPosition, source: Iterator[object] | None = None) -> bool:
        """Tells whether the sampler repeated itself. `source` takes the sampler's place for this pass."""
        self._source = source or self._source
        self._edits = dict(position.get("edits", {}))
        done = 0
        for until in [*(drawn for drawn in self._edits if drawn < position["drawn"]), position["drawn"]]:
            for index in itertools.islice(self._source, until - done):
                self._newest = index
            for (which, name), value in self._edits.get(until, {}).items():
                self._samplers[which][name] = value
            done = until
        self._settings = self._read_settings()
        repeated = position["newest"] in (None, _digest(self._newest))
        if position["exhausted"]:
            next(self._source, None)
        self._drawn = position["drawn"]
        self._exhausted = position["exhausted"]
        self.at_first_draw = position["at_first_draw"]
        self._to_repeat.extend(position["ahead"])
        self.paused = False
        return repeated

    def _draw(self) -> object:
        if not self._drawn:
            self.at_first_draw = self._capture_generators()
        self._note_edits()
        try:
            index = next(self._source)
        except StopIteration:
            self._exhausted = True
            raise
        self._settings = self._read_settings()
        self._drawn += 1
        self._newest = copy.copy(index)  # Some batch samplers refill one list.
        return self._newest

    def _note_edits(self) -> None:
        edits = dict(self._read_settings().items() - self._settings.items())
        if edits and len(self._edits) < _MAX_EDITS:
            self._edits[self._drawn] = {**self._edits.get(self._drawn, {}), **edits}

    def _read_settings(self) -> Settings:
        found = ((which, *item) for which, attributes in enumerate(self._samplers) for item in list(attributes.items()))
        return {(which, name): value for which, name, value in found if type(value) in (int, float)}


class SamplerProxy:
    """What the iterator takes for its sampler."""

    def __init__(
        self, sampler: Iterable[object], capture_generators: Callable[[], GeneratorStates], *, paused: bool
    ) -> None:
        self.paused = paused
        self.current: SamplerPass
        self._capture_generators = capture_generators
        self._sampler = sampler
        _forward_state_methods(self, sampler)

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))

    def __iter__(self) -> SamplerPass:
        self.current = SamplerPass(self._sampler, self._capture_generators, paused=self.paused)
        return self.current


def _forward_state_methods(proxy: object, target: object) -> None:
    """StatefulDataLoader looks for these on the sampler and on its iterator."""
    for name in ("state_dict", "load_state_dict", "update_state_dict"):
        if hasattr(target, name):
            setattr(proxy, name, getattr(target, name))


def _digest(index: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(index).encode())
