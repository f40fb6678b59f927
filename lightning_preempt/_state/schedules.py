"""Reads and moves learning-rate schedulers, of torch and of other libraries."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_preempt._state.code import describe_code
from lightning_preempt._state.description import Description, describe_constants, describe_values
from lightning_preempt._values.objects import attributes_of

RATES_OF_GROUP = ("lr", "initial_lr", "max_lr", "min_lr")
_RATES_OF_SCHEDULER = ("base_lrs", "max_lrs", "_last_lr", "base_values")  # The last is timm's.
_NO_SETTINGS = ("optimizer", "last_epoch", "_step_count", "_schedulers", "verbose", *_RATES_OF_SCHEDULER)


def describe(scheduler: object, name: str) -> Description:
    """Its class and its settings, without the rates that it has from the optimizer."""
    found: Description = {name: type(scheduler).__name__}
    for key, value in attributes_of(scheduler).items():
        if key in _NO_SETTINGS or key.startswith("_get_lr") or key == "_is_initial":
            continue
        functions = _functions_in(value)
        if not functions:
            found.update(describe_values(value, f"{name}.{key}"))
            continue
        code = describe_code(functions)
        bound = functions[0].keywords if isinstance(functions[0], functools.partial) else {}
        constants = describe_constants(code._replace(variables={**code.variables, **bound}))
        found[f"{name}.{key}"] = "a function"
        found[f"the code of {name}.{key}"] = code.digest
        found.update({f"{name}.{key}.{each}": text for each, text in constants.items()})
    for index, inner in enumerate(inner_schedulers(scheduler)):
        found.update(describe(inner, f"{name}.{index}"))
    return found


def has_function(scheduler: object) -> bool:
    """Then it may read any setting of the script as it goes."""
    return any(_functions_in(value) for each in _with_inner(scheduler) for value in attributes_of(each).values())


def follows_metric(scheduler: object) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def is_of(scheduler: object, optimizer: Optimizer) -> bool:
    """DeepSpeed wraps the optimizer."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is optimizer.param_groups


def steps_in(state: Mapping[str, Any]) -> int | None:
    """How often a scheduler with this state_dict has been stepped, where it counts that."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return steps_in(state["_schedulers"][0])
    count = state.get("last_epoch")
    return int(count) if isinstance(count, int | float) else None


def storable(state: Any) -> Any:
    """In older torch, SWALR's state holds a function, which a safe load refuses. The relaunched script has its own."""
    is_of_averaging = type(state) is dict and "anneal_epochs" in state
    return {key: each for key, each in state.items() if key != "anneal_func"} if is_of_averaging else state


def scale_rates(optimizer: Optimizer, schedulers: Sequence[object], factors: Mapping[int, float]) -> None:
    """Of the groups with these indices, now and in all that is left of their schedules."""
    for index, factor in factors.items():
        group = optimizer.param_groups[index]
        for key in group.keys() & RATES_OF_GROUP:
            set_number(group, key, float(group[key]) * factor)
        for held in (attributes_of(each) for scheduler in schedulers for each in _with_inner(scheduler)):
            for key in _RATES_OF_SCHEDULER:
                if index < len(held.get(key) or ()):
                    held[key] = [rate * factor if at == index else rate for at, rate in enumerate(held[key])]
            if index == 0 and "eta_min" in held and factor < 1:
                held["eta_min"] *= factor  # Or a rate below it would rise.


@contextmanager
def added_groups_following(optimizer: Optimizer, configured: int) -> Iterator[None]:
    """The body sees only the configured groups. The rates of those that training has added follow the first one's."""
    groups = optimizer.param_groups
    added = groups[configured:]
    before = float(groups[0].get("lr") or 0)
    del groups[configured:]
    yield
    groups += added
    for group in added if before and float(groups[0]["lr"]) != before else ():
        set_number(group, "lr", float(group["lr"]) * float(groups[0]["lr"]) / before)


def set_number(holder: Any, key: object, value: Any) -> None:
    """A tensor stays the same one, since a captured graph may hold it."""
    if isinstance(holder[key], torch.Tensor):
        holder[key].fill_(value)
    else:
        holder[key] = value


def _functions_in(value: object) -> list[Any]:
    return [
        each
        for each in (value if type(value) is list else [value])
        if callable(each) and not isinstance(each, type | torch.nn.Module)
    ]


def inner_schedulers(scheduler: object) -> Sequence[object]:
    found: Sequence[object] = attributes_of(scheduler).get("_schedulers", ())
    return found


def _with_inner(scheduler: object) -> Iterator[object]:
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from _with_inner(inner)
