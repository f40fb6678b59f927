"""The places that hold values, and which of them differ from their baseline."""

import inspect
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from lightning_preempt._state.attributes.baseline import Attributes, Baseline, Mark, is_searchable, mark_of_atom
from lightning_preempt._state.attributes.scope import (
    ABSENT,
    STRUCTURE,
    TABLES_OF_MODULE,
    Key,
    Path,
    searched_attributes,
    spelled,
)
from lightning_preempt._values.objects import attributes_of, set_attribute
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import members


class Place(NamedTuple):
    """Where a value lies: in an attribute of an object, or under a key of a dict."""

    path: Path
    owner: Path  # Of the nearest object.
    holder: Any
    marks: dict[Key, Mark]  # Of all the holder's places.

    @property
    def mark(self) -> Mark:
        """The first that this place had."""
        if self.path[-1] not in self.marks:
            self.marks[self.path[-1]] = mark_of_atom(ABSENT)
        return self.marks[self.path[-1]]

    def mark_at(self, after_start: bool) -> Mark:
        return _mark_at(self.mark, after_start)

    @property
    def began_as(self) -> object:
        """The starting value, if it was immutable, and otherwise its mark. A class attribute counts as one."""
        mark = self.mark_at(after_start=True)
        if mark.kind is not Kind.ATOM:
            return mark
        if mark.summary[1] is ABSENT and self.is_attribute:
            return inspect.getattr_static(type(self.holder), str(self.path[-1]), ABSENT)
        return mark.summary[1]

    @property
    def key(self) -> tuple[int, Key]:
        """The same by whichever path the place was reached."""
        return id(self.holder), self.path[-1]

    @property
    def is_attribute(self) -> bool:
        return not isinstance(self.holder, dict)

    @property
    def is_structure(self) -> bool:
        return self.path[len(self.owner)] in STRUCTURE

    @property
    def is_in_layer(self) -> bool:
        is_of_helper_module = len(self.owner) > 1 and isinstance(self.holder, torch.nn.Module)
        return is_of_helper_module or "_modules" in self.path

    @property
    def is_data(self) -> bool:
        return str(self.path[0]).partition(".")[0].endswith("_dataloader")

    @property
    def attribute(self) -> str:
        return spelled(self.path[: len(self.owner) + 1 + self.is_structure])

    def get(self) -> Any:
        return _member(self.holder, self.path[-1])

    def set(self, value: object) -> None:
        key = self.path[-1]
        if value is ABSENT:
            held: dict[Any, object] = attributes_of(self.holder) if self.is_attribute else self.holder
            held.pop(key, None)
        elif self.is_attribute:
            set_attribute(self.holder, str(key), value)
        else:
            self.holder[key] = value


