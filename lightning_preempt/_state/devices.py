"""Which tensors were on the accelerator. A checkpoint loads to the host, and each must go back where it was."""

import itertools
from typing import TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection

T = TypeVar("T")
Placement = list[bool] | bool  # For each tensor in turn. Earlier checkpoints have one answer for all.


def placement_of(tree: object) -> list[bool]:
    found: list[bool] = []
    apply_to_collection(tree, torch.Tensor, lambda tensor: found.append(not tensor.is_cpu), allow_frozen=True)
    return found


def placed(tree: T, placement: Placement, device: torch.device) -> T:
    """Copies, because tensors that happened to be one object must not be summed into twice."""
    answers = itertools.repeat(placement) if isinstance(placement, bool) else iter(placement)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device if next(answers, False) else "cpu", copy=True)

    moved: T = apply_to_collection(tree, torch.Tensor, move, allow_frozen=True)
    return moved
