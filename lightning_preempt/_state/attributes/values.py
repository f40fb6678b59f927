"""A changed value as plain data, and back into the relaunched script's objects.

An atom stands for itself. Anything else is a list that begins with its tag. `in_place` says that training changed
the very object that was there at the start, so whoever else holds that object must see the change too.
"""

import collections
import datetime
import enum
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_preempt._io import dtensors
from lightning_preempt._io.objects import (
    ScriptClasses,
    attributes_of,
    build,
    class_name,
    contents_of,
    plain_base,
    set_attribute,
    set_contents,
)
from lightning_preempt._log import SECRET_NAME
from lightning_preempt._state import digest, generators
from lightning_preempt._state.attributes.baseline import AtomMark, Baseline, ItemsMark, MappingMark, Mark, items_of
from lightning_preempt._state.attributes.changes import Place
from lightning_preempt._state.attributes.kinds import ABSENT, PLAIN_ATOMS, Key, Kind, Path, kind_of, unwrapped

Node = Any  # Holds the user's own values.

TOO_LARGE = "is too large"
_ITEMS_FOR_AN_ARRAY = 20  # What a tensor costs a save, in numbers.
_MAX_DEPTH = 24
_IMPORTED_AT = time.time()


class CannotKeep(Exception):
    """The reason reads on from the attribute's name."""


class Encoder:
    """Encodes the values of one capture. `paths` names what the relaunched script will have too."""

    def __init__(self, baseline: Baseline, paths: Mapping[int, Path]) -> None:
        self._baseline, self._paths = baseline, paths
        self._numbers: dict[int, int] = {}  # By id, so that a value which is held twice comes back as one.

    def encode(self, place: Place, mark: Mark) -> tuple[Node, float]:
        """Also returns the share of the bounds that the value takes. Arrays are not copied."""
        self._items, self._bytes, self._is_structure, numbers = 0, 0, place.is_structure, len(self._numbers)
        try:
            return self._named(place.path[-1], place.get(), mark, 0), self._share()
        except CannotKeep:
            while len(self._numbers) > numbers:
                self._numbers.popitem()
            raise

    def _share(self) -> float:
        return max(self._items / self._baseline.bounds.items, self._bytes / self._baseline.bounds.kept_bytes)

    def _spend(self, items: int, size: int = 0) -> None:
        self._items, self._bytes = self._items + items, self._bytes + size
        if self._share() > 1:
            raise CannotKeep(TOO_LARGE)

    def _named(self, name: object, value: object, mark: Mark | None, depth: int) -> Node:
        if type(value) is int and value == os.getpid() and _may_be_process_id(name, mark):
            return ["pid"]
        if isinstance(value, str | bytes) and value and SECRET_NAME.search(str(name)):
            raise CannotKeep("may hold a secret")
        return self._encode(value, mark, depth)

    def _encode(self, value: Any, mark: Mark | None, depth: int) -> Node:
        cls, kind = type(value := unwrapped(value)), kind_of(value)
        if kind is Kind.ATOM and (atom := self._atom(value)) is not NotImplemented:
            return atom
        if id(value) in self._paths:
            return ["path", list(self._paths[id(value)])]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if isinstance(value, type):
            return ["class", class_name(value)]
        if kind is Kind.OPAQUE or dtensors.is_distributed(value) or depth > _MAX_DEPTH:
            raise CannotKeep(f"holds a {cls.__name__}" if depth else f"is a {cls.__name__}")
        number, in_place = self._numbers.setdefault(id(value), len(self._numbers)), bool(mark and mark.is_same(value))
        if kind is Kind.GENERATOR:
            self._spend(_ITEMS_FOR_AN_ARRAY)
            return ["generator", number, generators.describe(value), generators.get_state(value)]
        if self._baseline.is_weight(value):
            if not self._is_structure:
                raise CannotKeep("holds a weight of the model")
            return ["weight", number, in_place, list(value.shape), value.dtype, isinstance(value, torch.nn.Parameter)]
        if kind is Kind.ARRAY:
            return self._array(value, number, in_place)
        if not plain_base(cls) or self._baseline.known(value):
            raise CannotKeep(f"holds a {cls.__name__}" if depth else f"is a {cls.__name__}")
        self._spend(len(value) if kind in (Kind.MAPPING, Kind.SEQUENCE) else 1)
        attributes = {"maxlen": value.maxlen} if cls is collections.deque else {} if in_place else attributes_of(value)
        fields = {name: self._named(name, held, None, depth + 1) for name, held in attributes.items()}
        return ["object", number, in_place, class_name(cls), self._contents(value, mark, depth + 1), fields]

    def _atom(self, value: Any) -> Node:
        cls = type(value)
        if value is ABSENT:
            return ["absent"]
        if _is_clock_reading(value):
            return ["clock", cls is float or (value.tzinfo is not None and "utc")]
        if isinstance(value, enum.Enum):
            return ["enum", class_name(cls), value.name]
        if cls in PLAIN_ATOMS or isinstance(value, np.generic) or (cls is datetime.datetime and not value.tzinfo):
            self._spend(0, len(value) if cls in (str, bytes) else 0)
            return value
        return NotImplemented

    def _array(self, array: Any, number: int, in_place: bool) -> Node:
        if not self._baseline.bounds.reads_large_arrays and not getattr(array, "is_cpu", True):
            raise CannotKeep("is on an accelerator")
        self._spend(_ITEMS_FOR_AN_ARRAY, array.nbytes)
        if not isinstance(array, torch.Tensor):
            return ["array", number, in_place, array.view(np.ndarray), False, None]
        role = "parameter" if isinstance(array, torch.nn.Parameter) else "leaf" if array.is_leaf else None
        return ["array", number, in_place, array.detach(), not array.is_cpu, role and [role, array.requires_grad]]

    def _contents(self, value: object, mark: Mark | None, depth: int) -> Node:
        items = contents_of(value)
        if not isinstance(items, list):
            return items
        if {int, float, bool} >= set(map(type, items)):
            return ["items", items]
        if isinstance(value, dict):
            keyed = mark.slots if isinstance(mark, MappingMark) else {}
            nodes = []
            for key, held in zip(items[::2], items[1::2], strict=True):
                own_mark = keyed[key].initial if key in keyed else None
                nodes += [self._encode(key, None, depth), self._named(key, held, own_mark, depth)]
            return ["items", nodes]
        slots = list(mark.slots.values()) if mark and mark.slots else []
        # Samples that were only put in another order are stored as that order.
        before = (
            mark.items if isinstance(mark, ItemsMark) and mark.items and not isinstance(value, set | frozenset) else []
        )
        places = {
            id(item): index
            for index, item in enumerate(before)
            if kind_of(item) is not Kind.ATOM and (not slots or _is_untouched(slots[index].initial, item))
        }
        others = [
            self._encode(item, slots[index].initial if index < len(slots) else None, depth)
            for index, item in enumerate(items)
            if id(item) not in places
        ]
        if not places:
            return ["items", others]
        return ["order", others, np.array([places.get(id(item), -1) for item in items], np.int32), len(before)]


