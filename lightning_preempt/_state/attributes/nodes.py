"""A changed value as plain data, and back into the relaunched script's objects.

A number stands for itself. Anything else is a list that begins with its tag. `in_place` says that training changed
the very object that was there at the start, so whoever else holds that object must see the change too.
"""

import collections
import datetime
import enum
import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_preempt._secrets import is_secret
from lightning_preempt._state.attributes import rows, rules
from lightning_preempt._state.attributes.baseline import Baseline, Mark, starting_indices
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.scope import ABSENT, Path, unwrapped
from lightning_preempt._state.attributes.texts import digest_of_text, is_text, known_texts
from lightning_preempt._values import dtensors, generators
from lightning_preempt._values.arrays import (
    array_bytes,
    copy_on_host,
    is_array,
    is_labelled_tensor,
    is_mapped,
    overwrite,
    size_in_bytes,
    unlabelled,
)
from lightning_preempt._values.objects import (
    ScriptClasses,
    attributes_of,
    build,
    class_name,
    contents_of,
    plain_base,
    set_attribute,
    set_contents,
)
from lightning_preempt._values.types import Kind, kind_of, type_of
from lightning_preempt._values.walk import members

Node = Any  # Holds the user's own values.

_NUMBERS = {type(None), bool, int, float}
_ITEMS_FOR_AN_ARRAY = 20  # What a tensor costs a save, in numbers.
_ROWS_FOR_AN_ITEM = 4
_MAX_DEPTH = 24


class CannotKeep(Exception):
    """The reason reads on from the attribute's name."""


