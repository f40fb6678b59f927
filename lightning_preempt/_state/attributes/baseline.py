"""How the script's objects stood before training: a mark for each value, from which a change can be told.

A mark keeps no array alive, and puts no weak reference on a tensor, which would forbid torch to swap it.
"""

import array
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch

from lightning_preempt._state.attributes.backup import Contents
from lightning_preempt._state.attributes.scope import (
    ABSENT,
    TABLES_OF_MODULE,
    Key,
    Scope,
    searched_attributes,
    unwrapped,
)
from lightning_preempt._state.attributes.texts import is_text
from lightning_preempt._values.arrays import (
    SAMPLES,
    array_bytes,
    checksum,
    dense_parts,
    is_mapped,
    sample,
    size_in_bytes,
)
from lightning_preempt._values.digest import digest
from lightning_preempt._values.objects import contents_of
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import members, walk

_PROBES = 8
_VALUES_IN_PROBE = 32


@dataclass(slots=True, eq=False)
class Mark:
    """Stands for the value in one place. The value is unchanged while `summarize` gives the same `summary`."""

    kind: Kind
    cls: type
    address: int
    summarize: Callable[[Any], object]
    summary: Any
    length: int = 0
    members: "dict[Key, Mark] | None" = None  # If it is searched.
    target: Callable[[], Any] | None = None  # Of an object, a handle or a generator, for as long as it lives.
    anchors: list[Any] | None = None  # The items of a long list, if they are light. No other can take their addresses.
    original: Contents | None = None  # Only during a resume.
    # What has happened in this place since:
    after_start: "Mark | None" = None  # If the start of training set another value.
    has_changed: bool = False  # Then it counts as changed even when it is back at its mark.
    latch: object = ABSENT  # What the first step has set.
    was_latch: bool = False  # In the checkpoint that this process has resumed.

    @property
    def is_weight(self) -> bool:
        return self.summarize is _form_of_weight

    def is_same(self, value: object) -> bool:
        return self.target() is value if self.target else id(value) == self.address and type(value) is self.cls

    def matches(self, value: Any) -> bool:
        """Leaves aside what lies within a searched object or dict, which is followed by itself."""
        try:
            if self.target:
                return self.target() is unwrapped(value) is not None
            if not self.summarize(value) == self.summary:  # noqa: SIM201  # The script's classes may lack `!=`.
                return False
            if self.members and self.kind is Kind.SEQUENCE:
                return all(map(Mark.matches, self.members.values(), value))
        except Exception:
            return False
        return True

    def replaced_value(self, now: object) -> object:
        """The one that was here before `now`, as far as that is known."""
        if self.kind is Kind.ATOM:
            return self.summary[1]
        return self.original.value if self.original else now

    def starting_value(self, now: object) -> object:
        """Likewise, and with the contents that it had then."""
        if self.original is None:
            return self.replaced_value(now)
        if self.kind is not Kind.OBJECT:
            for member in (self.members or {}).values():
                member.starting_value(None)
        return self.original.put_back()


class Attributes(dict[Key, Mark]):
    """The marks within one object. All paths to it share them."""

    target: Callable[[], Any]


