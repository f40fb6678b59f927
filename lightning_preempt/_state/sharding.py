"""Models whose weights are DTensors, as under FSDP2 and tensor parallelism."""

import re
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from lightning_preempt._io.flatten import tensor_name
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.reader import Templates
from lightning_preempt._state.module import named_parameters, plain_name
from lightning_preempt._values import dtensors

_OPTIMIZER_STATE = re.compile(r"optimizer_states/(\d+)/state/([^/]+)/")


def reshard(module: torch.nn.Module) -> None:
    """After a forward pass alone, as in validation, FSDP2's root still shows its gathered parameters."""
    for each in module.modules():
        if reshard_one := getattr(each, "reshard", None):
            reshard_one()


def templates(module: torch.nn.Module, optimizers: Sequence[Optimizer]) -> Templates:
    """Pairs stored tensors with the live DTensors whose layout they must take, on whatever mesh this is."""
    reshard(module)
    tensors = [*module.state_dict().items(), *named_parameters(module).items()]
    live = {tensor_name(plain_name(key)): tensor for key, tensor in tensors if dtensors.is_distributed(tensor)}
    optimized = [[p for group in each.param_groups for p in group["params"]] for each in optimizers]

    def find(name: str, shape: tuple[int, ...], was_distributed: bool) -> "dtensors.DTensor | None":
        own = live.get(plain_name(name.rpartition("/")[2]))
        if name.startswith(("state_dict/", f"{KEY}/model/gradients/")):
            candidates = [own]
        elif (match := _OPTIMIZER_STATE.match(name)) and not match[2].isdigit():  # From FSDP or DeepSpeed.
            candidates = [live.get(match[2])]
        elif match:
            which = int(match[1])
            index = int(match[2])
            candidates = [p for parameters in optimized[which : which + 1] for p in parameters[index : index + 1]]
            candidates += live.values() if was_distributed else []  # An edit may have regrouped them.
        else:  # A callback's copy of a parameter, say.
            candidates = [own, *live.values()] if was_distributed else []
        return next((each for each in candidates if dtensors.is_distributed(each) and each.shape == shape), None)

    return find
