"""Stands between a DataLoader's iterator and its sampler, to count what is drawn and to skip without loading."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash

from lightning_preempt._tensors.flatten import is_plain_data


class IndexPass:
    """One pass over a sampler. While `held`, it seems empty, so that workers can start without being given work."""

    def __init__(self, source: Iterator[Any], observe: Callable[[], Any], *, held: bool) -> None:
        self.held = held
        self.at_first_draw: Any = None  # What `observe` gave.
        self._observe = observe
        self._source = source
        self._drawn = 0
        self._exhausted = False
        self._newest: Any = None
        self._in_flight: collections.deque[Any] = collections.deque()  # Drawn, but not yet given to training.
        self._owed: collections.deque[Any] = collections.deque()
        _forward_state_methods(self, source)

    def __iter__(self) -> "IndexPass":
        return self

    def __next__(self) -> Any:
        if self.held:
            raise StopIteration
        index = self._owed.popleft() if self._owed else self._draw()
        self._in_flight.append(index)
        return index

    def delivered(self) -> None:
        if self._in_flight:
            self._in_flight.popleft()

    def position(self) -> dict[str, Any]:
        # Indices that workers were given ahead came from earlier states of the generators, so they are kept as such.
        # Those of the user's own classes cannot be, and are drawn again.
        ahead = [*self._in_flight, *self._owed]
        can_keep = is_plain_data(ahead)
        return {
            "drawn": self._drawn if can_keep else self._drawn - len(ahead),
            "exhausted": self._exhausted and can_keep,
            "ahead": ahead if can_keep else [],
            "newest": _digest(self._newest) if can_keep else None,
            "at_first_draw": self.at_first_draw,
        }

    def skip_to(self, position: Mapping[str, Any], source: Iterator[Any] | None = None) -> bool:
        """Tells whether the sampler repeated itself. `source` takes the sampler's place for this pass."""
        self._source = source or self._source
        for index in itertools.islice(self._source, position["drawn"]):
            self._newest = index
        repeated = position["newest"] in (None, _digest(self._newest))
        if position["exhausted"]:
            next(self._source, None)
        self._drawn, self._exhausted = position["drawn"], position["exhausted"]
        self.at_first_draw = position["at_first_draw"]
        self._owed.extend(position["ahead"])
        self.held = False
        return repeated

    def _draw(self) -> Any:
        if not self._drawn:
            self.at_first_draw = self._observe()
        try:
            index = next(self._source)
        except StopIteration:
            self._exhausted = True
            raise
        self._drawn += 1
        self._newest = copy.copy(index)  # Some batch samplers refill one list.
        return self._newest


class IndexSource:
    """What the iterator takes for its sampler."""

    def __init__(self, sampler: Any, observe: Callable[[], Any], *, held: bool) -> None:
        self.held = held
        self.current: IndexPass
        self._observe = observe
        self._sampler = sampler
        _forward_state_methods(self, sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> IndexPass:
        self.current = IndexPass(iter(self._sampler), self._observe, held=self.held)
        return self.current


def _forward_state_methods(proxy: object, target: object) -> None:
    """StatefulDataLoader looks for these on the sampler and on its iterator."""
    for name in ("state_dict", "load_state_dict", "update_state_dict"):
        if hasattr(target, name):
            setattr(proxy, name, getattr(target, name))


def _digest(index: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(index).encode())