class Baseline:
    """The marks of one process's objects, each made when the object is first met."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.after_start = False
        self.is_in_first_step = True  # Of this process.
        self.is_resumed = False
        self.starting_texts: list[object] = []  # Only during a resume.
        self._with_originals: list[Mark] | None = None
        self._roots: dict[str, Mark] = {}
        self._objects = weakref.WeakValueDictionary[int, Attributes]()

    def begin_resume(self) -> None:
        """A resume rewinds, so from here to its end each new mark also holds its value."""
        self.is_resumed = True
        self._with_originals = []

    def end_resume(self) -> None:
        for mark in self._with_originals or ():
            mark.original = None
        self._with_originals = None
        self.starting_texts = []

    def root(self, name: str, thing: object) -> Mark:
        """An object that becomes a root, as a loader does, has its own attributes marked anew."""
        if name not in self._roots or not self._roots[name].matches(thing):
            is_new = not any(each.matches(thing) for each in self._roots.values())
            self._roots[name] = self.mark(thing, again=is_new)
        return self._roots[name]

    def mark(self, value: object, *, again: bool = False) -> Mark:
        """Searches breadth first, so that what lies nearest is found whatever the bounds cut off."""
        bounds = self.scope.bounds
        self._values_left = bounds.values
        self._items_left = 2 * bounds.items
        self._bytes_left = {False: bounds.read_bytes, True: bounds.kept_bytes * bounds.reads_large_arrays}
        self._queue = deque[tuple[Attributes, object, int]]()
        known = self.attributes_of(value)
        if again and known is not None:
            self._queue.append((known, value, 1))
        mark = self._mark(value, 0)
        while self._queue:
            attributes, thing, depth = self._queue.popleft()
            elsewhere = self.scope.attributes_saved_elsewhere(thing) or ()
            for name, held in searched_attributes(thing, self.scope.ignored).items():
                if name not in elsewhere:
                    attributes[name] = self._mark(held, depth - (name == "_modules"), is_table=name in TABLES_OF_MODULE)
        return mark

    def attributes_of(self, thing: object) -> Attributes | None:
        found = self._objects.get(id(thing))
        return found if found is not None and found.target() is thing else None

    def is_followed(self, value: object) -> bool:
        """Whether it has a state of its own, apart from the places that hold it."""
        scope = self.scope
        return self.attributes_of(value) is not None or scope.is_weight(value) or scope.is_saved_elsewhere(value)

    def _mark(self, value: Any, depth: int, *, is_table: bool = False) -> Mark:
        self._values_left -= 1
        try:
            kind = kind_of(value)
            if kind is Kind.ATOM:
                if self._with_originals is not None and is_text(value):
                    self.starting_texts.append(value)
                return mark_of_atom(value)
            if self.scope.is_weight(value):
                return _new(Kind.HANDLE, value, _is_tensor if torch.nn.parameter.is_lazy(value) else _form_of_weight)
            mark = self._mark_of_kind(value, kind, depth, is_table)
            if self._with_originals is not None:
                self._with_originals.append(mark)
                is_copied = mark.kind is not Kind.OBJECT and mark.summarize not in (_sample, _form)
                mark.original = Contents(value, mark.kind if is_copied else Kind.HANDLE, self.scope.bounds.array_bytes)
            return mark
        except Exception:  # Such as a dead proxy, or a list that another thread is changing.
            return _new(Kind.HANDLE, value, _identity)

    def _mark_of_kind(self, value: Any, kind: Kind, depth: int, is_table: bool) -> Mark:
        scope = self.scope
        if kind is Kind.GENERATOR:
            return _new(kind, value, _identity, target=lambda: value)
        if kind is Kind.ARRAY:
            return self._mark_of_array(value)
        value = unwrapped(value)
        attributes = self.attributes_of(value)
        is_beyond = attributes is None and (depth > scope.bounds.depth or self._values_left < 0)
        if kind is Kind.HANDLE or is_beyond or scope.is_saved_elsewhere(value):
            return _new(Kind.HANDLE, value, _identity, target=_weakly(value))
        if kind is not Kind.OBJECT:
            return self._mark_of_container(value, kind, depth, is_table)
        if attributes is None:
            attributes = Attributes()
            # A bound method lives only in its place.
            attributes.target = (not isinstance(value, MethodType) and _weakly(value)) or (lambda: value)
            self._objects[id(value)] = attributes
            self._queue.append((attributes, value, depth + 1))
        return _new(kind, value, _identity, target=attributes.target, members=attributes)

    def _mark_of_array(self, value: Any) -> Mark:
        bounds = self.scope.bounds
        size = size_in_bytes(value)
        if is_mapped(value) or not (bounds.reads_large_arrays or getattr(value, "is_cpu", True)):
            return _new(Kind.ARRAY, value, _form)
        is_large = size > bounds.array_bytes
        is_constant = isinstance(value, np.ndarray) and not value.flags.writeable
        if size <= self._bytes_left[is_large] and not (is_large and is_constant):
            self._bytes_left[is_large] -= size
            return _new(Kind.ARRAY, value, _whole)
        return _new(Kind.ARRAY, value, _sample if bounds.reads_large_arrays and not is_constant else _form)

    def _mark_of_container(self, value: Any, kind: Kind, depth: int, is_table: bool) -> Mark:
        bounds = self.scope.bounds
        length = len(value)
        if is_table or is_searchable(value, bounds.width):
            within = {key: self._mark(held, depth + (not is_table)) for key, held in members(value, kind)}
            return _new(kind, value, _identity if kind is Kind.MAPPING else _length, length=length, members=within)
        if length > min(bounds.items, self._items_left):
            return _new(kind, value, _sampled_addresses, length=length)
        self._items_left -= length
        if length * _bytes_per_item(value, kind) > bounds.array_bytes:
            return _new(kind, value, _addresses_and_probes, length=length)
        return _new(kind, value, _addresses, length=length, anchors=contents_of(value))


def mark_of_atom(value: object) -> Mark:
    return Mark(Kind.ATOM, type(value), id(value), _with_class, (type(value), value))


def is_searchable(container: Any, width: int) -> bool:
    """Then each key is followed by itself, so that a constant beside a counter is not put back."""
    if len(container) > width or isinstance(container, set | frozenset):
        return False
    return not isinstance(container, dict) or all(type(key) in (str, int) for key in list(dict.keys(container)))


def starting_indices(mark: Mark, items: list[Any]) -> dict[int, int]:
    """For the items that the marked list held already: their indices then, by their ids."""
    if mark.kind is not Kind.SEQUENCE:
        return {}
    if mark.members is not None:
        known = {member.address: (index, member) for index, member in enumerate(mark.members.values())}
        found = ((item, *known[id(item)]) for item in items if id(item) in known)
        return {id(item): index for item, index, member in found if _is_untouched(member, item)}
    if mark.anchors is not None:
        return {id(item): index for index, item in enumerate(mark.anchors)}
    if mark.summarize is not _addresses_and_probes:
        return {}
    # New items may lie at the addresses of freed ones. So all addresses must be known, and some items the same.
    _, addresses, probes = mark.summary
    indices = {address: index for index, address in enumerate(addresses)}
    present = {id(item): item for item in items}
    checks = [_probe(present[address]) == probe for address, probe in probes if address in present]
    return indices if present.keys() <= indices.keys() and checks and all(checks) else {}


def _is_untouched(mark: Mark, value: Any) -> bool:
    if not mark.matches(value):
        return False
    if mark.members is None or mark.kind is Kind.OBJECT:
        return True
    within = dict(members(value, mark.kind))
    return list(within) == list(mark.members) and all(map(_is_untouched, mark.members.values(), within.values()))


def _new(kind: Kind, value: object, summarize: Callable[[Any], object], **fields: Any) -> Mark:
    return Mark(kind, type(value), id(value), summarize, summarize(value), **fields)


def _weakly(value: object) -> Callable[[], Any] | None:
    cls = type(value)
    return weakref.ref(value) if cls.__weakrefoffset__ and not issubclass(cls, torch.Tensor) else None


def _bytes_per_item(container: Any, kind: Kind) -> float:
    probes = [held for _, held in members(container, kind, _PROBES)]
    size = 0
    for probe in probes:
        within = walk(probe, lambda path, held, kind: members(held, kind, _PROBES))
        for _, held, kind_within in itertools.islice(within, _VALUES_IN_PROBE):
            size += size_in_bytes(held) if kind_within is Kind.ARRAY else len(held) if type(held) is bytes else 0
    return size / max(len(probes), 1)


# The ways to summarize a value.


def _with_class(value: object) -> object:
    return type(value), value


def _identity(value: object) -> object:
    return type(value), id(value)


def _is_tensor(value: object) -> object:
    return isinstance(value, torch.Tensor)


def _form_of_weight(tensor: object) -> object:
    """Its contents are in the state_dict. Under ZeRO stage 3, a parameter is empty except while it is used."""
    if not isinstance(tensor, torch.Tensor):
        return None
    is_parameter = isinstance(tensor, torch.nn.Parameter)  # Its dtype belongs to the precision that the script has set.
    return tuple(getattr(tensor, "ds_shape", tensor.shape)), None if is_parameter else tensor.dtype


def _form(value: Any) -> object:
    return id(value), [(part.dtype, tuple(part.shape)) for part in dense_parts(value)]


def _whole(value: Any) -> object:
    return [(part.dtype, tuple(part.shape), checksum(part)) for part in dense_parts(value)]


def _sample(value: Any) -> object:
    return [(part.dtype, tuple(part.shape), array_bytes(sample(part))) for part in dense_parts(value)]


def _length(container: Any) -> object:
    return type(container), len(container)


def _addresses(container: Any) -> tuple[type, "array.array[int]"]:
    items: Any = contents_of(container)
    return type(container), array.array("Q", map(id, items))


def _addresses_and_probes(container: Any) -> object:
    probes = members(container, kind_of(container), _PROBES)
    return *_addresses(container), [(id(held), _probe(held)) for _, held in probes]


def _sampled_addresses(container: Any) -> object:
    return _length(container), [id(held) for _, held in members(container, kind_of(container), SAMPLES)]


def _probe(item: object) -> int:
    return digest(item, sampled=True, most=_VALUES_IN_PROBE)
