"""Tells the user where a job starts, what a resume has put back, and what keeps it from being exact."""

import shlex
from collections.abc import Sequence

import torch

from lightning_preempt._log import counted, listed, log, printable
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._platforms import job_ids
from lightning_preempt._platforms.job_ids import Source
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.choice import Choice
from lightning_preempt._session.identity import Identity
from lightning_preempt._session.state import Report
from lightning_preempt._session.training import Training
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import Edit
from lightning_preempt._state.part import Caveat
from lightning_preempt._values.objects import ScriptClasses

UNSEEDED = (
    "The script does not seed its generators, so what it draws before `fit` will change after a restart. For an exact "
    "resume, call lightning.seed_everything first."
)
WITHOUT_ATTRIBUTES = (
    "The last two launches failed alike after their attributes were put back, so this one gets only its layers and "
    "generators. If it works, name the attribute that belongs to the old process in exclude_state=."
)
_MAX_NAMES = 40
_MAX_EDITS = 20


def report_start(settings: Settings, manager: CheckpointManager, choice: Choice, warm_start: object) -> None:
    search = manager.search
    job = "the next training of " * (choice.identity["place"]["after"] is not None)
    job += f"{settings.label} ({settings.job_id.source})"
    say = log.info if settings.auto_resume and not (search.damaged or search.diverged or choice.reason) else log.warning
    start = printable(str(warm_start)) if warm_start else "scratch"
    if search.name:
        reasons = [f"{len(search.damaged)} damaged"] if search.damaged else []
        reasons += [f"{len(search.diverged)} with NaN or infinite weights"] if search.diverged else []
        cost = f" Passing over {' and '.join(reasons)} cost {counted(search.steps_lost, 'step')}." if reasons else ""
        state = "where it had finished" if manager.last_summary.get("finished") else "its newest valid checkpoint"
        unused = " It takes the place of ckpt_path." if warm_start else ""
        say(f"Resuming {job} from step {search.name.step}, {state}.{cost}{unused}")
    elif choice.reason:
        say(
            f"Starting another training in {settings.label} from {start}, beside one that {choice.reason}: "
            f"{listed(choice.differences)}. To go on from that one instead, pass its checkpoint as ckpt_path."
        )
    else:
        say(f"Starting {job} from {start}: {_why_it_starts(settings, manager)}")


def report_edits(edits: Sequence[Edit], step: int) -> None:
    if edits:
        log.warning(f"The script has changed, and that takes effect from step {step}: {listed(edits, _MAX_EDITS)}.")


def report_nothing_to_train(settings: Settings) -> None:
    log.warning(
        f"Nothing will be trained, because {settings.label} has come to its end. To train it further, raise its limit. "
        + how_to_start_over(settings)
    )


def how_to_start_over(settings: Settings) -> str:
    command = printable(f"lightning-preempt rewind {shlex.quote(settings.job_url)} --to-step 0 --yes")
    return f"To train anew, give it its own name=, or run `{command}`."


def _why_it_starts(settings: Settings, manager: CheckpointManager) -> str:
    history = manager.search.history
    if not settings.auto_resume:
        return "auto_resume is off, so every retry will start over too."
    if manager.has_discarded:
        return "the scheduler of trials has handed in a checkpoint that is newer than ours, or from another trial."
    if history.candidates(manager.fit):
        return 'none of its checkpoints is usable, and on_corrupt is "restart".'
    if history.committed or history.unlisted:
        return f"there is no checkpoint of this training in {printable(settings.job_url)}."
    by_command = settings.job_id.named_by is Source.COMMAND and settings.job_id.formerly
    hint = f" Other arguments make another job. To go on with one, set {job_ids.VARIABLE}." if by_command else ""
    return f"there is no checkpoint in {printable(settings.job_url)}.{hint}"


def report_resume(
    training: Training,
    ranks: Ranks,
    report: Report,
    identities: tuple[Identity, Identity],
    classes: ScriptClasses | None,
    *,
    trains_on: bool,
) -> None:
    """One line for what was put back and left, and one warning for all that any rank has found."""
    attributes = report.attributes
    own = [*report.caveats, *(_about_set_up(training, *identities) if trains_on else ())]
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


def _is_the_scripts(name: str) -> bool:
    """A library's private attributes, and the epoch that a framework gives each sampler, are no news."""
    return "._" not in name and not name.endswith("sampler.epoch")


def _about_set_up(training: Training, before: Identity, now: Identity) -> list[Caveat]:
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
