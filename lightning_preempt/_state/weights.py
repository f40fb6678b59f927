"""The tensors of a module's state_dict: what they are made of, and putting them back by value."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod

from lightning_preempt._io import dtensors, fragments
from lightning_preempt._state.digest import array_bytes, is_array
from lightning_preempt._state.module import plain_name

Weights = dict[str, torch.Tensor]
Shapes = dict[str, list[int] | None]


def live_weights(module: torch.nn.Module) -> Weights:
    """Parameters and persistent buffers, without calling any hook."""
    return {
        plain_name(f"{path}.{name}" if path else name): tensor
        for path, child in module.named_modules(remove_duplicate=False)
        for name, tensor in (*child._parameters.items(), *persistent_buffers(child).items())
        if tensor is not None
    }


def persistent_buffers(module: torch.nn.Module) -> Weights:
    """Without its children's."""
    held = module._buffers.items()
    return {name: each for name, each in held if each is not None and name not in module._non_persistent_buffers_set}


def shapes_of(live: Weights) -> Shapes:
    return {name: None if is_lazy(each) else list(fragments.whole_shape(each)) for name, each in live.items()}


def restructured(first: Shapes, now: Shapes) -> Shapes:
    """The weights that have been added, resized or, as `None`, removed."""
    return {name: now.get(name) for name in {**first, **now} if first.get(name) != now.get(name)}


def by_plain_name(state_dict: Mapping[str, object]) -> Weights:
    return {plain_name(name): each for name, each in state_dict.items() if isinstance(each, torch.Tensor)}


def differing(live: Weights, saved: Weights) -> Weights:
    """The live weights for which `saved` has other values."""
    return {
        name: detached(each)
        for name, each in live.items()
        if is_array(each) and is_array(other := saved.get(name)) and other is not None and not _is_equal(each, other)
    }


def detached(weight: torch.Tensor) -> torch.Tensor:
    return fragments.as_fragment(weight, part) if (part := fragments.part_of(weight)) else weight.detach()


def fitted_to(own: Mapping[str, object], state_dict: Mapping[str, object]) -> Any:
    """What of `state_dict` has a place in the module's `own`, and the module's values for the rest."""
    fitted: Any = copy.copy(own)  # With its `_metadata`.
    for name, live in fitted.items():
        saved: Any = state_dict.get(name, live)
        is_tensor = isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor) and not is_lazy(live)
        fitted[name] = live if is_tensor and live.shape != saved.shape else saved
    return fitted


def put_back(module: torch.nn.Module, saved: Weights) -> None:
    """Copies into the tensors that are there, on their devices and in their dtypes."""
    live = {**by_plain_name(module.state_dict()), **live_weights(module)}  # Hooks may rename, or give copies.
    for name, tensor in saved.items():
        if name in live:
            copy_into(live[name], tensor)
    for child in module.modules():
        for hook in child._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(child, None)  # Computes the pruned weight, which a hook may read before any forward pass.


def copy_into(live: torch.Tensor, saved: torch.Tensor) -> None:
    if is_array(live) and is_array(saved) and live.shape == saved.shape:
        dtensors.local(live).data.copy_(dtensors.local(saved))


def _is_equal(live: torch.Tensor, saved: torch.Tensor) -> bool:
    live, saved = dtensors.local(live), dtensors.local(saved)
    if live.shape != saved.shape:
        return False
    return live.data_ptr() == saved.data_ptr() or array_bytes(live) == array_bytes(saved.to(live.dtype))
