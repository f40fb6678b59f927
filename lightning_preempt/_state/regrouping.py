"""Carries an optimizer's state over to the groups of an edited script, by the names of the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_preempt._values import dtensors

Groups = list[list[str | None]]  # The parameters' names.


def edited_groups(was: Groups, trained: Groups, now: Groups, parameters: Mapping[str, object]) -> Groups:
    """Those of this script, and what training has added to the earlier one's, as unfreezing a layer does."""
    taken = {name for groups in (was, now) for group in groups for name in group}
    added = [[name for name in group if name not in taken and name in parameters] for group in trained]
    own = [[*group, *(added[index] if index < min(len(was), len(added)) else ())] for index, group in enumerate(now)]
    return own + [group for group in added[len(was) :] if group]


def regrouped(
    saved: dict[str, Any],
    trained: Groups,
    wanted: Groups,
    settings: Sequence[dict[str, Any]],
    parameters: Mapping[str, torch.Tensor],
) -> dict[str, Any]:
    """A parameter that `saved` has no state of starts without one. `settings` are for the script's own groups."""
    old_keys: dict[str | None, Any] = {}
    old_settings = {}
    for names, group in zip(trained, saved["param_groups"], strict=True):
        old_keys.update(zip(names, group["params"], strict=True))
        old_settings.update(dict.fromkeys(names, group))
    is_by_name = any(isinstance(key, str) for key in old_keys.values())
    state = {key: value for key, value in saved["state"].items() if key not in set(old_keys.values())}
    groups = []
    count = 0
    for index, names in enumerate(wanted):
        keys = names if is_by_name else list(range(count, count + len(names)))
        count += len(names)
        for name, key in zip(names, keys, strict=True):
            if name and old_keys.get(name) in saved["state"]:
                own = saved["state"][old_keys[name]]
                state[key] = {entry: _placed_like(parameters[name], value) for entry, value in own.items()}
        group = {**(settings[index] if index < len(settings) else old_settings[names[0]]), "params": keys}
        if "param_names" in group:
            group["param_names"] = names
        groups.append(group)
    return {**saved, "state": state, "param_groups": groups}


def _placed_like(parameter: Any, value: Any) -> object:
    """The load has paired each state with a parameter by its old index."""
    is_sharded = dtensors.is_distributed(parameter) and dtensors.is_distributed(value)
    if is_sharded and value.shape == parameter.shape and value.placements != parameter.placements:
        return value.redistribute(parameter.device_mesh, parameter.placements)
    return value
