"""What an optimizer's state_dict lacks: which parameters its groups hold, its state's dtypes, and ZeRO's partition."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_preempt._io.keys import StateTree
from lightning_preempt._state.module import named_parameters
from lightning_preempt._values import dtensors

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


def has_plain_state(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    """One for each parameter, as torch's own have."""
    return "partition" not in saved and type(optimizer).state_dict is Optimizer.state_dict


def fits(optimizer: Optimizer, saved: dict[str, Any]) -> bool:
    if not has_plain_state(optimizer, saved):
        return True
    return [len(group["params"]) for group in optimizer.param_groups] == [
        len(group["params"]) for group in saved["param_groups"]
    ]


def recast(
    saved: dict[str, Any],
    groups: list[list[str | None]],
    dtypes: Mapping[str, torch.dtype],
    parameters: Mapping[str, torch.Tensor],
) -> None:
    """Where a parameter has another dtype than it had, the state that was in its dtype follows it."""
    for names, group in zip(groups, saved.get("param_groups", ()), strict=False):
        for name, key in zip(names, group["params"], strict=False):
            if name and name in parameters and (old := dtypes.get(name, torch.float32)) != parameters[name].dtype:
                state = saved["state"].get(key, {})
                like_it = [entry for entry, value in state.items() if getattr(value, "dtype", None) == old]
                state.update({entry: state[entry].to(parameters[name].dtype) for entry in like_it if entry != "step"})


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
        put_back_settings(group, stored)
        group.update({**optimizer.defaults, **group})  # The optimizer may have gained a setting.
        for parameter, index in zip(group["params"], stored["params"], strict=partition is None):
            if index in saved["state"]:
                state[parameter] = state_by_value(
                    optimizer.state.get(parameter), saved["state"][index], parameter, group
                )
    for key in [key for key in optimizer.state if isinstance(key, torch.Tensor)]:
        del optimizer.state[key]
    optimizer.state.update(state)


def put_back_settings(group: dict[str, Any], saved: dict[str, Any]) -> None:
    group.update({key: _by_value(group.get(key), value, "cpu") for key, value in saved.items() if key != "params"})


def state_by_value(live: Any, saved: Any, parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """One parameter's state. Torch counts steps on the host, unless its kernels are fused or captured."""
    state = _by_value(live, saved, parameter.device)
    is_new_step = type(state) is dict and torch.is_tensor(state.get("step")) and "step" not in (live or ())
    if is_new_step and not (group.get("fused") or group.get("capturable")):
        state["step"] = state["step"].cpu()
    return state


def _by_value(live: Any, saved: Any, device: torch.device | str) -> Any:
    if isinstance(saved, torch.Tensor):
        if not isinstance(live, torch.Tensor):
            return saved.to(device, copy=True)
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
