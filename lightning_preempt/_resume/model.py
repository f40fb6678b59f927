"""What a module and its optimizers hold beside their state_dicts."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_preempt._tensors.flatten import is_plain_data

Layout = list[list[list[str | None]]]  # Optimizer, group, parameter.


def plain_name(name: str) -> str:
    """The same whether or not the module was given to `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_modules(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {plain_name(name): child for name, child in module.named_modules()}


def named_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in module.named_parameters()}


def align_compiled_names(checkpoint: dict[str, Any], module: torch.nn.Module) -> None:
    """Renames the saved weights, where the attempts disagree about what is compiled."""
    saved = checkpoint.get("state_dict", {})
    if not any("_orig_mod" in name for name in (*saved, *dict(module.named_modules()))):
        return
    keys = {plain_name(key): key for key in module.state_dict()}
    paths = {plain_name(path): path for path, _ in module.named_modules()}
    renamed: Any = collections.OrderedDict((keys.get(plain_name(key), key), value) for key, value in saved.items())
    renamed._metadata = {paths.get(plain_name(k), k): v for k, v in getattr(saved, "_metadata", {}).items()}
    checkpoint["state_dict"] = renamed


def capture(module: torch.nn.Module, *, gradients: bool) -> dict[str, Any]:
    parameters = named_parameters(module)
    return {
        "in_eval_mode": [name for name, child in named_modules(module).items() if not child.training],
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "gradients": {name: p.grad.detach() for name, p in parameters.items() if gradients and p.grad is not None},
    }


def restore(module: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    in_eval_mode, frozen = set(saved["in_eval_mode"]), set(saved["frozen"])
    for name, child in named_modules(module).items():
        child.training = name not in in_eval_mode
    for name, parameter in named_parameters(module).items():
        parameter.requires_grad_(name not in frozen and (parameter.is_floating_point() or parameter.is_complex()))
        gradient = saved["gradients"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)


def optimizer_layout(module: torch.nn.Module, optimizers: Sequence[Any]) -> Layout:
    names = {id(parameter): name for name, parameter in named_parameters(module).items()}
    return [[[names.get(id(p)) for p in group["params"]] for group in each.param_groups] for each in optimizers]


def arrange_optimizers(module: torch.nn.Module, optimizers: Sequence[Any], layout: Layout) -> None:
    """Gives the optimizers the parameter groups of `layout`, as unfreezing a layer adds one in mid-run."""
    parameters: dict[Any, torch.nn.Parameter] = named_parameters(module)
    for optimizer, wanted, present in zip(optimizers, layout, optimizer_layout(module, optimizers), strict=False):
        if wanted != present and all(name in parameters for group in wanted for name in group):
            settings = [*optimizer.param_groups, *[optimizer.defaults] * len(wanted)]
            optimizer.param_groups = [
                {**group, "params": [parameters[name] for name in names]}
                for group, names in zip(settings, wanted, strict=False)
            ]


def filled_lists(module: torch.nn.Module, except_for: Collection[str] = ()) -> dict[str, list[Any]]:
    return {name: held for name, held in vars(module).items() if type(held) is list and held and name not in except_for}


def capture_outputs(module: torch.nn.Module, constants: Collection[str]) -> dict[str, Any]:
    """The lists in which a module collects its steps' outputs for `on_train_epoch_end`."""
    outputs = {}
    for name, held in filled_lists(module, constants).items():
        if not is_plain_data(held[0]):
            continue
        on_device: list[bool] = []
        apply_to_collection(held[0], torch.Tensor, lambda tensor, seen=on_device: seen.append(not tensor.is_cpu))
        outputs[name] = (held, any(on_device))
    return outputs


def restore_outputs(module: Any, saved: Mapping[str, Any]) -> None:
    for name, (held, on_device) in saved.items():
        if not getattr(module, name, None):
            moved = apply_to_collection(held, torch.Tensor, lambda tensor: tensor.to(module.device))
            setattr(module, name, moved if on_device else held)
