"""Undoes what the script's save hooks do to the weights, the modes, the optimizers and the global generators."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.weights import live_weights
from lightning_preempt._values import generators


def has_save_hooks(script: Script) -> bool:
    return script.has_hook("on_save_checkpoint", "state_dict", "get_extra_state")


@contextmanager
def without_side_effects(trainer: Trainer, strategy: StrategyAdapter, script: Script) -> Iterator[None]:
    if not has_save_hooks(script):
        yield
        return
    device = trainer.strategy.root_device
    states = generators.capture_globals()
    on_device = generators.capture_device(device)
    # A callback's or a datamodule's `state_dict` is not handed the model, and is not worth a copy of it.
    is_model_exposed = script.has_hook("on_save_checkpoint") or script.has_hook(
        "state_dict", "get_extra_state", only_in_model=True
    )
    with _model_kept(trainer.lightning_module, strategy.optimizers()) if is_model_exposed else nullcontext():
        yield
    generators.restore_globals(states)
    if on_device is not None:
        generators.restore_device(device, on_device)


@contextmanager
def _model_kept(module: torch.nn.Module, optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Costs a copy of the weights and the optimizers' state."""
    modes = [(child, child.training) for child in module.modules()]
    flags = [(parameter, parameter.requires_grad, parameter.grad) for parameter in module.parameters()]
    buffers = [(child._buffers, dict(child._buffers)) for child, _ in modes]
    tensors = list(live_weights(module).values())
    forms = [(tensor, tensor.data) for tensor in tensors]
    backup = Backup([tensors, *map(vars, optimizers)], math.inf, lambda part: isinstance(part, torch.nn.Module))
    yield
    for tensor, data in forms:  # A hook may have moved or cast the module.
        if (tensor.device, tensor.dtype) != (data.device, data.dtype):
            tensor.data = data
    for live, before in buffers:
        live.update(before)
    backup.exactly()
    for child, is_training in modes:
        child.training = is_training
    for parameter, requires_grad, gradient in flags:
        parameter.requires_grad = requires_grad
        if parameter.grad is not gradient:
            parameter.grad = gradient
