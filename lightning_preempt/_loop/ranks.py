"""The ranks of a loop, which no Trainer has launched or checked."""

import os

import torch.distributed as dist

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._log import listed
from lightning_preempt._ranks.ranks import Ranks


def rank_and_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ:
        raise ConfigurationError(
            "This process is one of several ranks, and has no process group yet. Call init_process_group or "
            "fabric.launch before PreemptLoop."
        )
    return 0, 1


def require_agreement(ranks: Ranks, mine: dict[str, object]) -> None:
    everyone = ranks.gather(mine)
    first = everyone[0]
    for rank, theirs in enumerate(everyone):
        differences = [f"{name}: {first[name]} and {theirs[name]}" for name in mine if theirs[name] != first[name]]
        if differences:
            raise ConfigurationError(
                f"Ranks 0 and {rank} disagree about {listed(differences)}. Make the same PreemptLoop on every rank."
            )
