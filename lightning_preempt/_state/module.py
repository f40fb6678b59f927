"""What a module holds beside its state_dict."""

import collections
from collections.abc import Callable
from typing import TypedDict

import torch

from lightning_preempt._io.keys import StateTree
from lightning_preempt._state.part import Caveat

# Under these names, torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class SavedModule(TypedDict):
    """What `ModuleState` stores, by the names of submodules and parameters."""

    in_eval_mode: list[str]
    frozen: list[str]
    gradients: dict[str, torch.Tensor]


class ModuleState:
    """What is frozen or in eval mode, and the gradients where `has_gradients` says that they matter."""

    def __init__(self, module: torch.nn.Module, has_gradients: Callable[[], bool]) -> None:
        self._module = module
        self._has_gradients = has_gradients

    def capture(self) -> SavedModule:
        parameters = named_parameters(self._module)
        gradients = self._has_gradients()
        return {
            "in_eval_mode": [name for name, child in named_modules(self._module).items() if not child.training],
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "gradients": {name: p.grad.detach() for name, p in parameters.items() if gradients and p.grad is not None},
        }

    def restore(self, saved: SavedModule) -> list[Caveat]:
        in_eval_mode = set(saved["in_eval_mode"])
        frozen = set(saved["frozen"])
        for name, child in named_modules(self._module).items():
            child.training = name not in in_eval_mode
        for name, parameter in named_parameters(self._module).items():
            parameter.requires_grad = name not in frozen and (parameter.is_floating_point() or parameter.is_complex())
            gradient = saved["gradients"].get(name)
            fits = gradient is not None and gradient.shape == parameter.shape
            parameter.grad = gradient.to(parameter.device) if gradient is not None and fits else None
        return []


def plain_name(name: str) -> str:
    """The same whether or not a module on the way has been wrapped."""
    if "._" not in name and not name.startswith("_"):  # As with most, and each save asks for all.
        return name
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def is_flat_parameter(value: object) -> bool:
    """Whether FSDP has made `value` of the module's own parameters."""
    return hasattr(value, "_is_flat_param")


def named_modules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {plain_name(name): child for name, child in module.named_modules()}


def named_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in module.named_parameters()}


def align_compiled_names(checkpoint: StateTree, module: torch.nn.Module) -> None:
    """Renames the saved weights, where the attempts disagree about what is compiled."""
    saved = checkpoint.get("state_dict", {})
    if not any("_orig_mod" in name for name in (*saved, *dict(module.named_modules()))):
        return
    keys = {plain_name(key): key for key in module.state_dict()}
    paths = {plain_name(path): path for path, _ in module.named_modules()}
    renamed = collections.OrderedDict((keys.get(plain_name(key), key), value) for key, value in saved.items())
    vars(renamed)["_metadata"] = {paths.get(plain_name(k), k): v for k, v in getattr(saved, "_metadata", {}).items()}
    checkpoint["state_dict"] = renamed
