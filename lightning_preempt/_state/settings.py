"""What `on_train_start` does to the optimizers' and schedulers' settings.

The hook runs again in every attempt. Where it does what it did in the attempt that wrote the checkpoint, the saved
value comes back. Where it does something else, the script was changed on purpose, and that stands.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

Effects = dict[str, tuple[Any, Any]]  # By setting: its value before and after the hooks that assigned it.
_Places = dict[str, tuple[Any, Any]]  # By setting: the dict or list that holds it, and its key there.


class _Traced(float):
    """Notices arithmetic. Only that tells a hook which multiplies by 0.1 from one changed from 1e-4 to 1e-5."""

    is_used = False

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


def _trace(name: str) -> None:
    def operation(self: _Traced, other: object) -> object:
        self.is_used = True
        return getattr(float, name)(self, other)

    setattr(_Traced, name, operation)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _trace(f"__{_name}__")
    _trace(f"__r{_name}__")


class StartEffects:
    """Watches one attempt's `on_train_start`."""

    def __init__(self) -> None:
        self.effects: Effects = {}
        self._is_relative = False

    @contextmanager
    def watching(
        self, optimizers: Sequence[Optimizer], schedulers: Sequence[object], earlier: Effects
    ) -> Iterator[None]:
        places, given = _places(optimizers, schedulers), {}
        before = {name: _read(*place) for name, place in places.items()}
        for name, (holder, key) in places.items():
            if type(holder[key]) is float:  # A new object, by which an assignment of the same number shows.
                given[name] = holder[key] = _Traced(holder[key]) if _earlier(earlier, name) else holder[key] * 1.0
        is_tensor = any(isinstance(holder[key], torch.Tensor) for holder, key in places.values())  # Cannot be traced.
        yield
        self._is_relative = is_tensor or any(getattr(value, "is_used", False) for value in given.values())
        for name, (holder, key) in _places(optimizers, schedulers).items():
            is_assigned = name in given and holder[key] is not given[name]
            if isinstance(holder[key], _Traced):
                holder[key] = float(holder[key])
            if name in before and (is_assigned or _read(holder, key) != before[name]):
                self.effects[name] = before[name], _read(holder, key)

    def deliberate(self, earlier: Effects) -> Effects:
        """The changes that the attempt which wrote the checkpoint did not make."""
        changes = {name: effect for name, effect in self.effects.items() if effect[0] != effect[1]}
        return {name: effect for name, effect in changes.items() if not self._repeats(effect, _earlier(earlier, name))}

    def apply(self, changes: Effects, optimizers: Sequence[Optimizer], schedulers: Sequence[object]) -> None:
        places = _places(optimizers, schedulers)
        for name in changes.keys() & places.keys():
            (holder, key), (_, after) = places[name], changes[name]
            if isinstance(holder[key], torch.Tensor):
                holder[key].fill_(after)
            else:
                holder[key] = after

    def _repeats(self, now: tuple[Any, Any], then: tuple[Any, Any] | None) -> bool:
        if then is None or now[1] == then[1]:
            return then is not None
        if not all(type(each) in (int, float) for each in (*now, *then)) or not (
            self._is_relative or type(now[0]) is int
        ):
            return False
        return math.isclose(now[1] * then[0], then[1] * now[0]) or math.isclose(now[1] - now[0], then[1] - then[0])


def describe(optimizers: Sequence[Optimizer]) -> dict[str, str]:
    """Each optimizer's class and settings, as text."""
    classes = {f"optimizers.{index}": type(each).__name__ for index, each in enumerate(optimizers)}
    return {**classes, **{name: str(_read(*place)) for name, place in _places(optimizers, ()).items()}}


def _earlier(effects: Effects, name: str) -> tuple[Any, Any] | None:
    """A group that training has added is treated as the first was."""
    return effects.get(name) or effects.get(re.sub(r"(param_groups|lrs?)\.\d+", r"\1.0", name))


def _places(optimizers: Sequence[Optimizer], schedulers: Sequence[object]) -> _Places:
    holders = {f"lr_schedulers.{index}": vars(each) for index, each in enumerate(schedulers)}
    for index, optimizer in enumerate(optimizers):
        holders.update(
            {f"optimizers.{index}.param_groups.{at}": group for at, group in enumerate(optimizer.param_groups)}
        )
    places: _Places = {}
    for name, holder in holders.items():
        for key, value in holder.items():
            if _is_setting(value):
                places[f"{name}.{key}"] = holder, key
            elif type(value) is list and key != "params":
                places.update({f"{name}.{key}.{at}": (value, at) for at, each in enumerate(value) if _is_setting(each)})
    return places


def _is_setting(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return all(map(_is_setting, value)) if type(value) is tuple else isinstance(value, int | float)


def _read(holder: Any, key: object) -> Any:
    value = holder[key]
    return float(value) if isinstance(value, torch.Tensor | float) else value
