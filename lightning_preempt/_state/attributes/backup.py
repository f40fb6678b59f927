"""Holds a value in memory while something else may disturb it."""

from collections import deque
from typing import Any

import numpy as np
import torch

from lightning_preempt._io import dtensors
from lightning_preempt._io.objects import attributes_of, plain_base, set_attribute, set_contents
from lightning_preempt._state import digest, generators
from lightning_preempt._state.attributes.baseline import Baseline, items_of
from lightning_preempt._state.attributes.kinds import ABSENT, PLAIN_ATOMS, Kind, kind_of


class Backup:
    """A copy of `value`, down to the objects that the baseline follows by themselves.

    An array or a list of more than `max_bytes` is held but not copied.
    """

    def __init__(self, value: Any, baseline: Baseline, max_bytes: float, seen: set[int] | None = None) -> None:
        self._value, self._kind, seen = value, kind_of(value), set() if seen is None else seen
        self._copy: Any = None
        self._parts: dict[object, Backup] = {}
        if self._kind is Kind.ATOM or id(value) in seen or baseline.is_weight(value) or baseline.known(value):
            self._kind = Kind.OPAQUE
            return
        seen.add(id(value))
        within: dict[Any, object] = {}
        if self._kind is Kind.GENERATOR:
            self._copy = generators.get_state(value)
        elif self._kind is Kind.ARRAY and dtensors.local(value).nbytes <= max_bytes:
            is_tensor = isinstance(value, torch.Tensor)
            self._copy = dtensors.local(value).detach().to("cpu", copy=True) if is_tensor else value.copy()
        elif self._kind in (Kind.MAPPING, Kind.SEQUENCE) and 8 * len(value) > max_bytes:
            self._kind = Kind.OPAQUE
        elif self._kind in (Kind.MAPPING, Kind.SEQUENCE):
            self._copy = items_of(value)
            is_searched = len(self._copy) <= baseline.bounds.items and not PLAIN_ATOMS.issuperset(map(type, self._copy))
            within = dict(enumerate(self._copy)) if is_searched else {}
        elif self._kind is Kind.OBJECT and plain_base(type(value)):
            within = attributes_of(value)
        self._parts = {key: Backup(held, baseline, max_bytes, seen) for key, held in within.items()}

    def exactly(self) -> object:
        """The same objects as before, with the same contents."""
        return self._into(self._value, is_exact=True)

    def by_value(self, live: object) -> object:
        """The contents go into the objects that are there now, which keep their devices and dtypes."""
        return self._into(live, is_exact=False)

    def _into(self, live: Any, *, is_exact: bool) -> object:
        def part(key: object, held: object) -> object:
            backup = self._parts[key]
            return backup.exactly() if is_exact else backup.by_value(held)

        value = self._value
        if self._kind is Kind.ARRAY:
            return self._array(live)
        target = live if type(live) is type(value) and self._kind is not Kind.OPAQUE else value
        if self._kind is Kind.GENERATOR:
            generators.set_state(target, self._copy)
        elif self._kind is Kind.OBJECT:
            for name in self._parts:
                set_attribute(target, str(name), part(name, attributes_of(target).get(str(name), ABSENT)))
        elif self._kind is not Kind.OPAQUE:
            held: dict[object, object] = dict(enumerate(items_of(target))) if self._parts else {}
            items = [part(index, held.get(index, ABSENT)) for index in self._parts] or self._copy
            if not isinstance(target, list | dict | set | deque):
                return (
                    value
                    if all(a is b for a, b in zip(items, self._copy, strict=True))
                    else tuple.__new__(type(value), items)
                )
            set_contents(target, items)
        return target

    def _array(self, live: Any) -> object:
        value, copy = self._value, self._copy
        if copy is None:
            return value
        if not isinstance(value, torch.Tensor):
            if value.flags.writeable and value.shape == copy.shape:
                np.copyto(value, copy)
            return value
        is_tensor = (
            isinstance(live, torch.Tensor) and digest.is_array(live) and dtensors.local(live).shape == copy.shape
        )
        if (
            is_tensor
            and live is not value
            and not (isinstance(live, torch.nn.Parameter) or dtensors.is_distributed(live))
        ):
            return copy.to(live.device, live.dtype, copy=True)  # The hook's tensor may be a view of a weight.
        target = live if is_tensor else value
        local = dtensors.local(target).data
        if local.shape != copy.shape:
            target.data = copy.to(target.device, copy=True)
        elif not local.cpu().equal(copy.to(local.dtype)):
            local.copy_(copy)
        return target
