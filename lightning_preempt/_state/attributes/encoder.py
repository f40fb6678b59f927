"""From a changed value to its node, within the budget."""

import collections
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_preempt._secrets import holds_secret
from lightning_preempt._state.attributes import rows, rules
from lightning_preempt._state.attributes.baseline import Baseline, Mark, starting_indices
from lightning_preempt._state.attributes.nodes import NUMBERS, CannotKeep, Node
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.scope import ABSENT, Path, unwrapped
from lightning_preempt._state.attributes.texts import digest_of_text, is_text
from lightning_preempt._values import dtensors, generators, metrics
from lightning_preempt._values.arrays import (
    is_labelled_tensor,
    is_mapped,
    size_in_bytes,
    unlabelled,
)
from lightning_preempt._values.objects import (
    attributes_of,
    class_name,
    contents_of,
    plain_base,
)
from lightning_preempt._values.types import Kind, kind_of, type_of

_ITEMS_FOR_AN_ARRAY = 20  # What a tensor costs a save, in numbers.
_ROWS_FOR_AN_ITEM = 4
_MAX_DEPTH = 24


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
        if cls in NUMBERS:
            return value
        if value is ABSENT:
            return ["absent"]
        if is_text(value):
            return self._text(value, name)
        if issubclass(cls, enum.Enum):
            return ["enum", class_name(cls), value.name]
        if kind is Kind.ATOM and type_of(value):
            return value
        if kind is Kind.HANDLE and (function := metrics.name_of_function(value)):
            return ["function", function]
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
        is_plain = not text or self._is_included or (self._layers and not holds_secret(str(name), str(text)))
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
        for name in metrics.wrappers_of(cls):
            attributes.pop(name, None)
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
        if NUMBERS.issuperset(map(type, items)):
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
        order = [-1 if type(item) in NUMBERS else known.get(id(item), -1) for item in items]
        others = [self._encode(item, None, marks.get(at), depth) for at, item in enumerate(items) if order[at] < 0]
        if mark is None or len(others) == len(items):
            return ["items", others]
        return ["order", others, np.array(order, np.int32), mark.length]
