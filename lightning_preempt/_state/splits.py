"""Keeps a script that splits its data anew at each launch from training on what it held out before."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import Subset, SubsetRandomSampler

from lightning_preempt._state.attributes.scope import Scope, searched_attributes, spelled
from lightning_preempt._state.description import length
from lightning_preempt._values.arrays import is_array, is_mapped, overwrite, spread
from lightning_preempt._values.digest import digest
from lightning_preempt._values.types import Kind
from lightning_preempt._values.walk import Members, Path, members, walk

_MAX_DEPTH = 10
_MAX_VALUES = 20_000
_SAMPLED_ROWS = 64
_MAX_ROWS = 1_000_000  # That are searched for the sampled ones.


class SavedPart(TypedDict):
    """One `Subset`, or the sampler of one."""

    indices: torch.Tensor
    of: int | None  # The length of the whole.


class Splits:
    """The subsets that the script has made before `fit`, by their paths."""

    def __init__(self, roots: Mapping[str, object], scope: Scope) -> None:
        self._holders: dict[str, Any] = {}
        self.parts: dict[str, SavedPart] = {}
        for name, value in _reachable(roots, scope):
            if isinstance(value, Subset | SubsetRandomSampler) and not isinstance(value.indices, range):
                with suppress(TypeError, ValueError, RuntimeError, AttributeError):
                    indices = _as_tensor(value.indices)
                    self.parts[name] = {"indices": indices, "of": length(getattr(value, "dataset", None))}
                    self._holders[name] = value

    def changed(self, saved: Mapping[str, SavedPart]) -> list[str]:
        """Of another dataset, the same indices would mean nothing."""
        alike = (name for name, part in self.parts.items() if name in saved and saved[name]["of"] == part["of"])
        return [name for name in alike if not torch.equal(saved[name]["indices"], self.parts[name]["indices"])]

    def put_back(self, saved: Mapping[str, SavedPart]) -> tuple[list[str], list[str]]:
        """Returns the parts that it has put back, and those that would leak."""
        by_whole = defaultdict(list)
        for name in self.changed(saved):
            by_whole[saved[name]["of"]].append(name)
        put_back: list[str] = []
        leaking: list[str] = []
        for names in by_whole.values():
            before = [saved[name]["indices"] for name in names]
            now = [self.parts[name]["indices"] for name in names]
            if list(map(len, before)) != list(map(len, now)):  # Then the user has edited it.
                leaking += self._holding_trained(names, saved)
            elif torch.equal(torch.cat(before).unique(), torch.cat(now).unique()):
                put_back += names
            else:  # The rest lies in a part that is out of our reach.
                leaking += names
        for name in () if leaking else put_back:
            _set_indices(self._holders[name], saved[name]["indices"])
            self.parts[name] = saved[name]
        return put_back, leaking

    def _holding_trained(self, names: list[str], saved: Mapping[str, SavedPart]) -> list[str]:
        trained = [saved[name]["indices"] for name in names if "train" in name]

        def overlaps(part: SavedPart) -> bool:
            return any(torch.isin(part["indices"], each).any() for each in trained)

        return [
            name for name in names if "train" not in name and overlaps(self.parts[name]) and not overlaps(saved[name])
        ]


def sample_rows(datasets: Mapping[str, object], scope: Scope) -> dict[str, list[int]]:
    """For a split that is no `Subset` of the script's, such as a slice of a shuffled array: digests of a few rows."""
    found = {}
    for name, column in _columns(datasets, scope):
        rows = [_digest_of_row(column[index]) for index in _sampled(column)]
        if len(set(rows)) == len(rows):  # Unlike a column of labels.
            found[name] = [len(column), *rows]
    return found


def split_otherwise(saved: Mapping[str, list[int]], datasets: Mapping[str, object], scope: Scope) -> list[str]:
    """The columns in which some of the sampled rows have moved and others are gone. New data has none of them."""
    found = []
    for name, column in _columns(datasets, scope):
        size, *rows = saved.get(name, [None])
        if size != len(column) or len(column) > _MAX_ROWS:
            continue
        displaced = {
            row for row, index in zip(rows, _sampled(column), strict=True) if _digest_of_row(column[index]) != row
        }
        moved = displaced.intersection(map(_digest_of_row, column)) if displaced else set()
        if len(moved) >= max(2, len(rows) / 10) and moved != displaced:
            found.append(name)
    return found


def _columns(datasets: Mapping[str, object], scope: Scope) -> Iterator[tuple[str, Any]]:
    """The first few lists and arrays with one entry for each sample."""
    for root, dataset in datasets.items():
        size = length(dataset)
        candidates = _reachable({root: dataset}, scope) if size else ()
        columns = (
            (name, value)
            for name, value in candidates
            if (type(value) in (list, tuple) or (is_array(value) and value.ndim and not is_mapped(value)))
            and len(value) == size
        )
        yield from itertools.islice(columns, 3)


def _sampled(column: Any) -> list[int]:
    indices: list[int] = spread(len(column), min(len(column), _SAMPLED_ROWS)).tolist()
    return indices


def _digest_of_row(row: Any) -> int:
    """A file counts by its folder and its name, since the mount may move."""
    parts = row if type(row) is tuple else (row,)
    plain = [os.fspath(each).split(os.sep)[-2:] if isinstance(each, str | os.PathLike) else each for each in parts]
    return digest(plain, sampled=True, most=32) >> 1


def _reachable(roots: Mapping[str, object], scope: Scope) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()

    def enter(path: Path, value: Any, kind: Kind) -> Members:
        if len(path) > _MAX_DEPTH or (path and scope.is_excluded(path)):
            return ()
        with suppress(RuntimeError):  # Another thread is changing it.
            if kind is Kind.OBJECT:
                within = list(searched_attributes(value, scope.ignored).items())
            else:
                is_short = kind in (Kind.MAPPING, Kind.SEQUENCE) and len(value) <= scope.bounds.width
                within = list(members(value, kind)) if is_short else []
            fresh = [(key, held) for key, held in within if id(held) not in seen and key != "_modules"]
            seen.update(id(held) for _, held in fresh)
            return fresh
        return ()

    top = dict(roots)
    for path, value, kind in itertools.islice(walk(top, enter), 1, _MAX_VALUES):
        if kind is not Kind.ATOM and not scope.is_excluded(path):
            yield spelled(path), value


def _as_tensor(indices: Any) -> torch.Tensor:
    found = indices.cpu() if isinstance(indices, torch.Tensor) else torch.from_numpy(np.array(indices))
    if found.is_floating_point() or found.dtype == torch.bool or found.dim() != 1:
        raise TypeError
    return found.to(torch.int32 if found.max() < 1 << 31 else torch.int64, copy=True)


def _set_indices(holder: Any, indices: torch.Tensor) -> None:
    """In place where that can be done, since the script may make further subsets from the same list."""
    live = holder.indices
    if type(live) is list:
        live[:] = indices.tolist()
    elif isinstance(live, torch.Tensor):
        overwrite(live, indices.to(live.dtype))
    elif isinstance(live, np.ndarray) and live.flags.writeable:
        live[:] = indices.numpy()
    else:
        holder.indices = indices.tolist()
