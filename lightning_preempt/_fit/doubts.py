"""What, in the way that a fit is set up, keeps a resume from being exact."""

import os
from collections.abc import Mapping
from typing import Any

import torch

UNSEEDED = (
    "The script does not seed its generators, so what it draws before `fit`, such as a random_split, will differ "
    "after a restart, and validation data may leak into training. Call lightning.seed_everything first."
)


def is_unseeded() -> bool:
    """Torch seeds itself with 64 random bits, and people choose small numbers."""
    return "PL_GLOBAL_SEED" not in os.environ and torch.initial_seed() >= 1 << 32


def conditions() -> dict[str, int]:
    """Taken before a restore changes the seed."""
    return {"seed": torch.initial_seed(), "threads": torch.get_num_threads()}


def about_trainer(trainer: Any, before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    doubts = []
    if before["seed"] != now["seed"]:
        doubts.append("the seed has changed, and with it whatever the script drew before `fit`")
    if trainer.strategy.root_device.type == "cpu" and before["threads"] != now["threads"]:
        doubts.append(f"torch had {before['threads']} threads and has {now['threads']}, so it sums in another order")
    if trainer.strategy.root_device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        doubts.append("kernels may be nondeterministic without Trainer(deterministic=True)")
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        doubts.append("validation is due by the clock")
    return doubts
