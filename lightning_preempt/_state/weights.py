"""The tensors of a module's state_dict: what they are made of, and putting them back by value."""

from collections.abc import Mapping

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod

from lightning_preempt._io import dtensors
from lightning_preempt._state.digest import array_bytes, is_array
from lightning_preempt._state.module import plain_name

Weights = dict[str, torch.Tensor]
Shapes = dict[str, list[int] | None]


def live_weights(module: torch.nn.Module) -> Weights:
    """Parameters and persistent buffers, without calling any hook."""
    return {
        plain_name(f"{path}.{name}" if path else name): tensor
        for path, child in module.named_modules(remove_duplicate=False)
        for name, tensor in (*child._parameters.items(), *child._buffers.items())
        if tensor is not None and name not in child._non_persistent_buffers_set
    }


def shapes_of(module: torch.nn.Module) -> Shapes:
    return {name: None if is_lazy(each) else list(each.shape) for name, each in live_weights(module).items()}


def restructured(first: Shapes, now: Shapes) -> Shapes:
    """The weights that have been added, resized or, as `None`, removed."""
    return {name: now.get(name) for name in {**first, **now} if first.get(name) != now.get(name)}


def by_plain_name(state_dict: Mapping[str, object]) -> Weights:
    return {plain_name(name): each for name, each in state_dict.items() if isinstance(each, torch.Tensor)}


def differing(module: torch.nn.Module, saved: Weights) -> Weights:
    """The live weights for which `saved` has other values."""
    return {
        name: live.detach()
        for name, live in live_weights(module).items()
        if is_array(live) and is_array(other := saved.get(name)) and other is not None and not _is_equal(live, other)
    }


def fitted_to(module: torch.nn.Module, state_dict: Mapping[str, object]) -> dict[str, object]:
    """What of `state_dict` has a place in the module as it is now, and the module's own values for the rest."""
    fitted: dict[str, object] = module.state_dict()
    for name, live in fitted.items():
        saved = state_dict.get(name, live)
        is_tensor = isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor) and not is_lazy(live)
        fitted[name] = live if is_tensor and live.shape != saved.shape else saved  # type: ignore[attr-defined]
    return fitted


def put_back(module: torch.nn.Module, saved: Weights) -> None:
    """Copies into the tensors that are there, on their devices and in their dtypes."""
    live = {**by_plain_name(module.state_dict()), **live_weights(module)}  # Hooks may rename, or give copies.
    for name, tensor in saved.items():
        if is_array(live.get(name)) and is_array(tensor) and live[name].shape == tensor.shape:
            dtensors.local(live[name]).data.copy_(dtensors.local(tensor))
    for child in module.modules():
        for hook in child._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(child, None)  # Computes the pruned weight, which a hook may read before any forward pass.


def _is_equal(live: torch.Tensor, saved: torch.Tensor) -> bool:
    live, saved = dtensors.local(live), dtensors.local(saved)
    if live.shape != saved.shape:
        return False
    return live.data_ptr() == saved.data_ptr() or array_bytes(live) == array_bytes(saved.to(live.dtype))
