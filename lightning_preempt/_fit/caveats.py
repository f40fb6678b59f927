"""Tells the user what a resume has put back, and what keeps it from being exact."""

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._fit.identity import TrainingIdentity
from lightning_preempt._io.objects import ScriptClasses
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning.restore import Report
from lightning_preempt._lightning.workarounds import validates_by_clock
from lightning_preempt._log import listed, log, printable
from lightning_preempt._state.part import Caveat

UNSEEDED = (
    "The script does not seed its generators, so what it draws before `fit`, such as a random_split, will change "
    "after a restart, and validation data may leak into training. Call lightning.seed_everything first."
)
_MAX_NAMES = 40


def report_resume(
    trainer: Trainer,
    ranks: Ranks,
    report: Report,
    identity: TrainingIdentity,
    classes: ScriptClasses | None,
    *,
    trains_on: bool,
) -> None:
    """One line for what was put back, and one warning for all that any rank has found."""
    caveats = [*report.caveats, *(_about_set_up(trainer, identity) if trains_on else ())]
    caveats += [
        f"{place} is a {kind}, which this script has not made, so it got a stand-in"
        for place, kind in (classes.missing if classes else {}).items()
    ]
    gathered = ranks.gather((caveats, report.attributes.lost + report.attributes.homeless * trains_on))
    if ranks.rank > 0:
        return
    if names := list(dict.fromkeys(report.attributes.put_back)):
        log.info(
            f"Put back what training had changed: {listed(names, _MAX_NAMES, ', ')}. exclude_state= turns that off."
        )
    if changes := [f"{name} from {old} to {new}" for name, (old, new) in report.kept_settings.items()]:
        log.warning(f"on_train_start now changes {listed(changes)}, which it did not do before. That stands.")
    caveats = list(dict.fromkeys(caveat for found, _ in gathered for caveat in found))
    if lost := list(dict.fromkeys(name for _, found in gathered for name in found)):
        caveats.append(
            f"training has changed what we cannot keep ({listed(lost, _MAX_NAMES)}), so nothing else in those objects "
            "was put back. Save it in on_save_checkpoint or state_dict, or name it in exclude_state= if it does not "
            "matter"
        )
    if caveats:
        log.warning(printable(f"The resumed run may no longer be bit-identical: {'; '.join(caveats)}."))


def report_changes(identity: TrainingIdentity) -> None:
    if changes := identity.changed_hyperparameters():
        log.warning(f"Hyperparameters have changed since the checkpoint: {listed(changes)}.")
    if changes := identity.other_changes():
        log.warning(
            f"The script has changed since the checkpoint: {listed(changes)}. The checkpoint's weights "
            "and optimizer settings are used. To change a rate, set it in on_train_start."
        )


def _about_set_up(trainer: Trainer, identity: TrainingIdentity) -> list[Caveat]:
    caveats, now, is_on_cpu = [], identity.record, trainer.strategy.root_device.type == "cpu"
    before = identity.stored or now
    if before["seed"] != now["seed"]:
        caveats.append("the seed has changed, and with it whatever the script drew before `fit`")
    if is_on_cpu and before["threads"] != now["threads"]:
        caveats.append(f"torch had {before['threads']} threads and has {now['threads']}, so it sums in another order")
    if not is_on_cpu and not torch.are_deterministic_algorithms_enabled():
        caveats.append("kernels may be nondeterministic without Trainer(deterministic=True)")
    recurrent = (each for each in trainer.lightning_module.modules() if isinstance(each, torch.nn.RNNBase))
    if not is_on_cpu and torch.backends.cudnn.enabled and any(rnn.dropout and rnn.num_layers > 1 for rnn in recurrent):
        caveats.append("cuDNN keeps an RNN's dropout state to itself, so use nn.Dropout between single layers")
    if validates_by_clock(trainer):
        caveats.append("validation is due by the clock")
    return caveats