class Decoder:
    """Decodes the values of one restore. A live value that is right already stays the object that it is."""

    def __init__(
        self, baseline: Baseline, classes: ScriptClasses, device: torch.device, find: Callable[[Path], object]
    ) -> None:
        self._baseline, self._classes, self._device, self._find = baseline, classes, device, find
        self._made: dict[int, object] = {}

    def decode(self, node: Node, live: Any, mark: Mark | None) -> Any:
        if type(node) is not list:
            return live if type(live) is type(node) and live == node else node
        tag, *parts = node
        if tag == "absent":
            return ABSENT
        if tag == "pid":  # Objects note it to tell whether they have been forked.
            return os.getpid()
        if tag == "clock":  # Time is no part of exactness, and a stale reading could end the job at once.
            now = (
                time.time() if parts[0] is True else datetime.datetime.now(datetime.timezone.utc if parts[0] else None)
            )
            return live if _is_clock_reading(live) else now
        if tag == "enum":
            return self._require(getattr(self._class(parts[0], live), "__members__", {}).get(parts[1]), parts[0])
        if tag == "class":
            return self._class(parts[0], ABSENT)
        if tag in ("path", "again"):
            found = self._require(self._find(tuple(parts[0])) if tag == "path" else self._made.get(parts[0]), "object")
            return live if unwrapped(live) is found else found
        number, *parts = parts
        builders: dict[str, Callable[..., object]] = {
            "generator": self._generator,
            "weight": self._weight,
            "array": self._array,
        }
        build_value = builders.get(tag)
        self._made[number] = (
            build_value(live, *parts) if build_value else self._object(number, unwrapped(live), mark, *parts)
        )
        return live if unwrapped(live) is self._made[number] else self._made[number]

    def _require(self, found: object, name: str) -> Any:
        if found is None:
            raise CannotKeep(f"holds a {name.rpartition('.')[2]} that this script has not made yet")
        return found

    def _class(self, name: str, live: object) -> type:
        cls: type = type(live) if class_name(type(live)) == name else self._require(self._classes.find(name), name)
        return cls

    def _generator(self, live: object, description: str, state: object) -> object:
        is_reusable = kind_of(live) is Kind.GENERATOR and generators.describe(live) == description
        generator = live if is_reusable else self._require(generators.make(description), description)
        generators.set_state(generator, state)
        return generator

    def _weight(self, live: Any, in_place: bool, shape: list[int], dtype: torch.dtype, is_parameter: bool) -> object:
        """Its contents follow with the state_dict."""
        if isinstance(live, torch.Tensor) and list(live.shape) == shape:
            return live
        zeros = torch.zeros(shape, dtype=dtype, device=self._device)
        if in_place and isinstance(live, torch.Tensor):
            live.data = zeros
            return live
        return torch.nn.Parameter(zeros, requires_grad=zeros.is_floating_point()) if is_parameter else zeros

    def _array(self, live: Any, in_place: bool, saved: Any, is_on_device: bool, role: list[Any] | None) -> object:
        is_tensor = isinstance(saved, torch.Tensor)
        if (
            digest.is_array(live)
            and isinstance(live, torch.Tensor) == is_tensor
            and (live.dtype, live.shape) == (saved.dtype, saved.shape)
        ):
            if digest.array_bytes(live) == digest.array_bytes(saved):
                return live
            if in_place or isinstance(live, torch.nn.Parameter):
                live.data.copy_(saved) if is_tensor else np.copyto(live, saved)
                return live
        if not is_tensor:
            return saved.copy()
        tensor = saved.to(self._device if is_on_device else "cpu", copy=True)
        if role and role[0] == "parameter":
            return torch.nn.Parameter(tensor, requires_grad=role[1])
        return tensor.requires_grad_(bool(role and role[1]))

    def _object(
        self,
        number: int,
        live: Any,
        mark: Mark | None,
        in_place: bool,
        name: str,
        contents: Node,
        fields: dict[str, Node],
    ) -> object:
        cls = self._class(name, live)
        if not (base := plain_base(cls)):
            raise CannotKeep(f"holds a {cls.__name__}")
        is_alike = type(live) is cls
        if base is object or isinstance(live, torch.nn.Module):
            # One that a repeated hook has just made is filled in, since others may hold it.
            thing = self._made[number] = live if is_alike and not self._baseline.known(live) else build(cls, None, {})
            return self._fill(thing, fields)
        items = self._items(contents, live if is_alike else None, mark)
        if is_alike and (in_place or not fields or cls is collections.deque) and _are_same(items, contents_of(live)):
            return live
        if is_alike and in_place and not isinstance(live, tuple | frozenset):
            set_contents(live, items)
            return live
        if cls is collections.deque:  # Its length limit can only be given when it is made.
            return collections.deque(items, self.decode(fields.get("maxlen"), ABSENT, None))
        return self._fill(build(cls, items, {}), fields)

    def _fill(self, thing: object, fields: dict[str, Node]) -> object:
        for name, node in fields.items():
            set_attribute(thing, name, self.decode(node, attributes_of(thing).get(name, ABSENT), None))
        return thing

    def _items(self, contents: Node, live: Any, mark: Mark | None) -> Any:
        if type(contents) is not list:
            return contents
        if contents[0] == "order":
            before = mark.items if isinstance(mark, ItemsMark) else None
            if before is None or len(before) != contents[3]:
                raise CannotKeep("has another length in this script")
            others = iter([self.decode(node, ABSENT, None) for node in contents[1]])
            return [before[index] if index >= 0 else next(others) for index in contents[2].tolist()]
        nodes, slots = contents[1], (mark.slots if mark else None) or {}
        keys: list[Key | None] = list(range(len(nodes)))
        held = dict(enumerate(items_of(live))) if isinstance(live, list | tuple | collections.deque) else {}
        if isinstance(live, dict):
            keys = [each for node in nodes[::2] for each in (None, node if type(node) in (str, int) else None)]
            held = dict(dict.items(live))
        return [
            self.decode(node, held.get(key, ABSENT), slots[key].initial if key in slots else None)  # type: ignore[arg-type]
            for key, node in zip(keys, nodes, strict=True)
        ]


