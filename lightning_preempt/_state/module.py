"""What a module holds beside its state_dict."""

import collections
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypedDict

import torch

from lightning_preempt._io.keys import StateTree
from lightning_preempt._state.part import Caveat

# Under these names, torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class SavedModule(TypedDict, total=False):
    """What `ModuleState` stores, by the names of submodules and parameters."""

    in_eval_mode: list[str]
    frozen: list[str]
    gradients: dict[str, torch.Tensor]
    configured: dict[str, list[str]]  # The first two, as the script set them up. From format 3 on.


class ModuleState:
    """What is frozen or in eval mode, and the gradients where `has_gradients` says that they matter."""

    def __init__(self, module: torch.nn.Module, has_gradients: Callable[[], bool]) -> None:
        self._module = module
        self._has_gradients = has_gradients
        self._configured: dict[str, list[str]] = {}
        self.edits: list[tuple[str, str, str]] = []  # Each a name, and what it was and is.

    def note_setup(self) -> None:
        self._configured = self._flags()

    def adopt_setup(self, saved: SavedModule) -> None:
        """For a module that has been trained already."""
        self._configured = saved.get("configured", {})

    @contextmanager
    def watching_start(self) -> Iterator[None]:
        """What `on_train_start` does is part of the setup. What the sanity check before it has done is not."""
        before = self._flags()
        yield
        for kind, after in self._flags().items() if self._configured else ():
            changed = set(before[kind]) ^ set(after)
            self._configured[kind] = sorted({*self._configured[kind]} - changed | (changed & set(after)))

    def capture(self) -> SavedModule:
        parameters = named_parameters(self._module) if self._has_gradients() else {}
        gradients = {name: each.grad.detach() for name, each in parameters.items() if each.grad is not None}
        flags = self._flags()
        return {
            "in_eval_mode": flags["in_eval_mode"],
            "frozen": flags["frozen"],
            "gradients": gradients,
            "configured": self._configured,
        }

    def restore(self, saved: SavedModule) -> list[Caveat]:
        in_eval_mode = self._edited(saved, "in_eval_mode", ("in training mode", "in eval mode"))
        frozen = self._edited(saved, "frozen", ("trained", "frozen"))
        for name, child in named_modules(self._module).items():
            child.training = name not in in_eval_mode
        for name, parameter in named_parameters(self._module).items():
            parameter.requires_grad = name not in frozen and (parameter.is_floating_point() or parameter.is_complex())
            gradient = saved["gradients"].get(name)
            fits = (
                gradient is not None
                and gradient.shape == parameter.shape
                and (name not in frozen or name in saved["frozen"])
            )
            parameter.grad = gradient.to(parameter.device) if gradient is not None and fits else None
        return []

    def _flags(self) -> dict[str, list[str]]:
        return {
            "in_eval_mode": [name for name, child in named_modules(self._module).items() if not child.training],
            "frozen": [name for name, each in named_parameters(self._module).items() if not each.requires_grad],
        }

    def _edited(self, saved: SavedModule, kind: Literal["in_eval_mode", "frozen"], words: tuple[str, str]) -> set[str]:
        """The checkpoint's, but where this script's setup differs from the earlier one's."""
        trained = set(saved[kind])
        if not (saved.get("configured") and self._configured):
            return trained
        now = set(self._configured[kind])
        edited = now ^ set(saved["configured"][kind])
        result = trained - edited | (edited & now)
        live = named_parameters(self._module) if kind == "frozen" else named_modules(self._module)
        flipped = (name for name in live if (name in result) != (name in trained))
        self.edits += [(name or "the module", words[name in trained], words[name in result]) for name in flipped]
        return result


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
