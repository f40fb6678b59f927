"""How the script's objects stood before training: a mark for each value, from which a change can be told."""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sized
from types import MethodType
from typing import Any

import numpy as np
import torch

from lightning_preempt._io import dtensors
from lightning_preempt._io.objects import contents_of, set_contents
from lightning_preempt._state import digest, generators
from lightning_preempt._state.attributes.kinds import ABSENT, Bounds, Key, Kind, kind_of, searched_attributes, unwrapped


class Mark:
    """Stands for one value. This kind knows it by identity alone, and does not keep it alive."""

    slots: "dict[Key, Slot] | None" = None  # Of the values within it, if it is searched.
    can_be_referred_to = True  # By its path, from a value that training has made.

    def __init__(self, value: object) -> None:
        self.id, self.cls = id(value), type(value)
        try:
            self.target: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            self.target = _gone

    def is_same(self, value: object) -> bool:
        return self.target() is value if self.target is not _gone else (id(value), type(value)) == (self.id, self.cls)

    def matches(self, value: Any) -> bool:
        """Leaves aside what lies within a searched object or dict."""
        return self.is_same(value)

    def original(self, now: object) -> object:
        """The value as it was, as far as that is known, to take the place of `now`."""
        return now if (target := self.target()) is None else target


class Slot:
    """One attribute, key or index."""

    __slots__ = ("after_start", "initial", "is_sticky")

    def __init__(self, mark: Mark) -> None:
        self.initial = mark
        self.after_start: Mark | None = None  # Where `on_train_start` set another value.
        self.is_sticky = False  # It counts as changed even when it is back at its mark.

    def mark(self, after_start: bool) -> Mark:
        return self.after_start or self.initial if after_start else self.initial


class AtomMark(Mark):
    """An immutable value."""

    can_be_referred_to = False

    def __init__(self, value: object) -> None:
        self.value = value

    def is_same(self, value: object) -> bool:
        return value is self.value or (type(value) is type(self.value) and bool(value == self.value))

    def original(self, now: object) -> object:
        return self.value


class GeneratorMark(Mark):
    """A generator. Its state is always stored, so only its identity is compared."""

    def __init__(self, value: object) -> None:
        super().__init__(value)
        self.target, self._state = lambda: value, generators.get_state(value)

    def original(self, now: object) -> object:
        generators.set_state(self.target(), self._state)
        return self.target()


