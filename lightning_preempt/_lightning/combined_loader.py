"""The position within an epoch: that of each loader, and Lightning's own combining and fetching on top of them."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict, cast

from lightning_preempt._patches import NotPickled, Patches
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.loaders.positions import IndexedPosition, LoaderShape, SavedPosition
from lightning_preempt._state.loaders.streams import position_for
from lightning_preempt._state.repeat import Input
from lightning_preempt._values.generators import GeneratorStates

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
    from lightning.pytorch.utilities import CombinedLoader


class EpochPosition(TypedDict, total=False):
    """What `TrackedLoaders` stores."""

    mode: dict[str, int | list[bool]]  # Attributes of the CombinedLoader's iterator.
    generators: list[GeneratorStates]
    leaves: list[SavedPosition]  # One for each loader.
    fetched: int
    done: bool
    length: int | None


def named_loaders(stage: str, combined: "CombinedLoader | None") -> dict[str, object]:
    """By the names that the log and `exclude_state` use."""
    loaders = [] if combined is None else combined.flattened
    return {f"{stage}_dataloader" + f".{index}" * (len(loaders) > 1): loader for index, loader in enumerate(loaders)}


class TrackedLoaders(NotPickled):
    """What Lightning's fetcher takes for its CombinedLoader. The real one keeps showing the user's loaders."""

    def __init__(self, combined: "CombinedLoader", baseline: Baseline, step: Input, patches: Patches) -> None:
        self.combined = combined
        loaders = named_loaders("train", combined)
        self.positions = [position_for(loader, name, baseline, step, patches) for name, loader in loaders.items()]
        self._fetcher: _PrefetchDataFetcher
        self._resume_at: EpochPosition | None = None
        self._before_fetch: Callable[[], EpochPosition] | None = None

    def __len__(self) -> int:
        return len(self.combined)

    def __iter__(self) -> "TrackedLoaders":
        with Patches() as patches:
            self.replace_loaders(patches)
            iter(self.combined)
        position = self._resume_at
        self._resume_at = None
        if position:
            vars(self.combined._iterator).update(position["mode"])
            for each, generators in zip(self.positions, position["generators"], strict=True):
                each.state.restore_generators(generators)
        return self

    def __next__(self) -> object:
        if self._looks_ahead and not self.positions[0].paused:
            self._before_fetch = self._capture_lazily()
        return next(self.combined)

    @property
    def _looks_ahead(self) -> bool:
        """Without a length, Lightning fetches one batch ahead. Our position is then from before that batch."""
        return self._fetcher.length is None and hasattr(self._fetcher, "batches")

    def peek(self) -> list[object]:
        """The next batch, if no stream loses it by that. Only for a fit that is stopping."""
        fetcher = self._fetcher
        if not hasattr(fetcher, "batches"):  # Then `training_step` fetches for itself.
            return []
        if fetcher.batches:
            return [fetcher.batches[0][0]]
        return [next(fetcher)[0]] if all(isinstance(each, IndexedPosition) for each in self.positions) else []

    def feed(self, fetcher: object) -> None:
        """Lightning drops the fetcher at the end of the fit."""
        self._fetcher = cast("_PrefetchDataFetcher", fetcher)
        self._fetcher._combined_loader = self._fetcher.iterator = cast("CombinedLoader", self)

    def reset(self) -> None:
        for each in self.positions:
            each.close()
        self.combined.reset()

    def set_paused(self, paused: bool) -> None:
        for each in self.positions:
            each.paused = paused

    def shape(self) -> LoaderShape:
        shape: LoaderShape = {"number of loaders": len(self.positions), "way of combining loaders": self.combined._mode}
        for index, each in enumerate(self.positions):
            suffix = f" of loader {index}" if len(self.positions) > 1 else ""
            shape.update({name + suffix: value for name, value in each.shape().items()})
        return shape

    def position(self) -> EpochPosition:
        holds_batch = self._looks_ahead and bool(self._fetcher.batches)
        capture = self._before_fetch if holds_batch and self._before_fetch else self._capture_lazily()
        return {
            **capture(),
            "fetched": self._fetcher.fetched,
            "done": self._fetcher.done,
            "length": self._fetcher.length,
        }

    def resume(self, position: EpochPosition) -> None:
        for each, saved in zip(self.positions, position["leaves"], strict=True):
            each.resume_at(saved)
        self._resume_at = position
        iter(self._fetcher)
        self._fetcher.fetched = position["fetched"]
        self._fetcher.done = position["done"]

    def reshard(self, position: EpochPosition) -> int | None:
        """Goes on with just the samples not yet trained on, and tells how many batches of the epoch count as done.

        Where those samples cannot be told, the epoch starts over and the result is `None`.
        """
        is_single = len(self.positions) == len(position["leaves"]) == 1
        resharded = self.positions[0].reshard(position["leaves"][0]) if is_single else None
        if resharded is None:
            iter(self._fetcher)
            return None
        self.positions[0].resume_at(resharded[0])
        iter(self._fetcher)
        length = self._fetcher.length or 0
        # Under `limit_train_batches`, the same fraction of the epoch is done.
        by_fraction = (
            position["fetched"] * length // (position["length"] or 1) if length < len(self.positions[0]) else 0
        )
        self._fetcher.fetched = done = max(length - resharded[1], by_fraction)
        self._fetcher.done = done >= length
        return int(done)

    def _capture_lazily(self) -> Callable[[], EpochPosition]:
        iterator = vars(self.combined._iterator)
        mode: dict[str, int | list[bool]] = {
            name: copy.copy(iterator[name]) for name in ("_idx", "_consumed") if name in iterator
        }
        generators = [each.state.capture_generators() for each in self.positions]
        captures = [each.capture_lazily() for each in self.positions]
        return lambda: {"mode": mode, "generators": generators, "leaves": [capture() for capture in captures]}

    def replace_loaders(self, patches: Patches) -> None:
        """For as long as Lightning takes to make its iterators."""
        patches.set(self.combined, "_flattened", self.positions)
