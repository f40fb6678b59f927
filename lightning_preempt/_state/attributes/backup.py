"""Holds a value in memory while something else may disturb it."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from lightning_preempt._values import dtensors, generators
from lightning_preempt._values.arrays import copy_on_host, is_array, overwrite, size_in_bytes
from lightning_preempt._values.objects import attributes_of, contents_of, plain_base, set_attribute, set_contents
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import Members, Path, members, walk

_MAX_DEPTH = 24
_MAX_WIDTH = 100_000  # What lies within a longer list is held, and not copied.
_MUTABLE = (list, dict, set, deque)


class Contents:
    """One value, and a copy of what it holds at its top level. Of an array, only if that has at most `max_bytes`."""

    __slots__ = ("_kind", "copy", "size", "value")

    def __init__(self, value: Any, kind: Kind, max_bytes: float) -> None:
        self.value = value
        self.copy: Any = None
        self.size = 0
        self._kind = kind
        if kind is Kind.GENERATOR:
            self.copy = generators.get_state(value)
        elif kind is Kind.OBJECT and plain_base(type(value)):
            self.copy = dict(attributes_of(value))
        elif kind is Kind.ARRAY and is_array(value) and size_in_bytes(value) <= max_bytes:
            self.copy = copy_on_host(dtensors.local(value))
            self.size = size_in_bytes(value)
        elif kind in (Kind.MAPPING, Kind.SEQUENCE) and 8 * len(value) <= max_bytes:
            self.copy = contents_of(value)

    def put_back(self) -> Any:
        value = self.value
        if self.copy is None:
            return value
        if self._kind is Kind.GENERATOR:
            generators.set_state(value, self.copy)
        elif self._kind is Kind.OBJECT:
            for name, held in self.copy.items():
                set_attribute(value, name, held)
        elif isinstance(value, torch.Tensor) and dtensors.local(value).shape != self.copy.shape:
            value.data = self.copy.to(value.device, copy=True)
        elif self._kind is Kind.ARRAY:
            overwrite(value, self.copy)
        elif isinstance(value, _MUTABLE):
            set_contents(value, self.copy)
        return value


class Backup:
    """A copy of `value`, but for the parts that are `left_alone`, and for arrays beyond the first `max_bytes`."""

    def __init__(self, value: Any, max_bytes: float, left_alone: Callable[[object], bool] = lambda part: False) -> None:
        self._value = value
        self._left_alone = left_alone
        self._parts: dict[int, Contents] = {}
        self._bytes_left = max_bytes
        with suppress(RuntimeError):  # Another thread is changing it.
            deque(walk(value, self._copy), maxlen=0)

    def exactly(self) -> object:
        """The same objects as before, with the same contents."""
        for part in self._parts.values():
            part.put_back()
        return self._value

    def by_value(self, live: object) -> object:
        """The contents go into the objects that are there now, which keep their devices and dtypes."""
        return self._merged(self.exactly(), live, _MAX_DEPTH)

    def _copy(self, path: Path, value: Any, kind: Kind) -> Members:
        if kind is Kind.HANDLE or id(value) in self._parts or len(path) > _MAX_DEPTH or self._left_alone(value):
            return ()
        part = Contents(value, kind, self._bytes_left)
        self._parts[id(value)] = part
        self._bytes_left -= part.size
        is_wide = kind in (Kind.MAPPING, Kind.SEQUENCE) and len(value) > _MAX_WIDTH
        return () if is_wide or part.copy is None else members(value, kind)

    def _merged(self, value: Any, live: Any, depth: int) -> object:
        if live is value or id(value) not in self._parts or not depth:
            return value
        kind = kind_of(value)
        if isinstance(value, torch.Tensor):
            return _like(live, value)
        if type(live) is not type(value) or kind is Kind.ARRAY or self._left_alone(live):
            return value
        if kind is Kind.GENERATOR:
            generators.set_state(live, generators.get_state(value))
            return live
        present = dict(members(live, kind))
        merged = {key: self._merged(held, present.get(key), depth - 1) for key, held in members(value, kind)}
        if kind is Kind.OBJECT and plain_base(type(live)):
            for name, held in merged.items():
                set_attribute(live, name, held)
        elif kind is Kind.MAPPING:
            set_contents(live, [part for item in merged.items() for part in item])
        elif isinstance(live, _MUTABLE):
            set_contents(live, list(merged.values()))
        else:
            return tuple.__new__(type(value), merged.values()) if isinstance(value, tuple) else value
        return live


def _like(live: Any, tensor: torch.Tensor) -> torch.Tensor:
    if not (isinstance(live, torch.Tensor) and is_array(live) and is_array(tensor) and live.shape == tensor.shape):
        return tensor
    if isinstance(live, torch.nn.Parameter) or dtensors.is_distributed(live):
        overwrite(live, tensor)
        return live
    return tensor.detach().to(live.device, live.dtype, copy=True)  # The live one may be a view of a weight.
