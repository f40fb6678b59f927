"""Tells the user where a job starts, what a resume has put back, and what keeps it from being exact."""

import torch

from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._log import counted, listed, log, printable
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._platforms.schedulers import sign_of_retry
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.identity import TrainingIdentity
from lightning_preempt._session.state import Report
from lightning_preempt._session.training import Training
from lightning_preempt._settings import Settings
from lightning_preempt._state.part import Caveat
from lightning_preempt._store.unexpanded import VARIABLE
from lightning_preempt._values.objects import ScriptClasses

_UNSEEDED = (
    "The script does not seed its generators, so what it draws before `fit`, such as a random_split, will change "
    "after a restart, and validation data may leak into training. Call lightning.seed_everything first."
)
WITHOUT_ATTRIBUTES = (
    "The last two launches failed alike after their attributes were put back, so this one gets only its layers and "
    "generators. If it works, name the attribute that belongs to the old process in exclude_state=."
)
_MAX_NAMES = 40


def report_start(
    settings: Settings, manager: CheckpointManager, checkpoint: Checkpoint | None, warm_start: object, is_seeded: bool
) -> None:
    search = manager.search
    job = f"training {manager.fit} of " * (manager.fit > 1) + f"{settings.label} ({settings.job_id.source})"
    say = log.info if settings.auto_resume and not (search.damaged or search.diverged) else log.warning
    if checkpoint and search.name:
        reasons = [f"{len(search.damaged)} damaged"] if search.damaged else []
        reasons += [f"{len(search.diverged)} with NaN or infinite weights"] if search.diverged else []
        cost = f" Passing over {' and '.join(reasons)} cost {counted(search.steps_lost, 'step')}." if reasons else ""
        is_finished = checkpoint.manifest.summary.get("finished")
        state = "where it had finished" if is_finished else "its newest valid checkpoint"
        unused = " It takes the place of ckpt_path." if warm_start else ""
        say(f"Resuming {job} from step {search.name.step}, {state}.{cost}{unused}")
    else:
        if not settings.auto_resume:
            why = "auto_resume is off, so every retry will start over too"
        elif search.history.candidates(manager.fit):
            why = 'none of its checkpoints is usable, and on_corrupt is "restart"'
        else:
            why = f"there is no checkpoint in {printable(settings.job_url)}"
        say(f"Starting {job} from {printable(str(warm_start)) if warm_start else 'scratch'}: {why}.")
    if not (search.history.attempts or search.history.launches):
        _report_doubts_about_new_job(settings)
    if not is_seeded:
        log.warning(_UNSEEDED)


def report_changes(identity: TrainingIdentity) -> None:
    if changes := identity.changed_hyperparameters():
        log.warning(f"Hyperparameters have changed since the checkpoint: {listed(changes)}.")
    if changes := identity.other_changes():
        log.warning(
            f"The script has changed since the checkpoint: {listed(changes)}. The checkpoint's weights "
            "and optimizer settings are used. To change a rate, set it in on_train_start."
        )


def report_resume(
    training: Training,
    ranks: Ranks,
    report: Report,
    identity: TrainingIdentity,
    classes: ScriptClasses | None,
    *,
    trains_on: bool,
) -> None:
    """One line for what was put back and left, and one warning for all that any rank has found."""
    attributes = report.attributes
    own = [*report.caveats, *(_about_set_up(training, identity) if trains_on else ())]
    for place, kind in classes.missing.items() if classes else ():
        own.append(f"{place} is a {kind}, which this script has not made, so it got a stand-in")
    gathered = ranks.gather((own, attributes.lost + attributes.homeless * trains_on, attributes.left))
    if ranks.rank > 0:
        return
    caveats, lost, left = (list(dict.fromkeys(line for found in gathered for line in found[at])) for at in range(3))
    sentences = []
    if names := list(filter(_is_the_scripts, attributes.put_back)):
        sentences.append(f"Put back what training had changed: {listed(names, _MAX_NAMES, ', ')}.")
    if trains_on and (names := list(filter(_is_the_scripts, left))):
        sentences.append(f"Left to the script: {listed(names, _MAX_NAMES)}.")
    if sentences:
        log.info(f"{' '.join(sentences)} include_state= and exclude_state= overrule that.")
    if lost:
        caveats.append(
            f"training has changed what we cannot keep ({listed(lost, _MAX_NAMES)}). Save it in on_save_checkpoint or "
            "state_dict, name it in include_state= if it is only large, or in exclude_state= if it does not matter"
        )
    if caveats:
        log.warning(printable(f"The resumed run may no longer be bit-identical: {'; '.join(caveats)}."))


def _report_doubts_about_new_job(settings: Settings) -> None:
    if not settings.name and (variable := sign_of_retry()):
        log.warning(
            f"{variable} says that this job has run before, but the store has no trace of it, so it may be making no "
            "progress. Check that dirpath outlives the machine, that its mount is there, and that the job ID is stable."
        )
    if variable_in_id := VARIABLE.search(settings.label):
        log.warning(f"{variable_in_id[0]} in the job ID or name is not expanded, so other jobs may share this folder.")


def _is_the_scripts(name: str) -> bool:
    """A library's private attributes, and the epoch that a framework gives each sampler, are no news."""
    return "._" not in name and not name.endswith("sampler.epoch")


def _about_set_up(training: Training, identity: TrainingIdentity) -> list[Caveat]:
    now = identity.record
    before = identity.stored or now
    caveats = []
    if before["seed"] != now["seed"]:
        caveats.append("the seed has changed, and with it whatever the script drew before `fit`")
    if training.device.type != "cpu":
        caveats += _about_accelerator(training.module)
    elif before["threads"] != now["threads"]:
        caveats.append(f"torch had {before['threads']} threads and has {now['threads']}, so it sums in another order")
    return caveats + training.caveats()


def _about_accelerator(module: torch.nn.Module) -> list[Caveat]:
    caveats = []
    if not torch.are_deterministic_algorithms_enabled():
        caveats.append("kernels may be nondeterministic without Trainer(deterministic=True)")
    recurrent = (each for each in module.modules() if isinstance(each, torch.nn.RNNBase))
    if torch.backends.cudnn.enabled and any(rnn.dropout and rnn.num_layers > 1 for rnn in recurrent):
        caveats.append("cuDNN keeps an RNN's dropout state to itself, so use nn.Dropout between single layers")
    return caveats
