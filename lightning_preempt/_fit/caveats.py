"""Tells the user what keeps a resume from being exact."""

import os

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._fit.identity import RunConditions, TrainingIdentity
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning.workarounds import validates_by_clock
from lightning_preempt._log import log
from lightning_preempt._state.part import Caveat


def run_conditions() -> RunConditions:
    """Call before a restore changes the seed."""
    return {"seed": torch.initial_seed(), "threads": torch.get_num_threads()}


def warn_if_unseeded() -> None:
    # Torch seeds itself with 64 random bits, and people choose small numbers.
    if "PL_GLOBAL_SEED" not in os.environ and torch.initial_seed() >= 1 << 32:
        log.warning(
            "The script does not seed its generators, so what it draws before `fit`, such as a random_split, will "
            "differ after a restart, and validation data may leak into training. Call lightning.seed_everything first."
        )


def warn(trainer: Trainer, ranks: Ranks, found: list[Caveat], identity: TrainingIdentity) -> None:
    """One warning for what the restore has `found` on any rank, and for what the fit's set-up adds to that."""
    caveats, now, is_on_cpu = list(found), identity.record, trainer.strategy.root_device.type == "cpu"
    before = identity.stored or now
    if before["seed"] != now["seed"]:
        caveats.append("the seed has changed, and with it whatever the script drew before `fit`")
    if is_on_cpu and before["threads"] != now["threads"]:
        caveats.append(f"torch had {before['threads']} threads and has {now['threads']}, so it sums in another order")
    if not is_on_cpu and not torch.are_deterministic_algorithms_enabled():
        caveats.append("kernels may be nondeterministic without Trainer(deterministic=True)")
    if validates_by_clock(trainer):
        caveats.append("validation is due by the clock")
    everywhere = dict.fromkeys(caveat for each in ranks.gather(caveats) for caveat in each)
    if ranks.rank == 0 and everywhere:
        log.warning(f"The resumed run may no longer be bit-identical: {'; '.join(everywhere)}.")
    if ranks.rank == 0 and (changes := identity.changed_hyperparameters()):
        log.warning(f"Hyperparameters differ from the checkpoint's: {changes}.")