class WeightMark(Mark):
    """A parameter or buffer whose contents are in the state_dict. Only its shape is ours to follow."""

    def __init__(self, value: torch.Tensor) -> None:
        super().__init__(value)
        self._shape = _shape(value)

    def matches(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and self._shape in (None, _shape(value))

    def original(self, now: object) -> object:
        return now


class ArrayMark(Mark):
    """Any other tensor or array: a copy if it is small, and otherwise a sample."""

    can_be_referred_to = False

    def __init__(self, value: Any, is_copied: bool, is_sampled: bool) -> None:
        super().__init__(value)
        self._form, self._is_sampled = (value.dtype, tuple(value.shape)), is_sampled
        self._bytes = digest.array_bytes(value) if is_copied else None
        self._trace = None if is_copied else self._trace_of(value)

    def matches(self, value: Any) -> bool:
        if not digest.is_array(value) or (value.dtype, tuple(value.shape)) != self._form:
            return False
        return self._trace_of(value) == self._trace if self._bytes is None else digest.array_bytes(value) == self._bytes

    def original(self, now: object) -> object:
        if (array := self.target()) is not None and self._bytes and (array.dtype, tuple(array.shape)) == self._form:
            if isinstance(array, torch.Tensor):
                local = dtensors.local(array).data
                local.copy_(torch.frombuffer(bytearray(self._bytes), dtype=array.dtype).view(local.shape))
            elif array.flags.writeable:
                array[...] = np.frombuffer(self._bytes, array.dtype).reshape(array.shape)
        return super().original(now)

    def _trace_of(self, value: Any) -> object:
        is_constant = not isinstance(value, torch.Tensor) and not value.flags.writeable  # And may lie on a slow disk.
        return digest.array_bytes(digest.sample(value)) if self._is_sampled and not is_constant else id(value)


class ObjectMark(Mark):
    """An object that is searched. All paths to it share one mark."""

    slots: dict[Key, Slot]

    def __init__(self, value: object) -> None:
        super().__init__(value)
        self.slots = {}
        if self.target is _gone or isinstance(value, MethodType):  # A bound method lives only in its slot.
            self.target = lambda: value

    def matches(self, value: object) -> bool:
        return self.is_same(unwrapped(value))


class MappingMark(Mark):
    """A small dict. Each key is followed by itself, so that a constant beside a counter is not put back."""

    slots: dict[Key, Slot]

    def __init__(self, value: object, slots: dict[Key, Slot], width: float) -> None:
        super().__init__(value)
        self.slots, self._width = slots, width

    def matches(self, value: Any) -> bool:
        return self.is_same(value) and (not value or _is_searchable(value, self._width))

    def original(self, now: Any) -> object:
        result, held = (now, dict(now)) if self.is_same(now) else ({}, {})
        if not isinstance(result, self.cls):
            return now
        items = [(key, slot.initial.original(held.get(key, ABSENT))) for key, slot in self.slots.items()]
        set_contents(result, [part for item in items if item[1] is not ABSENT for part in item])
        return result


class ItemsMark(Mark):
    """A list, tuple, set or large dict, which changes as a whole."""

    can_be_referred_to = False

    def __init__(self, value: Any, items: list[Any] | None, slots: dict[Key, Slot] | None) -> None:
        super().__init__(value)
        self.items, self.slots, self._length = items, slots, len(value)  # A dict's keys and values come in turn.
        self._sample = _sample_of_items(value) if items is None and slots is None else None

    def matches(self, value: Any) -> bool:
        if (type(value), isinstance(value, Sized) and len(value)) != (self.cls, self._length):
            return False
        if self.slots is not None:
            return all(slot.initial.matches(item) for slot, item in zip(self.slots.values(), value, strict=True))
        if self.items is None:
            return _sample_of_items(value) == self._sample
        return all(map(operator.is_, items_of(value), self.items))

    def original(self, now: Any) -> object:
        items = self.items
        if items is None and self.slots:
            items = [slot.initial.original(ABSENT) for slot in self.slots.values()]
        if items is None or any(item is ABSENT for item in items) or self.cls not in (list, dict, set, deque, tuple):
            return now
        result: Any = now if self.is_same(now) and self.cls is not tuple else {} if self.cls is dict else []
        set_contents(result, items)
        return result if type(result) is self.cls else self.cls(result)


class Baseline:
    """The marks of one process's objects, each made when the object is first met.

    `weights` gives the tensors that the state_dict holds.
    """

    def __init__(
        self, bounds: Bounds, ignored: frozenset[str], weights: Callable[[], Collection[torch.Tensor]] = tuple
    ) -> None:
        self.bounds, self.ignored, self._weights = bounds, ignored, weights
        self.met: list[object] | None = None  # If a list, it gets every value that the search meets.
        self._roots: dict[str, Mark] = {}
        self._objects = weakref.WeakValueDictionary[int, ObjectMark]()
        self._addresses: set[int] | None = None

    def root(self, name: str, thing: object) -> Mark:
        """An object that becomes a root, as a loader does, has its own attributes marked anew."""
        if (mark := self._roots.get(name)) is None or not mark.matches(thing):
            mark = self._roots[name] = self.mark(
                thing, again=not any(each.matches(thing) for each in self._roots.values())
            )
        return mark

    def mark(self, value: object, *, again: bool = False) -> Mark:
        """Searches breadth first, so that what lies nearest is found whatever the bounds cut off."""
        self.forget_weights()
        self._values_left, self._items_left = self.bounds.values, 2 * self.bounds.items
        self._bytes_left, self._queue = self.bounds.copied_bytes, deque[tuple[ObjectMark, object, int]]()
        if again and (known := self.known(value)):
            self._queue.append((known, value, 1))
        mark = self._mark(value, 0)
        while self._queue:
            owner, thing, depth = self._queue.popleft()
            for name, held in searched_attributes(thing, self.ignored).items():
                owner.slots[name] = Slot(self._mark(held, depth - (name == "_modules"), is_wide=name in _WIDE))
        return mark

    def is_weight(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        if self._addresses is None:
            self._addresses = set(map(_address, self._weights()))
        return _address(value) in self._addresses

    def forget_weights(self) -> None:
        self._addresses = None

    def known(self, thing: object) -> ObjectMark | None:
        mark = self._objects.get(id(thing))
        return mark if mark and mark.target() is thing else None

    def _mark(self, value: Any, depth: int, *, is_wide: bool = False) -> Mark:
        kind, bounds = kind_of(value), self.bounds
        self._values_left -= 1
        if self.met is not None:
            self.met.append(value)
        if kind is Kind.ATOM:
            return AtomMark(value)
        if kind is Kind.GENERATOR:
            return GeneratorMark(value)
        if self.is_weight(value):
            return WeightMark(value)
        if kind is Kind.ARRAY:
            size = dtensors.local(value).nbytes
            is_readable = bounds.reads_large_arrays or getattr(value, "is_cpu", True)
            is_copied = is_readable and size <= min(bounds.array_bytes, self._bytes_left)
            self._bytes_left -= size * is_copied
            return ArrayMark(value, is_copied, is_sampled=bounds.reads_large_arrays)
        if kind is Kind.OBJECT and (known := self.known(value := unwrapped(value))):
            return known
        if kind is Kind.OPAQUE or depth > bounds.depth or self._values_left < 0:
            return Mark(value)
        if kind is Kind.OBJECT:
            mark = self._objects[id(value)] = ObjectMark(value)
            self._queue.append((mark, value, depth + 1))
            return mark
        width = float("inf") if is_wide else bounds.width
        if kind is Kind.MAPPING and _is_searchable(value, width):
            return MappingMark(
                value, {key: Slot(self._mark(held, depth + (not is_wide))) for key, held in dict.items(value)}, width
            )
        if kind is Kind.SEQUENCE and len(value) <= width and not isinstance(value, set | frozenset):
            items = items_of(value)
            slots: dict[Key, Slot] = {index: Slot(self._mark(item, depth + 1)) for index, item in enumerate(items)}
            return ItemsMark(value, None if any(map(digest.is_array, items)) else items, slots)  # Arrays are let go.
        is_held = len(value) <= min(bounds.items, self._items_left)
        self._items_left -= len(value) * is_held
        return ItemsMark(value, items_of(value) if is_held else None, None)


_WIDE = ("_modules", "_parameters", "_buffers")


def items_of(container: object) -> list[Any]:
    items: Any = contents_of(container)
    return items  # type: ignore[no-any-return]


def _gone() -> None:
    return None


def _is_searchable(mapping: dict[Any, Any], width: float) -> bool:
    return len(mapping) <= width and all(type(key) in (str, int) for key in dict.keys(mapping))


def _sample_of_items(container: object) -> list[int]:
    return list(map(id, digest.sample_items(container)))


def _shape(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Under ZeRO stage 3, a parameter is empty except while it is used."""
    return None if torch.nn.parameter.is_lazy(tensor) else tuple(getattr(tensor, "ds_shape", tensor.shape))


def _address(tensor: torch.Tensor) -> int:
    """The same for a parameter and its `.data`."""
    return (digest.is_array(tensor) and dtensors.local(tensor).data_ptr()) or id(tensor)
