"""The auto-resume hook: job ID, newest valid checkpoint, restore, claim, check."""

import time
from collections.abc import Iterator
from dataclasses import replace

from lightning_preempt._artifacts.restorer import ArtifactRestorer
from lightning_preempt._artifacts.trackers import runs_in_use
from lightning_preempt._checks.fingerprint import Quantity
from lightning_preempt._checks.verdict import Change
from lightning_preempt._fit import caveats
from lightning_preempt._fit.ckpt_path import load_warm_start
from lightning_preempt._fit.controller import SaveController
from lightning_preempt._fit.identity import TrainingIdentity, run_conditions
from lightning_preempt._fit.protected_fit import ProtectedFit
from lightning_preempt._fit.resume_check import ResumeCheck
from lightning_preempt._fit.sequence import Training
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._lightning.choices import changed_hyperparameters, code_and_workers, trainer_arguments
from lightning_preempt._lightning.launchers import allow_saved_config
from lightning_preempt._log import counted, log, printable
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._manager.policy import SavePolicy
from lightning_preempt._platforms.schedulers import shortest_notice, sign_of_retry
from lightning_preempt._store.job import AttemptStart
from lightning_preempt._store.unexpanded import VARIABLE

UPLOAD_GRACE_SECONDS = 10.0  # After Ctrl+C or an exception.


def auto_resume(fit: ProtectedFit) -> Iterator[None]:
    """Takes a fit from `setup` to its first step. Lightning has work to do at each `yield`."""
    trainer, loop, ranks, began = fit.trainer, fit.loop, fit.ranks, time.monotonic()
    conditions, choices = run_conditions(), trainer_arguments(trainer)

    # 1. The job ID. Rank 0 decides: a launcher may not hand the others all that the ID is made from.
    settings = fit.settings = replace(fit.settings, job_id=ranks.on_first(lambda: fit.settings.job_id))
    manager = fit.manager = CheckpointManager(settings, ranks)
    allow_saved_config(trainer, ranks, lambda: bool(manager.job.recorded_attempts()))
    yield  # Lightning configures the model.

    # 2. The newest valid checkpoint of this training, which is one in the job's sequence.
    identity = TrainingIdentity(loop.state, settings, conditions)
    training = fit.training = Training(loop.state, settings, ranks, identity)
    target = LoadTarget(loop.state.strategy.templates(), classes := loop.state.script.classes())
    checkpoint = manager.load_latest(training.number, target, training.goes_on_from)
    summary = checkpoint.manifest.summary if checkpoint else {}
    if checkpoint and manager.search.name:
        identity.check_model(checkpoint)
        training.note_checkpoint(manager.search.name)

    # 3. The restore: the run's local files, and then the state. Without a checkpoint, `ckpt_path` is the start.
    artifacts = ArtifactRestorer(trainer, settings, manager.job, fit.patches)
    artifacts.restore(checkpoint, ranks)
    if ranks.rank == 0:
        _log_start(fit, manager, checkpoint)
        if not identity.record["is_seeded"]:
            log.warning(caveats.UNSEEDED)
    if checkpoint := checkpoint or load_warm_start(loop.ckpt_path, settings, ranks, target):
        loop.restore(checkpoint)
    del checkpoint, target  # Or the weights would stay in memory twice.
    yield  # Lightning loads the state and runs the start hooks, and `Restore` puts back the rest.

    identity.note_optimizers()
    if loop.has_ended and not any(name.fit > training.number for name in manager.search.history.candidates()):
        if changes := ranks.on_first(lambda: identity.changed_hyperparameters() + identity.other_changes()):
            raise identity.refusal(changes)
    elif ranks.rank == 0:
        caveats.report_changes(identity)
    if loop.report:
        caveats.report_resume(trainer, ranks, loop.report, identity, classes, trains_on=not loop.has_ended)
    del classes
    if loop.has_ended:
        return

    # 4. The claim. Only now, so that a launch which fails to restore cannot stop a healthy one.
    fit.monitor.signals.reclaim()
    record: AttemptStart = {
        "step": trainer.global_step,
        "name": settings.name,
        "from_summary": summary,
        "restoring_seconds": time.monotonic() - began,
        "event_files": artifacts.event_files,
        "trackers": runs_in_use(trainer, settings),
    }
    manager.claim(record, artifacts.uploader() if ranks.rank == 0 else None)
    ranks.start_heartbeat()
    training.note_start()
    fit.cleanup.callback(manager.close, UPLOAD_GRACE_SECONDS)
    notice = (settings.grace_seconds, "grace_period") if settings.grace_seconds else shortest_notice(fit.cloud)
    policy = SavePolicy(settings, trainer.global_step, summary.get("trained_seconds", 0.0), notice, fit.save_request)
    check = ResumeCheck(fit.recorder, {**choices, **code_and_workers(trainer)}, manager.job, manager.attempt, ranks)
    fit.controller = SaveController(
        loop.state, identity.record, manager, policy, ranks, fit.monitor, fit.shutdown, check
    )
    fit.cleanup.callback(fit.controller.close)

    # 5. The check. It ends after the first step.
    if manager.search.name and loop.report and identity.stored:
        changes_made = changed_hyperparameters(
            trainer, identity.stored["hyperparameters"], identity.record["hyperparameters"]
        )
        changes_made += [Change(Quantity.COUNTERS, name) for name in loop.report.kept_settings]
        check.expect(manager.search.name, changes_made, is_resized=loop.report.is_resized)


def _log_start(fit: ProtectedFit, manager: CheckpointManager, checkpoint: Checkpoint | None) -> None:
    settings, search, ckpt_path = fit.settings, manager.search, fit.loop.ckpt_path
    job = f"training {manager.fit} of " * (manager.fit > 1) + f"{settings.label} ({settings.job_id.source})"
    say = log.info if settings.auto_resume and not (search.damaged or search.diverged) else log.warning
    if checkpoint and search.name:
        reasons = [f"{len(search.damaged)} damaged"] if search.damaged else []
        reasons += [f"{len(search.diverged)} with NaN or infinite weights"] if search.diverged else []
        cost = f" Passing over {' and '.join(reasons)} cost {counted(search.steps_lost, 'step')}." if reasons else ""
        state = (
            "where it had finished" if checkpoint.manifest.summary.get("finished") else "its newest valid checkpoint"
        )
        unused = " It takes the place of ckpt_path." if ckpt_path else ""
        say(f"Resuming {job} from step {search.name.step}, {state}.{cost}{unused}")
    else:
        if not settings.auto_resume:
            why = "auto_resume is off, so every retry will start over too"
        elif search.history.candidates(manager.fit):
            why = 'none of its checkpoints is usable, and on_corrupt is "restart"'
        else:
            why = f"there is no checkpoint in {printable(settings.job_url)}"
        say(f"Starting {job} from {printable(str(ckpt_path)) if ckpt_path else 'scratch'}: {why}.")
    is_new = not (search.history.attempts or search.history.launches)
    if is_new and not settings.name and (variable := sign_of_retry()):
        log.warning(
            f"{variable} says that this job has run before, but the store has no trace of it, so it may be making no "
            "progress. Check that dirpath outlives the machine, that its mount is there, and that the job ID is stable."
        )
    if is_new and (variable_in_id := VARIABLE.search(settings.label)):
        log.warning(f"{variable_in_id[0]} in the job ID or name is not expanded, so other jobs may share this folder.")