def copied(node: Node) -> Node:
    """With arrays of its own, on the host, for a capture that outlives the moment."""
    if isinstance(node, torch.Tensor):
        return node.to("cpu", copy=True)
    if isinstance(node, np.ndarray):
        return node.copy()
    if type(node) is dict:
        return {name: copied(each) for name, each in node.items()}
    return [copied(each) for each in node] if type(node) is list else node


def _are_same(items: object, live: object) -> bool:
    if not (isinstance(items, list) and isinstance(live, list)):
        return items == live
    return len(items) == len(live) and all(
        a is b or (type(a) is type(b) is str and a == b) for a, b in zip(items, live, strict=True)
    )


def _is_untouched(mark: Mark, value: Any) -> bool:
    """Objects are followed by themselves."""
    if not mark.matches(value):
        return False
    if isinstance(mark, MappingMark):
        return list(mark.slots) == list(value) and all(
            _is_untouched(slot.initial, value[key]) for key, slot in mark.slots.items()
        )
    slots = mark.slots.values() if isinstance(mark, ItemsMark) and mark.slots else ()
    return all(map(_is_untouched, (slot.initial for slot in slots), value if slots else ()))


def _may_be_process_id(name: object, mark: Mark | None) -> bool:
    """A counter may pass through that number, and in a container it is as small as any other."""
    was_unset = isinstance(mark, AtomMark) and mark.value in (None, ABSENT)
    return "pid" in str(name).lower() or (was_unset and os.getpid() > 1000)


def _is_clock_reading(value: object) -> bool:
    seconds = value.timestamp() if isinstance(value, datetime.datetime) and value.year > 2000 else value
    return type(seconds) is float and _IMPORTED_AT <= seconds <= time.time()
