"""A loop's loaders, and where its pass over one of them stands."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_preempt._loop.block import Block
from lightning_preempt._loop.contents import fabrics_function, is_fabrics, is_loader
from lightning_preempt._patches import Patches
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.description import Description, describe_data, length
from lightning_preempt._state.loaders.positions import (
    IdleLoader,
    IndexedPosition,
    LoaderPosition,
    LoaderShape,
    SavedPosition,
)
from lightning_preempt._state.loaders.streams import ReplayedPosition, StatefulPosition, position_for
from lightning_preempt._state.loaders.tracker import LoaderTracker
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input

_COUNTED = (range, list, tuple, torch.Tensor, np.ndarray, itertools.count, itertools.repeat)
_UNNAMED = "dataloader"


class SavedPass(TypedDict):
    """One `enumerate` that is under way."""

    name: str
    index: int
    shape: LoaderShape
    position: SavedPosition | None


class SavedData(TypedDict):
    """What `LoopData` stores."""

    current: SavedPass | None
    idle: dict[str, IdleLoader]
    fabric_passes: dict[str, int]  # Fabric gives that count to a sampler as its epoch.
    description: Description


class Pass:
    """One `enumerate`. Without a `position`, its items cost nothing and are skipped by their number."""

    def __init__(self, name: str, given: Any, position: LoaderPosition | None) -> None:
        self.name = name
        self.given = given
        self.position = position
        self.index = 0  # Of the next batch.
        self.length = length(given)
        self._iterator: Iterator[object] = iter(())
        self._target = given.device if is_fabrics(given, "DataLoader") else None

    def start(self) -> None:
        if is_fabrics(self.given, "DataLoader"):
            fabrics_function(self.given, "_set_sampler_epoch")(bare(self.given), self.given._num_iter_calls)
            self.given._num_iter_calls += 1
        self._iterator = (
            iter(self.position) if self.position is not None else itertools.islice(self.given, self.index, None)
        )

    def fetch(self) -> object:
        batch = next(self._iterator)
        self.index += 1
        return fabrics_function(self.given, "move_data_to_device")(batch, self._target) if self._target else batch

    def peek(self) -> list[object]:
        is_safe = self.position is None or isinstance(self.position, IndexedPosition)
        return [self.fetch()] if is_safe and self.index != self.length else []

    def shape(self) -> LoaderShape:
        return {"kind of loader": "counted"} if self.position is None else self.position.shape()


class LoopData:
    """Loaders that the block names are followed from the start, and any other from its first pass."""

    def __init__(
        self, block: Block, in_state: Mapping[str, object], baseline: Baseline, step: Input, patches: Patches
    ) -> None:
        self.current: Pass | None = None
        self._block = block
        self._baseline = baseline
        self._step = step
        self._patches = patches
        self._patches_of_unnamed = patches.enter_context(Patches())
        named = {**block.objects, **{f"state.{key}": each for key, each in in_state.items()}}
        unique = {id(each): name for name, each in reversed(named.items()) if is_loader(each)}
        self._loaders: dict[str, Any] = {name: named[name] for name in sorted(unique.values())}
        self._positions: dict[str, LoaderPosition] = {}
        self._trackers: dict[str, LoaderTracker] = {}  # Of those that the script iterates over by itself.
        self._description_then: Description = {}
        self._enumerated = [name for name in self._loaders if name.rpartition(".")[2] in block.iterated]
        self.description: Description = {}

    def follow(self) -> None:
        """Once the scope of the search is set."""
        for name, loader in self._loaders.items():
            if name in self._enumerated:
                self._positions[name] = position_for(bare(loader), name, self._baseline, self._step, self._patches)
            elif bare(loader).num_workers:
                self._trackers[name] = LoaderTracker(bare(loader), name, self._baseline, self._patches, always=True)
        loaders = {name: bare(self._loaders[name]) for name in self._enumerated}
        self.description = describe_data(loaders, self._baseline.scope, by_content=True)

    def open(self, given: Iterable[object]) -> Pass:
        """The pass has yet to `start`, or to be restored."""
        name = next((name for name, each in self._loaders.items() if each is given), _UNNAMED)
        if isinstance(given, _COUNTED):
            self.current = Pass(name, given, None)
            return self.current
        if self._loaders.get(name) is not given:
            self._patches_of_unnamed.close()
            self._positions.pop(name, None)
            self._loaders[name] = given
        if name not in self._positions:
            patches = self._patches_of_unnamed if name == _UNNAMED else self._patches
            self._positions[name] = position_for(bare(given), name, self._baseline, self._step, patches)
        self.current = Pass(name, given, self._positions[name])
        return self.current

    def aside(self, given: Iterable[object]) -> Iterator[object]:
        """A pass that is never resumed, such as an evaluation. Its loader's workers still have to be followed."""
        name = next((name for name in self._positions if self._loaders[name] is given), None)
        if name is None or (self.current and self.current.given is given):
            yield from given
            return
        side = Pass(name, given, self._positions[name])
        side.start()
        with closing(self._positions[name]), suppress(StopIteration):
            while True:
                yield side.fetch()

    def close(self) -> None:
        if self.current and self.current.position is not None:
            self.current.position.close()
        self.current = None

    def loaders(self) -> dict[str, object]:
        return {name: bare(each) for name, each in self._loaders.items()}

    def streams(self) -> dict[str, bool]:
        positions = self._positions.items()
        return {
            name: isinstance(each, StatefulPosition) for name, each in positions if isinstance(each, ReplayedPosition)
        }

    def peek(self) -> list[object]:
        """A loop that counts its steps as epochs shows us no batch, but has counters and rates."""
        return self.current.peek() if self.current else [None]

    def roots(self) -> dict[str, object]:
        found = self._block.in_scope.items()
        return {name: bare(each) for name, each in found if is_loader(each) or issubclass(type(each), Dataset)}

    def split_otherwise(self) -> list[str]:
        return []

    def description_in(self, saved: SavedData) -> Description:
        self._description_then = saved.get("description", {})  # A Trainer's job has none, and is refused later.
        return self._description_then

    def is_foreign(self, place: Place) -> bool:
        name = f"the length of {place.path[0]}.dataset"
        return place.is_data and self._description_then.get(name) != self.description.get(name)

    def capture(self) -> SavedData:
        current = self.current
        saved: SavedPass | None = None
        if current:
            position = None if current.position is None else current.position.capture_lazily()()
            saved = {"name": current.name, "index": current.index, "shape": current.shape(), "position": position}
        loaders = self._loaders.items()
        return {
            "current": saved,
            "idle": {name: each.capture_idle() for name, each in self._idle().items()},
            "fabric_passes": {name: each._num_iter_calls for name, each in loaders if is_fabrics(each, "DataLoader")},
            "description": self.description,
        }

    def changes(self, saved: SavedData) -> list[str]:
        if not (saved["current"] and self.current):
            return []
        before = saved["current"]["shape"]
        now = self.current.shape()
        return [
            f"the {name} was {before[name]} and is {now[name]}"
            for name in now
            if before.get(name, now[name]) != now[name]
        ]

    def restore(self, saved: SavedData) -> list[Caveat]:
        for name, each in self._idle().items():
            each.restore_idle(saved["idle"].get(name))  # type: ignore[arg-type]  # Each gets what it captured.
        self._restore_fabric_passes(saved)
        current = self.current
        if not (current and saved["current"]):
            return []
        current.index = saved["current"]["index"]
        if current.position is not None and saved["current"]["position"]:
            current.position.resume_at(saved["current"]["position"])
        current.start()
        return [] if current.position is None else current.position.caveats

    def reshard(self, saved: SavedData) -> list[Caveat]:
        self._restore_fabric_passes(saved)
        current = self.current
        if not (current and saved["current"]):
            return []
        position = saved["current"]["position"]
        caveats = []
        if current.position is None and position is None:
            current.index = saved["current"]["index"]
        elif current.position is not None and position and (rest := current.position.reshard(position)):
            current.position.resume_at(rest[0])
            current.index = max(0, (current.length or 0) - rest[1])
            caveats.append("the epoch goes on with the samples not yet trained on")
        else:
            caveats.append("the position cannot be carried over, so the epoch starts over")
        current.start()
        return caveats

    def lost(self) -> list[str]:
        return [name for position in self._positions.values() for name in position.lost]

    def _idle(self) -> dict[str, LoaderPosition | LoaderTracker]:
        followed: dict[str, LoaderPosition | LoaderTracker] = {**self._trackers, **self._positions}
        return {name: each for name, each in followed.items() if not (self.current and each is self.current.position)}

    def _restore_fabric_passes(self, saved: SavedData) -> None:
        for name, count in saved["fabric_passes"].items():
            if is_fabrics(loader := self._loaders.get(name), "DataLoader"):
                starts_again = self.current is not None and loader is self.current.given
                loader._num_iter_calls = count - starts_again  # type: ignore[union-attr]


def bare(loader: Any) -> Any:
    return loader._dataloader if is_fabrics(loader, "DataLoader") else loader
