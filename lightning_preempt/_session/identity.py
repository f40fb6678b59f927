"""What tells one training from another. One job ID often covers several: folds, stages, trials."""

import re
from collections.abc import Mapping
from typing import TypedDict

import torch

from lightning_preempt._io.fragments import whole_shape
from lightning_preempt._platforms import command, schedulers
from lightning_preempt._session.training import Limits, Outline
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import (
    Description,
    Edit,
    describe_numbers,
    describe_values,
    differences,
    is_close,
)
from lightning_preempt._state.weights import Weights
from lightning_preempt._values import generators
from lightning_preempt._values.arrays import is_array
from lightning_preempt._values.digest import digest

_MAX_WEIGHTS_SAMPLED = 64
_SHAPES = "the digest of the model's shapes"
_LEFT_OUT_BY_FORMAT_2 = re.compile(r"secret|passw|credential|(^|[_.])(token|key)$", re.IGNORECASE)


class Place(TypedDict):
    """In the script: after which training, and with which checkpoint if that one had finished."""

    after: int | None
    checkpoint: str | None


class Identity(TypedDict, total=False):
    """Each checkpoint holds one, and each attempt's record a shorter form. What either side lacks is not compared."""

    parameters: dict[str, str]
    hyperparameters: Description
    seed: int
    threads: int
    # From format 2 on:
    is_seeded: bool
    starting_weights: list[float]
    ranks: int
    # From format 3 on:
    settings: Description
    data: Description
    method: Description
    limits: Limits
    numbers: dict[str, str]
    trial: Description | None  # Its parameters, if a study has suggested them.
    place: Place
    job: str  # Its own ID, also where it goes on in the folder of an earlier version's.
    command: str
    allocation: str | None


def run_conditions() -> Identity:
    """Call before a restore changes the seed."""
    return {"seed": torch.initial_seed(), "is_seeded": generators.is_seeded(), "threads": torch.get_num_threads()}


def identify(outline: Outline, settings: Settings, conditions: Identity, ranks: int) -> Identity:
    """Without the model's parameters."""
    return {
        **conditions,
        "hyperparameters": outline.hyperparameters,
        "ranks": ranks,
        "settings": outline.settings,
        "data": outline.data,
        "method": outline.method,
        "limits": outline.limits,
        "numbers": outline.numbers,
        "trial": None if settings.trial is None else dict(describe_values(settings.trial, "the trial's ")),
        "job": settings.job_id.value,
        "command": command.digest(),
        "allocation": schedulers.allocation(),
    }


def with_parameters(identity: Identity, parameters: Weights) -> Identity:
    shapes = {name: _shape(each) for name, each in parameters.items()}
    return {**identity, "parameters": shapes, "starting_weights": describe_weights(parameters)}


def shortened(identity: Identity) -> Identity:
    shapes = identity.get("parameters")
    if shapes is None or _SHAPES in shapes:
        return identity
    return {**identity, "numbers": {}, "parameters": {_SHAPES: f"{digest(ascii(sorted(shapes.items()))):016x}"[:8]}}


def describe_weights(parameters: Weights) -> list[float]:
    arrays = [each for each in parameters.values() if is_array(each)]
    return describe_numbers(arrays[:: 1 + len(arrays) // _MAX_WEIGHTS_SAMPLED])


def is_seeded_alike(before: Identity, now: Identity) -> bool:
    return "seed" in before and before["seed"] == now["seed"]


def has_same_start(before: Identity, now: Identity) -> bool:
    weights = before.get("starting_weights")
    return bool(weights and "starting_weights" in now and is_close(weights, now["starting_weights"]))


def edits(before: Identity, now: Identity) -> list[Edit]:
    """The differences in what is trained, on what, and with which settings."""
    if "hyperparameters" not in before:
        return []
    hyperparameters = now["hyperparameters"]
    if "limits" not in before:
        recorded = before["hyperparameters"]
        hyperparameters = {
            n: v for n, v in hyperparameters.items() if n in recorded or not _LEFT_OUT_BY_FORMAT_2.search(n)
        }
    found = differences(before["hyperparameters"], hyperparameters)
    found += differences(
        before.get("trial") or {}, now["trial"] or {}, in_both=not (before.get("trial") and now["trial"])
    )
    if "parameters" in now:
        found += differences(before["parameters"], now["parameters"])
    if before.get("is_seeded") and now["is_seeded"] and before["seed"] != now["seed"]:
        found.append(Edit("the seed", str(before["seed"]), str(now["seed"])))
    if before.get("ranks") == now["ranks"]:  # Scripts scale their rate, and shard their data, by the number of ranks.
        found += differences(before.get("settings", {}), now["settings"], in_both=True)
        found += data_edits(before.get("data", {}), now["data"], by_content=is_seeded_alike(before, now))
    return _without_limits(found, before, now)


def method_edits(before: Identity, now: Identity) -> list[Edit]:
    """The differences that a user may make to an interrupted training without meaning another, as by fixing a bug."""
    found = differences(before.get("method", {}), now["method"], in_both=True)
    is_resized = before.get("ranks") != now["ranks"]
    return [edit for edit in _without_limits(found, before, now) if not is_resized or edit.was is None]


def limit_edits(before: Identity, now: Identity) -> list[Edit]:
    return differences(_as_text(before.get("limits", {})), _as_text(now["limits"]), in_both=True)


def lowered_limits(before: Identity, now: Identity, reached: Mapping[str, float]) -> list[Edit]:
    """But for those that a finished training had not `reached` anyway."""
    lowered = []
    for edit in limit_edits(before, now):
        old = before["limits"][edit.name]
        new = now["limits"][edit.name]
        if new is not None and (old is None or new < old) and new < reached.get(edit.name, new + 1):
            lowered.append(edit)
    return lowered


def data_edits(before: Description, now: Description, *, by_content: bool) -> list[Edit]:
    """A script that is not seeded may draw its data anew at each launch."""
    sure = {name: value for name, value in now.items() if name.startswith("the ") or isinstance(value, dict)}
    return differences(before, now if by_content else sure, in_both=True)


def _without_limits(found: list[Edit], before: Identity, now: Identity) -> list[Edit]:
    """A module often keeps the number of epochs, for its schedule."""
    limits = {(edit.was, edit.now) for edit in limit_edits(before, now)}
    return [edit for edit in found if (edit.was, edit.now) not in limits]


def _as_text(limits: Limits) -> dict[str, str]:
    return {name: str(limit) for name, limit in limits.items()}


def _shape(parameter: torch.Tensor) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(parameter) else str(list(whole_shape(parameter)))
