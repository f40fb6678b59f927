"""Keeps the script's own `on_save_checkpoint` and `state_dict` from changing the training."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.weights import live_weights


def has_save_hooks(script: Script) -> bool:
    return script.has_hook("on_save_checkpoint", "state_dict", "get_extra_state")


@contextmanager
def without_side_effects(trainer: Trainer, strategy: StrategyAdapter, script: Script) -> Iterator[None]:
    """Costs a copy of the weights and the optimizers' state, so only a script with such hooks pays for it."""
    if not has_save_hooks(script):
        yield
        return
    module, nothing_known = trainer.lightning_module, Baseline(script.search.baseline.bounds, frozenset())
    modes = [(child, child.training) for child in module.modules()]
    flags = [(parameter, parameter.requires_grad, parameter.grad) for parameter in module.parameters()]
    tensors = {id(tensor): tensor for tensor in live_weights(module).values()}
    buffers = [(child._buffers, dict(child._buffers)) for child, _ in modes]
    forms = [(tensor, tensor.data) for tensor in tensors.values()]
    seen: set[int] = set()
    backups = [Backup(tensor, nothing_known, float("inf"), seen) for tensor in tensors.values()]
    for held in (part for each in strategy.optimizers() for part in (each.param_groups, each.state)):
        backups.append(Backup(held, nothing_known, float("inf"), seen))
    with script.state().rewound():
        yield
    for tensor, data in forms:  # A hook may have moved or cast the module.
        if (tensor.device, tensor.dtype) != (data.device, data.dtype):
            tensor.data = data
    for live, before in buffers:
        live.update(before)
    for backup in backups:
        backup.exactly()
    for child, is_training in modes:
        child.training = is_training
    for parameter, requires_grad, gradient in flags:
        if parameter.requires_grad_(requires_grad).grad is not gradient:
            parameter.grad = gradient