class Comparison:
    """One pass from `roots` along the baseline's paths."""

    def __init__(self, baseline: Baseline, roots: Mapping[str, object], after_start: bool) -> None:
        self.changed: list[Place] = []
        self.caches: list[Place] = []  # Dicts and sets within a dataset that have only grown.
        self.handles: list[Place] = []  # Unchanged as far as can be seen.
        self.classes: set[type] = set()
        self.generators: dict[Path, object] = {}
        self.paths: dict[int, Path] = {id(thing): (name,) for name, thing in reversed(list(roots.items()))}
        self._scope = baseline.scope
        self._after_start = after_start
        self._seen = {*self._scope.fence, *self.paths}
        self._queue = deque[tuple[Path, Attributes]]()
        for name, thing in roots.items():
            attributes = baseline.root(name, thing).members
            if isinstance(attributes, Attributes) and self.paths[id(thing)] == (name,):
                self._queue.append(((name,), attributes))
            while self._queue:
                self._compare_object(*self._queue.popleft())

    def _compare_object(self, path: Path, attributes: Attributes) -> None:
        thing = attributes.target()
        elsewhere = self._scope.attributes_saved_elsewhere(thing)
        if thing is not None and elsewhere is not None:
            self.classes.add(type(thing))
            self._is_in_dataset = Dataset in type(thing).__mro__ or str(path[-1]).rpartition(".")[2] == "dataset"
            self._compare(path, path, thing, searched_attributes(thing, self._scope.ignored), attributes, elsewhere)

    def _compare(
        self,
        path: Path,
        owner: Path,
        holder: object,
        live: Mapping[Key, object],
        marks: dict[Key, Mark],
        elsewhere: Collection[Key] = (),
    ) -> None:
        for key, first in marks.items():
            mark = _mark_at(first, self._after_start)
            value = live.get(key, ABSENT)
            if key in elsewhere or (not first.has_changed and _is_plainly_unchanged(mark, value)):
                continue
            if mark.is_weight and not first.has_changed and mark.matches(value):
                self.paths.setdefault(id(value), (*path, key))
                continue
            place = Place((*path, key), owner, holder, marks)
            if self._is_in_dataset and not first.has_changed and self._is_cache(place, mark, value):
                self.caches.append(place)
                value = ABSENT
            elif first.has_changed or not mark.matches(value) or self._is_one_value(place, mark, value):
                self.changed.append(place)
                value = ABSENT
            elif mark.kind is Kind.HANDLE:
                self.handles.append(place)
            self._follow(place.path, owner, mark, value)
        added = (key for key in live if key not in marks and key not in elsewhere)
        self.changed += [Place((*path, key), owner, holder, marks) for key in added]

    def _follow(self, path: Path, owner: Path, mark: Mark, value: Any) -> None:
        """Within a container that has changed as a whole, `value` is absent, and only its objects are followed."""
        target = mark.target() if mark.target else ABSENT
        if isinstance(mark.members, Attributes):
            if target is not None and id(target) not in self._seen:
                self._seen.add(id(target))
                self.paths[id(target)] = path
                self._queue.append((path, mark.members))
        elif mark.members is not None:
            within = {} if value is ABSENT else dict(members(value, mark.kind))
            if mark.kind is Kind.MAPPING and value is not ABSENT:
                self._compare(path, owner, value, within, mark.members)
                return
            for key, member in mark.members.items():
                self._follow((*path, key), owner, _mark_at(member, self._after_start), within.get(key, ABSENT))
        elif mark.kind in (Kind.GENERATOR, Kind.HANDLE):
            found = value if target is ABSENT else target
            if found is not None and found is not ABSENT:
                self.paths.setdefault(id(found), path)
            if mark.kind is Kind.GENERATOR:
                self.generators[path] = found

    def _is_one_value(self, place: Place, mark: Mark, value: Any) -> bool:
        """Of a dict whose keys were followed one by one. It has outgrown that, or they are in another order."""
        if mark.kind is not Kind.MAPPING or mark.members is None or place.path[-1] in TABLES_OF_MODULE:
            return False
        if not is_searchable(value, self._scope.bounds.width):
            return True
        # Only the keys that it began with: after a resume, one that was left out comes in later than it did.
        began_with = [key for key, member in mark.members.items() if member.cls is not type(ABSENT)]
        positions = {key: at for at, key in enumerate(began_with)}
        order = [positions[key] for key, _ in members(value, Kind.MAPPING) if key in positions]
        return order != sorted(order) and not place.is_structure

    def _is_cache(self, place: Place, mark: Mark, value: Any) -> bool:
        if not (issubclass(mark.cls, dict | set) and mark.is_same(value) and len(value) > mark.length):
            return False
        if isinstance(value, dict):
            first = members(value, Kind.MAPPING, mark.length + 1)
            if kind_of(first[-1][1]) is Kind.GENERATOR:
                return False
            if not all(member.matches(dict.get(value, key, ABSENT)) for key, member in (mark.members or {}).items()):
                return False
        return not self._scope.is_included(place.path)


class Found(NamedTuple):
    """What a stored path leads to in this process."""

    mark: Mark
    value: Any
    owner: Path


def find(baseline: Baseline, roots: Mapping[str, object], path: Sequence[Key], after_start: bool) -> Found | None:
    name = str(path[0])
    if name not in roots:
        return None
    found = Found(baseline.root(name, roots[name]), roots[name], (name,))
    for length, key in enumerate(path[1:], 2):
        first = (found.mark.members or {}).get(key)
        if first is None or _is_address(key):
            return None
        mark = _mark_at(first, after_start)
        value = mark.target() if mark.target else _member(found.value, key)
        found = Found(mark, value, tuple(path[:length]) if mark.kind is Kind.OBJECT else found.owner)
    return found


def find_place(baseline: Baseline, roots: Mapping[str, object], path: Sequence[Key], after_start: bool) -> Place | None:
    """`None` if this script has no such object."""
    found = find(baseline, roots, path[:-1], after_start)
    if found is None or found.mark.members is None or found.mark.kind is Kind.SEQUENCE:
        return None
    if kind_of(found.value) is not found.mark.kind:
        return None
    return Place(tuple(path), found.owner, found.value, found.mark.members)


def _mark_at(first: Mark, after_start: bool) -> Mark:
    return first.after_start or first if after_start else first


def _is_plainly_unchanged(mark: Mark, value: Any) -> bool:
    """Most values are the very number that they were, or a module's empty table."""
    if mark.kind is Kind.ATOM:
        return value is mark.summary[1]
    return mark.kind is not Kind.OBJECT and mark.members == {} and mark.is_same(value) and not len(value)


def _is_address(key: Key) -> bool:
    """Whether it looks like an `id()`. In another process, that may stand for another object."""
    return type(key) is int and 1 << 44 <= key < 1 << 48 and key % 16 == 0


def _member(holder: object, key: Key) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, ABSENT)
    if isinstance(holder, list | tuple | deque):
        return holder[key] if isinstance(key, int) and key < len(holder) else ABSENT
    return attributes_of(holder).get(str(key), ABSENT)