class Encoder:
    """Encodes the values of one capture. `paths` names what the relaunched script will have too."""

    def __init__(self, baseline: Baseline, paths: Mapping[int, Path]) -> None:
        self._baseline = baseline
        self._scope = baseline.scope
        self._paths = paths
        self._numbers: dict[int, int] = {}  # By id, so that a value which is held twice comes back as one.

    def encode(self, place: Place) -> tuple[Node, float]:
        """Also returns the share of the budget that the value takes. Arrays are not copied."""
        self._items = 0
        self._bytes = 0
        self._is_structure = place.is_structure
        self._is_included = self._scope.is_included(place.path)
        self._layers = int(place.is_structure or place.is_in_layer)  # Around the value that is being encoded.
        numbers = len(self._numbers)
        try:
            mark = place.mark_at(self._baseline.after_start)
            return self._encode(place.get(), place.path[-1], mark, 0), self._share()
        except Exception as error:
            while len(self._numbers) > numbers:
                self._numbers.popitem()
            raise error if isinstance(error, CannotKeep) else CannotKeep("could not be read") from None

    def _share(self) -> float:
        bounds = self._scope.bounds
        return 0.0 if self._is_included else max(self._items / bounds.items, self._bytes / bounds.kept_bytes)

    def _spend(self, items: int, size: int = 0) -> None:
        self._items += items
        self._bytes += size
        if self._share() > 1:
            raise CannotKeep(rules.TOO_LARGE)

    def _encode(self, value: Any, name: object, mark: Mark | None, depth: int) -> Node:
        value = unwrapped(value)
        cls = type(value)
        kind = kind_of(value)
        if cls in _NUMBERS:
            return value
        if value is ABSENT:
            return ["absent"]
        if is_text(value):
            return self._text(value, name)
        if issubclass(cls, enum.Enum):
            return ["enum", class_name(cls), value.name]
        if kind is Kind.ATOM and type_of(value):
            return value
        if id(value) in self._paths:
            return ["path", list(self._paths[id(value)])]
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if issubclass(cls, type):
            return ["class", class_name(value)]
        if depth > _MAX_DEPTH:
            raise CannotKeep(rules.TOO_LARGE)
        number = self._numbers.setdefault(id(value), len(self._numbers))
        in_place = bool(mark and mark.is_same(value))
        if self._is_structure and self._scope.is_weight(value) and not dtensors.is_distributed(value):
            return ["weight", number, in_place, list(value.shape), value.dtype, isinstance(value, torch.nn.Parameter)]
        if self._is_handle(value, kind):
            what = "view of a weight" if self._scope.is_weight(value) else cls.__name__
            raise CannotKeep(f"holds a {what}" if depth else f"is a {what}")
        if kind is Kind.GENERATOR:
            self._spend(_ITEMS_FOR_AN_ARRAY)
            return ["generator", number, generators.describe(value), generators.get_state(value)]
        if is_labelled_tensor(value):
            fields = {key: self._encode(held, key, None, depth + 1) for key, held in attributes_of(value).items()}
            return ["labelled", number, class_name(cls), self._array(unlabelled(value), number, in_place)[2:], fields]
        if kind is Kind.ARRAY:
            return self._array(value, number, in_place)
        return self._object(value, number, in_place, mark, depth + 1)

    def _is_handle(self, value: Any, kind: Kind) -> bool:
        if kind is Kind.HANDLE or self._baseline.is_followed(value):
            return True
        if kind is Kind.ARRAY:
            is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
            return is_subclass or is_mapped(value) or dtensors.is_distributed(value)
        return kind is not Kind.GENERATOR and not plain_base(type(value))

    def _text(self, text: Any, name: object) -> Node:
        """A layer's settings are plain, since they come from the library that defines it."""
        is_plain = not text or self._is_included or (self._layers and not is_secret(str(name), str(text)))
        if not (is_plain and (type(text) is str or type_of(text))):
            return ["text", digest_of_text(text)]
        self._spend(0, len(text) if isinstance(text, str | bytes) else 0)
        return text

    def _array(self, array: Any, number: int, in_place: bool) -> Node:
        if not self._scope.bounds.reads_large_arrays and not getattr(array, "is_cpu", True):
            raise CannotKeep("is on an accelerator")
        self._spend(_ITEMS_FOR_AN_ARRAY, size_in_bytes(array))
        if not isinstance(array, torch.Tensor):
            return ["array", number, in_place, array, False, None]
        role = "parameter" if isinstance(array, torch.nn.Parameter) else "leaf" if array.is_leaf else None
        return ["array", number, in_place, array.detach(), not array.is_cpu, role and [role, array.requires_grad]]

    def _object(self, value: Any, number: int, in_place: bool, mark: Mark | None, depth: int) -> Node:
        cls = type(value)
        table = self._table(value, mark) if cls in (list, collections.deque) else None
        if table is None:
            self._spend(len(value) if kind_of(value) in (Kind.MAPPING, Kind.SEQUENCE) else 1)
        attributes = {} if in_place else dict(attributes_of(value))
        if cls is collections.deque:
            attributes = {"maxlen": value.maxlen}
        elif cls is collections.defaultdict and not in_place:
            attributes = {"default_factory": value.default_factory}
        is_layer = issubclass(cls, torch.nn.Module)
        self._layers += is_layer
        fields = {name: self._encode(held, name, None, depth) for name, held in attributes.items()}
        self._layers -= is_layer
        return ["object", number, in_place, class_name(cls), table or self._contents(value, mark, depth), fields]

    def _table(self, sequence: Any, mark: Mark | None) -> Node:
        """For a long list of new rows that are alike."""
        size = rows.size_of_row(sequence[0]) if len(sequence) > self._scope.bounds.width else 0
        if not size or (len(sequence) > _ROWS_FOR_AN_ITEM * self._scope.bounds.items and not self._is_included):
            return None
        items = list(sequence)
        table = None if mark and starting_indices(mark, items) else rows.as_table(items)
        if table is None or any(self._scope.is_weight(column[0]) for column in table.columns):
            return None
        if not (self._scope.bounds.reads_large_arrays or all(column[0].is_cpu for column in table.columns)):
            raise CannotKeep("is on an accelerator")
        self._spend(len(items) // _ROWS_FOR_AN_ITEM, size * len(items))
        with torch.no_grad():
            return ["rows", table.kind, table.keys, [[torch.stack(each), not each[0].is_cpu] for each in table.columns]]

    def _contents(self, value: object, mark: Mark | None, depth: int) -> Node:
        items = contents_of(value)
        if not isinstance(items, list):
            return items
        if _NUMBERS.issuperset(map(type, items)):
            return ["items", items]
        marks = (mark.members if mark and mark.kind is not Kind.OBJECT else None) or {}
        if isinstance(value, dict):
            nodes = []
            for key, held in zip(items[::2], items[1::2], strict=True):
                nodes.append(key if type(key) is str else self._encode(key, None, None, depth))
                nodes.append(self._encode(held, key, marks.get(key), depth))
            return ["items", nodes]
        # Samples that were only put in another order are stored as that order.
        known = starting_indices(mark, items) if mark and not isinstance(value, set | frozenset) else {}
        order = [-1 if type(item) in _NUMBERS else known.get(id(item), -1) for item in items]
        others = [self._encode(item, None, marks.get(at), depth) for at, item in enumerate(items) if order[at] < 0]
        if mark is None or len(others) == len(items):
            return ["items", others]
        return ["order", others, np.array(order, np.int32), mark.length]


class Decoder:
    """Decodes the values of one restore. A live value that is right already stays the object that it is.

    `find` gives the object at a path, and `live` every value that the script holds.
    """

    def __init__(self, baseline: Baseline, find: Callable[[Path], object], live: Callable[[], list[object]]) -> None:
        self._baseline = baseline
        self._device = baseline.scope.device
        self._find = find
        self._live = functools.cache(live)
        self._made: dict[int, object] = {}

    @functools.cached_property
    def _classes(self) -> ScriptClasses:
        return ScriptClasses(self._live())

    @functools.cached_property
    def _texts(self) -> dict[str, object]:
        return known_texts([*self._live(), *self._baseline.starting_texts])

    def decode(self, node: Node, live: Any, mark: Mark | None) -> Any:
        if type(node) is not list:
            return live if type(live) is type(node) and repr(live) == repr(node) else node
        tag, *parts = node
        match tag:
            case "absent":
                return ABSENT
            case "text":
                return live if is_text(live) and digest_of_text(live) == parts[0] else self._text(parts[0])
            case "enum":
                return _required(getattr(self._class(parts[0], live), "__members__", {}).get(parts[1]), parts[0])
            case "class":
                return self._class(parts[0], ABSENT)
            case "path" | "again":
                found = _required(self._find(tuple(parts[0])) if tag == "path" else self._made.get(parts[0]), "object")
                return live if unwrapped(live) is found else found
            case "pid" | "clock":
                return _of_this_process(tag, parts, live)
        number, *parts = parts
        if tag == "object":
            value = self._object(number, unwrapped(live), mark, *parts)
        else:
            builders: dict[str, Callable[..., object]] = {
                "generator": self._generator,
                "weight": self._weight,
                "array": self._array,
                "labelled": self._labelled,
            }
            value = builders[tag](live, *parts)
        self._made[number] = value
        return live if unwrapped(live) is value else value

    def _text(self, digest: str) -> object:
        if digest not in self._texts:
            raise CannotKeep(rules.NEW_TEXT)
        return self._texts[digest]

    def _class(self, name: str, live: object) -> type:
        cls: type = type(live) if class_name(type(live)) == name else _required(self._classes.find(name), name)
        return cls

    def _generator(self, live: object, description: str, state: object) -> object:
        is_reusable = kind_of(live) is Kind.GENERATOR and generators.describe(live) == description
        generator = live if is_reusable else _required(generators.make(description), description)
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
        if is_array(live) and is_array(saved) and (live.dtype, live.shape) == (saved.dtype, saved.shape):
            if array_bytes(live) == array_bytes(saved):
                return live
            if in_place or isinstance(live, torch.nn.Parameter):
                overwrite(live, saved)
                return live
        if not isinstance(saved, torch.Tensor):
            return saved.copy()
        tensor = saved.to(self._device if is_on_device else "cpu", copy=True)
        if role and role[0] == "parameter":
            return torch.nn.Parameter(tensor, requires_grad=role[1])
        return tensor.requires_grad_(bool(role and role[1]))

    def _labelled(self, live: Any, name: str, array: list[Any], fields: dict[str, Node]) -> object:
        cls: Any = self._class(name, live)
        plain = unlabelled(live) if type(live) is cls else ABSENT
        tensor: Any = self._array(plain, *array)
        return self._fill(live if tensor is plain else tensor.as_subclass(cls), fields)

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
        base = plain_base(cls)
        if not base:
            raise CannotKeep(f"holds a {cls.__name__}")
        is_alike = type(live) is cls
        if base is object or isinstance(live, torch.nn.Module):
            # One that a repeated hook has just made is filled in, since others may hold it.
            self._made[number] = live if is_alike and not self._baseline.is_followed(live) else build(cls, None, {})
            return self._fill(self._made[number], fields)
        items = self._items(contents, live if is_alike else None, mark)
        if is_alike and (in_place or not fields or cls is collections.deque) and _are_same(items, contents_of(live)):
            return live
        if is_alike and in_place and not isinstance(live, tuple | frozenset):
            set_contents(live, items)
            return live
        if cls is collections.deque:  # Its length limit can only be given when it is made.
            return collections.deque(items, fields.get("maxlen"))
        return self._fill(build(cls, items, {}), fields)

    def _fill(self, thing: object, fields: dict[str, Node]) -> object:
        for name, node in fields.items():
            set_attribute(thing, name, self.decode(node, attributes_of(thing).get(name, ABSENT), None))
        return thing

    def _items(self, contents: Node, live: Any, mark: Mark | None) -> Any:
        if type(contents) is not list:
            return contents
        if contents[0] == "order":
            return self._in_order(mark, *contents[1:])
        if contents[0] == "rows":
            _, kind, names, columns = contents
            placed = [column.to(self._device if is_on_device else "cpu", copy=True) for column, is_on_device in columns]
            return rows.as_rows(kind, names, placed)
        nodes = contents[1]
        marks = (mark.members if mark and mark.kind is not Kind.OBJECT else None) or {}
        held = dict(members(live, kind_of(live)))
        keys: list[Any] = list(range(len(nodes)))
        if isinstance(live, dict):
            keys = [each for node in nodes[::2] for each in (ABSENT, node if type(node) in (str, int) else ABSENT)]
        return [self.decode(node, held.get(key, ABSENT), marks.get(key)) for key, node in zip(keys, nodes, strict=True)]

    def _in_order(self, mark: Mark | None, nodes: list[Node], order: Any, length: int) -> list[object]:
        before = mark and (mark.original.copy if mark.original else mark.anchors)
        if not isinstance(before, list) or len(before) != length:
            raise CannotKeep("has another length in this script")
        others = iter([self.decode(node, ABSENT, None) for node in nodes])
        return [before[index] if index >= 0 else next(others) for index in order.tolist()]


def tag_of(node: Node) -> str | None:
    return node[0] if type(node) is list else None


def copied(node: Node) -> Node:
    """With arrays of its own, on the host, for a capture that outlives the moment."""
    if isinstance(node, torch.Tensor | np.ndarray | bytearray):
        return copy_on_host(node)
    if type(node) is dict:
        return {name: copied(each) for name, each in node.items()}
    if type(node) is list and not _NUMBERS.issuperset(map(type, node)):
        return [copied(each) for each in node]
    return node


def _required(found: object, name: str) -> Any:
    if found is None or found is ABSENT:
        raise CannotKeep(f"holds a {name.rpartition('.')[2]} that this script has not made yet")
    return found


def _of_this_process(tag: str, parts: list[Any], live: object) -> object:
    """Format 2 stored no process ID and no reading of the clock, but only that there had been one."""
    if tag == "pid":
        return os.getpid()
    if rules.is_clock_reading(live):
        return live
    return time.time() if parts[0] is True else datetime.datetime.now(datetime.timezone.utc if parts[0] else None)


def _are_same(items: object, live: object) -> bool:
    if not (isinstance(items, list) and isinstance(live, list)):
        return items == live
    return len(items) == len(live) and all(
        a is b or (type(a) is type(b) is str and a == b) for a, b in zip(items, live, strict=True)
    )
