"""What `on_train_start` does to the optimizers' and schedulers' settings.

The hook runs again in every attempt, and is shown the values that it first saw. Where it makes the same of them, the
saved value comes back. Where it makes something else, the script was edited, and that stands.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_preempt._state.schedules import is_of, scale_rates, set_number

Effects = dict[str, tuple[Any, Any]]  # By setting: its value before and after the hooks that assigned it.
_Places = dict[str, tuple[Any, Any]]  # By setting: the dict or list that holds it, and its key there.


class StartEffects:
    """Watches one attempt's `on_train_start`. `live` gives the optimizers and the schedulers."""

    def __init__(self, live: Callable[[], tuple[Sequence[Optimizer], Sequence[object]]]) -> None:
        self.effects: Effects = {}
        self.edits: Effects = {}  # From the checkpoint's value, to one that the earlier attempt's hook did not give.
        self.moved: Effects = {}  # What the hook made of an edited setting, then and now.
        self._live = live

    @contextmanager
    def watching(self, earlier: Effects, new_inputs: Mapping[str, Any]) -> Iterator[None]:
        places = _places(*self._live())
        loaded = {name: _read(*place) for name, place in places.items()}
        before = {name: (_earlier(earlier, name) or (value,))[0] for name, value in loaded.items()}
        before.update({name: value for name, value in new_inputs.items() if name in before})
        given = {}
        for name, (holder, key) in places.items():
            if before[name] != loaded[name]:
                set_number(holder, key, before[name])
            if type(holder[key]) is float:
                holder[key] *= 1.0  # A new object, by which an assignment of the same number shows.
                given[name] = holder[key]
        yield
        for name, (holder, key) in _places(*self._live()).items():
            if name not in before:
                continue
            after = _read(holder, key)
            if after != before[name] or (name in given and holder[key] is not given[name]):
                self.effects[name] = before[name], after
                if name in new_inputs:
                    self.moved[name] = earlier[name][1], after
                elif after != (_earlier(earlier, name) or (None, loaded[name]))[1]:
                    self.edits[name] = loaded[name], after
            elif after != loaded[name]:
                set_number(holder, key, loaded[name])

    def repeat_on(self, owners: tuple[str, ...]) -> None:
        """For settings that are back at their start. What the hook has done only since a resume is not repeated."""
        for name, (holder, key) in _places(*self._live()).items():
            if name.startswith(owners) and name in self.effects and self.effects[name][0] == _read(holder, key):
                set_number(holder, key, self.effects[name][1])

    def keep_edits(self) -> None:
        """A new rate scales its schedule, which would otherwise undo it a step later."""
        optimizers, schedulers = self._live()
        for index, optimizer in enumerate(optimizers):
            factors = {}
            for at, group in enumerate(optimizer.param_groups):
                name = f"optimizers.{index}.param_groups.{at}.lr"
                if name in self.edits and float(group["lr"]):
                    factors[at] = self.edits[name][1] / float(group["lr"])
            scale_rates(optimizer, [each for each in schedulers if is_of(each, optimizer)], factors)
        places = _places(optimizers, schedulers)
        for name in self.edits.keys() & places.keys():
            set_number(*places[name], self.edits[name][1])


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
