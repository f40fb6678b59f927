"""What an optimizer's state_dict lacks: which parameters its groups hold, and under ZeRO this rank's partition."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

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
        if wanted != present and all(name in parameters for group in wanted for name in group):
            settings = [*optimizer.param_groups, *[optimizer.defaults] * len(wanted)]
            optimizer.param_groups = [
                {**group, "params": [parameters[str(name)] for name in names]}
                for group, names in zip(settings, wanted, strict=False)
            ]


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
