"""Compares live objects with their baseline."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lightning_preempt._io.objects import attributes_of, set_attribute
from lightning_preempt._state.attributes.baseline import (
    AtomMark,
    Baseline,
    GeneratorMark,
    MappingMark,
    Mark,
    ObjectMark,
    Slot,
    items_of,
)
from lightning_preempt._state.attributes.kinds import (
    ABSENT,
    STRUCTURE,
    Key,
    Path,
    is_running_iterator,
    searched_attributes,
    spelled,
)


class Place(NamedTuple):
    """Where a value lies: in an attribute of an object, or under a key of a dict."""

    path: Path
    owner: Path  # Of the nearest object, which comes back whole or not at all.
    holder: Any
    slots: dict[Key, Slot]

    @property
    def slot(self) -> Slot:
        return self.slots.setdefault(self.path[-1], Slot(AtomMark(ABSENT)))

    @property
    def key(self) -> tuple[int, Key]:
        """The same by whichever path the place was reached."""
        return id(self.holder), self.path[-1]

    @property
    def is_structure(self) -> bool:
        return self.path[len(self.owner)] in STRUCTURE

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
            members: dict[Any, object] = self.holder if isinstance(self.holder, dict) else attributes_of(self.holder)
            members.pop(key, None)
        elif isinstance(self.holder, dict):
            self.holder[key] = value
        else:
            set_attribute(self.holder, str(key), value)


class Comparison:
    """One walk from `roots` along the baseline's paths. It stops at the objects whose ids are in `elsewhere`."""

    def __init__(
        self, baseline: Baseline, roots: Mapping[str, object], elsewhere: Collection[int], after_start: bool
    ) -> None:
        self.changed: list[Place] = []
        self.iterators: list[Place] = []  # Unchanged as far as can be seen.
        self.generators: dict[Path, object] = {}
        self.paths: dict[int, Path] = {}  # Of objects, weights and opaque values, by id.
        self._after_start, self._seen = after_start, set[int]()
        self._queue = deque[tuple[Path, ObjectMark]]()
        marks = {name: baseline.root(name, thing) for name, thing in roots.items()}
        self.paths.update({id(thing): (name,) for name, thing in reversed(list(roots.items()))})
        self._elsewhere = {*elsewhere, *self.paths}
        for name, mark in marks.items():
            if isinstance(mark, ObjectMark) and self.paths.get(mark.id) == (name,):
                self._queue.append(((name,), mark))
            while self._queue:
                path, owner = self._queue.popleft()
                if (thing := owner.target()) is not None:
                    self._compare(path, path, thing, searched_attributes(thing, baseline.ignored), owner.slots)

    def _compare(
        self, path: Path, owner: Path, holder: object, live: Mapping[Key, object], slots: dict[Key, Slot]
    ) -> None:
        for key, slot in slots.items():
            mark, value = slot.mark(self._after_start), live.get(key, ABSENT)
            if type(mark) is AtomMark and value is mark.value and not slot.is_sticky:
                continue  # Most are like this.
            if slot.is_sticky or not mark.matches(value):
                self.changed.append(Place((*path, key), owner, holder, slots))
                value = ABSENT
            elif type(mark) is Mark and is_running_iterator(value):
                self.iterators.append(Place((*path, key), owner, holder, slots))
            self._follow((*path, key), owner, mark, value)
        self.changed += [Place((*path, key), owner, holder, slots) for key in live if key not in slots]

    def _follow(self, path: Path, owner: Path, mark: Mark, value: Any) -> None:
        """Within a container that has changed as a whole, `value` is absent, and only its objects are followed."""
        if isinstance(mark, ObjectMark):
            if mark.id not in self._elsewhere and id(mark) not in self._seen and mark.target() is not None:
                self._seen.add(id(mark))
                self.paths[mark.id] = path
                self._queue.append((path, mark))
        elif isinstance(mark, GeneratorMark):
            self.generators[path] = mark.target()
            self.paths.setdefault(mark.id, path)
        elif isinstance(mark, MappingMark) and value is not ABSENT:
            if mark.slots or value:
                self._compare(path, owner, value, dict(dict.items(value)), mark.slots)
        elif mark.slots is not None:
            items = [ABSENT] * len(mark.slots) if value is ABSENT else items_of(value)
            for (key, slot), item in zip(mark.slots.items(), items, strict=True):
                self._follow((*path, key), owner, slot.mark(self._after_start), item)
        elif mark.can_be_referred_to and mark.target() is not None:
            self.paths.setdefault(mark.id, path)


def find_mark(
    baseline: Baseline, roots: Mapping[str, object], path: Path, after_start: bool
) -> tuple[Mark | None, Any, int]:
    """The mark at `path`, the live value there, and the length of the path to the nearest object."""
    if path[0] not in roots:
        return None, ABSENT, 0
    live = roots[str(path[0])]
    mark, owner = baseline.root(str(path[0]), live), 1
    for length, key in enumerate(path[1:], 2):
        if _is_address(key) or not (slot := (mark.slots or {}).get(key)):
            return None, ABSENT, 0
        mark = slot.mark(after_start)
        live, owner = (mark.target(), length) if isinstance(mark, ObjectMark) else (_member(live, key), owner)
    return mark, live, owner


def find_place(baseline: Baseline, roots: Mapping[str, object], path: Path, after_start: bool) -> Place | None:
    """`None` if this script has no such object."""
    mark, holder, owner = find_mark(baseline, roots, path[:-1], after_start)
    if (isinstance(mark, ObjectMark) and holder is not None) or (
        isinstance(mark, MappingMark) and isinstance(holder, dict)
    ):
        return Place(path, path[:owner], holder, mark.slots)
    return None


def _is_address(key: Key) -> bool:
    """Whether it looks like an `id()`. In another process, that may stand for another object."""
    return type(key) is int and 1 << 44 <= key < 1 << 48 and key % 16 == 0


def _member(holder: object, key: Key) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, ABSENT)
    if isinstance(holder, list | tuple | deque):
        return holder[key] if isinstance(key, int) and key < len(holder) else ABSENT
    return attributes_of(holder).get(str(key), ABSENT)
