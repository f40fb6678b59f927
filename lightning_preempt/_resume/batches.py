"""The position within an epoch's batches: all leaves, and Lightning's own fetching on top of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning_preempt._resume.datamodule import DataModuleState
from lightning_preempt._resume.leaves import leaf_for
from lightning_preempt._resume.patches import Patches, Unpickled


class Batches(Unpickled):
    """What Lightning's fetcher takes for its CombinedLoader. The real one keeps showing the user's loaders."""

    def __init__(self, combined: Any, datamodule: DataModuleState) -> None:
        self.combined = combined
        self._datamodule = datamodule
        self._patches = Patches()
        self.leaves = [leaf_for(loader, self._patches, datamodule) for loader in combined.flattened]
        self._fetcher: Any = None
        self._resume_at: Mapping[str, Any] | None = None
        self._before_fetch: Callable[[], dict[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self.combined)

    def __iter__(self) -> "Batches":
        with self.showing_leaves():
            iter(self.combined)
        position, self._resume_at = self._resume_at, None
        if position:
            vars(self.combined._iterator).update(position["mode"])
            for leaf, generators in zip(self.leaves, position["generators"], strict=True):
                leaf.generators.restore(generators)
        return self

    def __next__(self) -> Any:
        if self._looks_ahead and not self.leaves[0].dormant:
            self._before_fetch = self._mark()
        return next(self.combined)

    @property
    def _looks_ahead(self) -> bool:
        """Without a length, Lightning fetches one batch ahead. Our position is then from before that batch."""
        return self._fetcher.length is None and hasattr(self._fetcher, "batches")

    def feed(self, fetcher: Any) -> None:
        self._fetcher = fetcher
        fetcher._combined_loader = fetcher.iterator = self

    def reset(self) -> None:
        for leaf in self.leaves:
            leaf.close()
        self.combined.reset()

    def detach(self) -> None:
        self._patches.undo()

    def set_dormant(self, dormant: bool) -> None:
        for leaf in self.leaves:
            leaf.dormant = dormant

    def shape(self) -> dict[str, Any]:
        shape = {"number of loaders": len(self.leaves), "way of combining loaders": self.combined._mode}
        for index, leaf in enumerate(self.leaves):
            suffix = f" of loader {index}" if len(self.leaves) > 1 else ""
            shape.update({name + suffix: value for name, value in leaf.shape().items()})
        return shape

    def position(self) -> dict[str, Any]:
        holds_batch = self._looks_ahead and bool(self._fetcher.batches)
        mark = self._before_fetch if holds_batch and self._before_fetch else self._mark()
        return {**mark(), "fetched": self._fetcher.fetched, "done": self._fetcher.done, "length": self._fetcher.length}

    def resume(self, position: Mapping[str, Any]) -> None:
        for leaf, saved in zip(self.leaves, position["leaves"], strict=True):
            leaf.resume_at(saved)
        self._resume_at = position
        at_start = (leaf["start"].get("datamodule") for leaf in position["leaves"])
        with self._datamodule.rewound(next(filter(None, at_start), None)):
            iter(self._fetcher)
        self._fetcher.fetched, self._fetcher.done = position["fetched"], position["done"]

    def deal_anew(self, position: Mapping[str, Any]) -> int | None:
        """Goes on with just the samples not yet trained on, and tells how many batches of the epoch count as done.

        Where those samples cannot be told, the epoch starts over and the result is `None`.
        """
        is_single = len(self.leaves) == len(position["leaves"]) == 1
        dealt = self.leaves[0].deal_anew(position["leaves"][0]) if is_single else None
        if dealt is None:
            iter(self._fetcher)
            return None
        self.leaves[0].resume_at(dealt[0])
        iter(self._fetcher)
        length = self._fetcher.length
        # Under `limit_train_batches`, the same fraction of the epoch is done.
        by_fraction = position["fetched"] * length // (position["length"] or 1) if length < len(self.leaves[0]) else 0
        self._fetcher.fetched = done = max(length - dealt[1], by_fraction)
        self._fetcher.done = done >= length
        return int(done)

    def _mark(self) -> Callable[[], dict[str, Any]]:
        iterator = self.combined._iterator
        mode = {"_idx": iterator._idx}
        if hasattr(iterator, "_consumed"):
            mode["_consumed"] = list(iterator._consumed)
        generators = [leaf.generators.capture() for leaf in self.leaves]
        marks = [leaf.mark() for leaf in self.leaves]
        return lambda: {"mode": mode, "generators": generators, "leaves": [mark() for mark in marks]}

    @contextmanager
    def showing_leaves(self) -> Iterator[None]:
        loaders, self.combined._flattened = self.combined._flattened, self.leaves
        try:
            yield
        finally:
            self.combined._flattened = loaders
