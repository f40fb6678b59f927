"""From a node back into the relaunched script's objects."""

import collections
import datetime
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from lightning_preempt._state.attributes import rows, rules
from lightning_preempt._state.attributes.baseline import Baseline, Mark
from lightning_preempt._state.attributes.nodes import CannotKeep, Node
from lightning_preempt._state.attributes.scope import ABSENT, Path, unwrapped
from lightning_preempt._state.attributes.texts import digest_of_text, is_text, known_texts
from lightning_preempt._values import generators, metrics
from lightning_preempt._values.arrays import (
    array_bytes,
    is_array,
    overwrite,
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
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import members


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
            case "function":
                return _required(metrics.function_named(parts[0]), "function")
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
            are_floats = live.is_floating_point() and dtype.is_floating_point
            is_the_scripts = are_floats and not self._baseline.scope.restores_precision
            if is_parameter or live.dtype == dtype or is_the_scripts:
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
        metrics.wrap_methods(thing)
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
