"""What an optimizer's state_dict lacks: which parameters its groups hold, its state's dtypes, and ZeRO's partition."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer

from lightning_preempt._io import dtensors
from lightning_preempt._io.keys import StateTree
from lightning_preempt._state.module import named_parameters

OptimizerLayout = list[list[list[str | None]]]  # Parameters' names, by optimizer and group.


def layout_of(module: torch.nn.Module, optimizers: Sequence[Optimizer]) -> OptimizerLayout:
    names = {id(parameter): name for name, parameter in named_parameters(module).items()}
    return [[[names.get(id(p)) for p in group["params"]] for group in each.param_groups] for each in optimizers]


def apply_layout(module: torch.nn.Module, optimizers: Sequence[Optimizer], layout: OptimizerLayout) -> None:
    """Gives the optimizers the parameter groups of `layout`, as unfreezing a layer adds one in mid-run."""
    parameters = named_parameters(module)
    for optimizer, wanted, present in zip(optimizers, layout, layout_of(module, optimizers), strict=False):
        if wanted == present or not all(name in parameters for group in wanted for name in group if name):
            continue
        # What has no name is a parameter from outside the module, or one of a layer that has been replaced.
        held = [p for group in optimizer.param_groups for p in group["params"]]
        nameless = iter([p for p, name in zip(held, itertools.chain(*present), strict=True) if name is None])
        settings = [*optimizer.param_groups, *[optimizer.defaults] * len(wanted)]
        optimizer.param_groups = [
            {**group, "params": [parameters[name] if name else next(nameless, torch.empty(0)) for name in names]}
            for group, names in zip(settings, wanted, strict=False)
        ]


def fits(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    if "partition" in saved or type(optimizer).state_dict is not Optimizer.state_dict:
        return True
    return [len(group["params"]) for group in optimizer.param_groups] == [
        len(group["params"]) for group in saved["param_groups"]
    ]


def recast(states: list[StateTree], dtypes: Mapping[torch.dtype, torch.dtype]) -> list[StateTree]:
    """Where the weights have another dtype than they had, state that was in theirs follows them."""
    if not (changed := {old: new for old, new in dtypes.items() if old != new}):
        return states
    cast: list[StateTree] = apply_to_collection(
        states, torch.Tensor, lambda each: each.to(changed.get(each.dtype, each.dtype)) if each.dim() else each
    )
    return cast


def put_back(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """By value, and in the saved dtypes, where `load_state_dict` would cast all state to its parameter's."""
    partition = zero_partition(optimizer)
    if partition is None and type(optimizer).state_dict is not Optimizer.state_dict:
        optimizer.load_state_dict(saved)  # Only it knows its format.
        return
    if partition is not None:
        put_back(partition, saved["partition"])
    state = {}
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({key: _by_value(group.get(key), value, "cpu") for key, value in stored.items() if key != "params"})
        for parameter, index in zip(group["params"], stored["params"], strict=partition is None):
            if index in saved["state"]:
                state[parameter] = _by_value(optimizer.state.get(parameter), saved["state"][index], parameter.device)
    for key in [key for key in optimizer.state if isinstance(key, torch.Tensor)]:
        del optimizer.state[key]
    optimizer.state.update(state)


def _by_value(live: Any, saved: Any, device: torch.device | str) -> Any:
    if isinstance(saved, torch.Tensor):
        if not isinstance(live, torch.Tensor):
            return saved.to(device if saved.dim() else "cpu", copy=True)  # Torch counts steps on the host.
        if (live.shape, live.dtype, live.layout) != (saved.shape, saved.dtype, torch.strided):
            return saved.to(live.device, copy=True)
        dtensors.local(live).data.copy_(dtensors.local(saved))
        return live
    if type(saved) is dict:
        return {
            key: _by_value(live.get(key) if type(live) is dict else None, each, device) for key, each in saved.items()
        }
    if type(saved) is list:
        held = live if type(live) is list and len(live) == len(saved) else [None] * len(saved)
        return [_by_value(before, each, device) for before, each in zip(held, saved, strict=True)]
    return saved


def zero_partition(optimizer: Optimizer) -> Optimizer | None:
    """The optimizer within a ZeroRedundancyOptimizer, which holds this rank's part."""
    return getattr(optimizer, "optim", None) if hasattr(optimizer, "consolidate_state_dict") else None


def local_state(optimizer: Optimizer) -> dict[str, Any]:
    """As `state_dict`, with nothing gathered from other ranks."""
    if (partition := zero_partition(optimizer)) is None:
        return optimizer.state_dict()
    groups = [{**group, "params": []} for group in optimizer.param_groups]
    return {"state": {}, "param_groups": groups, "partition": partition.state_dict()}


def load_local_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if (partition := zero_partition(optimizer)) is None:
        optimizer.load_state_dict(state)
        return
    partition.load_state_dict(state["partition"])
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update({**saved, "params": group["params"]})


def has_zero_partitions(checkpoint: StateTree) -> bool:
    return any("partition" in state for state in checkpoint.get("optimizer_states", ()))
