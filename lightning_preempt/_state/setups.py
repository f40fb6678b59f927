"""Makes an edit of the optimizers' settings or their schedules take effect.

There are three versions of each setting: how the earlier script set it up, what training made of it, and how this
script sets it up. Where the first and the last agree, the checkpoint's stands.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_preempt._state import schedules, settings
from lightning_preempt._state.description import Description, Edit, differences
from lightning_preempt._state.optimizers import OptimizerLayout, put_back_settings

_OF_SCHEDULES = (*schedules.RATES_OF_GROUP, "max_momentum", "base_momentum")
_OF_KERNELS = ("foreach", "fused", "capturable", "differentiable")  # They decide where the state lies.
_WITH_OWN_STATE = ("amsgrad", "centered", "momentum")
_SET_BY_SCHEDULE_FROM = {"lr": "initial_lr", "momentum": "max_momentum", "betas": "max_momentum"}


class SavedSetup(TypedDict, total=False):
    """What `configure_optimizers()` gave. Formats 1 and 2 tell only some of it."""

    settings: Description
    layout: OptimizerLayout


class Setup:
    """The optimizers and schedulers as this script has just made them."""

    def __init__(self, optimizers: Sequence[Optimizer], layout: OptimizerLayout, schedulers: Mapping[str, Any]) -> None:
        self.layout = layout
        self.description: Description = dict(settings.describe(optimizers))
        self.groups = [[_copied({**group, "params": []}) for group in each.param_groups] for each in optimizers]
        self.scheduler_states = {name: _copied(each.state_dict()) for name, each in schedulers.items()}
        for name, scheduler in schedulers.items():
            self.description.update(schedules.describe(scheduler, name))

    def saved(self) -> SavedSetup:
        return {"settings": self.description, "layout": self.layout}


class SetupEdits:
    """The differences between two setups, and their way into an optimizer that has the checkpoint's settings."""

    def __init__(self, was: SavedSetup, now: Setup) -> None:
        self._was = was.get("settings", {})
        self._now = now
        found = differences(self._was, now.description, in_both=True)
        if "layout" in was:  # Then it lists every optimizer and scheduler that there was.
            found += [
                edit for edit in differences(self._was, now.description) if _is_of_object(edit) and edit not in found
            ]
        replaced = tuple(f"{edit.name}." for edit in found if _is_of_object(edit))
        self.edits = [edit for edit in found if not _subject(edit).startswith(replaced) and self._counts(edit.name)]

    def is_replaced(self, name: str) -> bool:
        return any(edit.name == name for edit in self.edits)

    def touches(self, name: str) -> bool:
        return any(re.match(rf"{re.escape(name)}($|[.\[])", _subject(edit)) for edit in self.edits)

    def has_other_rates(self, index: int) -> bool:
        pattern = rf"optimizers\.{index}\.param_groups\.\d+\.({'|'.join(_OF_SCHEDULES)})"
        return any(re.fullmatch(pattern, edit.name) for edit in self.edits)

    def new_inputs(self, effects: settings.Effects) -> dict[str, Any]:
        """Of the settings that `on_train_start` has changed since the job's first step: those that were edited."""
        found = {}
        for index in range(len(self._now.groups)):
            for group, fresh in self._groups(index).items():
                for key, value in fresh.items():
                    name = f"{group}.{key}"
                    if name in effects and str(effects[name][0]) == self._was.get(name) != self._now.description.get(
                        name
                    ):
                        found[name] = float(value) if isinstance(value, torch.Tensor) else value
        return found

    def apply_settings(self, index: int, optimizer: Optimizer, start: settings.StartEffects) -> None:
        """All but the rates. A group that training has added follows the first, where it had the same value."""
        own = list(self._groups(index).items())
        for at, group in enumerate(optimizer.param_groups):
            name, fresh = own[at if at < len(own) else 0]
            for edit in self.edits:
                key = edit.name.removeprefix(f"{name}.")
                if key not in fresh or key in _OF_SCHEDULES or (at >= len(own) and str(group.get(key)) != edit.was):
                    continue
                if key in _WITH_OWN_STATE and fresh[key] and not group.get(key):
                    for parameter in group["params"]:
                        optimizer.state.pop(parameter, None)
                put_back_settings(group, {key: start.effects.get(edit.name, (None, fresh[key]))[1]})

    def scale(
        self, index: int, optimizer: Optimizer, schedulers: Mapping[str, Any], start: settings.StartEffects
    ) -> None:
        """The schedules keep their states, and each rate keeps its proportion to the configured one."""
        for name, scheduler in schedulers.items():
            fresh = self._now.scheduler_states.get(name, {}) if not self.is_replaced(name) else {}
            vars(scheduler).update({key: value for key, value in fresh.items() if self.touches(f"{name}.{key}")})
        factors = {}
        for at, (name, fresh) in enumerate(list(self._groups(index).items())[: len(optimizer.param_groups)]):
            key = "initial_lr" if self.touches(f"{name}.initial_lr") else "lr"
            if self.touches(f"{name}.{key}"):
                was, now = start.moved.get(f"{name}.lr", (self._number(f"{name}.{key}"), float(fresh[key])))
                if was and was != float(optimizer.param_groups[at]["lr"]):
                    factors[at] = now / was
                else:
                    schedules.set_number(optimizer.param_groups[at], "lr", now)
        schedules.scale_rates(optimizer, list(schedulers.values()), factors)

    def replay(
        self,
        index: int,
        optimizer: Optimizer,
        schedulers: Mapping[str, Any],
        step_to_now: Callable[[str], None],
        start: settings.StartEffects,
        *,
        is_fresh: bool,
    ) -> None:
        """The schedules run again from their start. What a finder or a hook has made of the configured rate stands."""
        for name, scheduler in schedulers.items():
            scheduler.load_state_dict(_copied(self._now.scheduler_states[name]))
        factors = {}
        for at, (group, (name, fresh)) in enumerate(
            zip(optimizer.param_groups, self._groups(index).items(), strict=False)
        ):
            was = None if is_fresh else self._number(f"{name}.initial_lr")
            if was and float(group.get("initial_lr", was)) != was:
                factors[at] = float(group["initial_lr"]) / was
            is_cycled = "max_momentum" in group or "max_momentum" in fresh
            keys = {*_OF_SCHEDULES, *(_SET_BY_SCHEDULE_FROM if is_cycled else ())}
            for key in (keys & group.keys()) - fresh.keys():
                del group[key]
            put_back_settings(group, {key: fresh[key] for key in keys & fresh.keys()})
        if not factors:
            start.repeat_on((f"optimizers.{index}.", *(f"{name}." for name in schedulers)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not been stepped.
            for name in schedulers:
                step_to_now(name)
        schedules.scale_rates(optimizer, list(schedulers.values()), factors)

    def _groups(self, index: int) -> dict[str, dict[str, Any]]:
        return {f"optimizers.{index}.param_groups.{at}": group for at, group in enumerate(self._now.groups[index])}

    def _counts(self, name: str) -> bool:
        group, _, key = name.rpartition(".")
        source = f"{group}.{_SET_BY_SCHEDULE_FROM.get(key)}"
        return key not in _OF_KERNELS and source not in self._was and source not in self._now.description

    def _number(self, name: str) -> float | None:
        with suppress(KeyError, ValueError):
            return float(str(self._was[name]))
        return None


def _subject(edit: Edit) -> str:
    return edit.name.removeprefix("the code of ")


def _is_of_object(edit: Edit) -> bool:
    return bool(re.fullmatch(r"(optimizers|lr_schedulers)\.\d+", edit.name))


def _copied(state: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, state)
