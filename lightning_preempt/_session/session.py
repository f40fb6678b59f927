"""One protected training, from the job's ID to its last save. A driver calls the methods in their order."""

import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Literal, cast

from lightning_preempt import _activity
from lightning_preempt._artifacts.restorer import ArtifactRestorer
from lightning_preempt._errors import PreemptError, SupersededError
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.read_ahead import ReadAhead
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._log import listed, log
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._manager.policy import SavePolicy, SaveRequest
from lightning_preempt._platforms import notices, schedulers
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session import messages
from lightning_preempt._session.attempt import RunningAttempt
from lightning_preempt._session.identity import run_conditions, shortened
from lightning_preempt._session.reporter import Reporter
from lightning_preempt._session.rerun import Rerun
from lightning_preempt._session.resume_check import ResumeCheck
from lightning_preempt._session.safety_net import SafetyNet
from lightning_preempt._session.state import Report, TrainingState
from lightning_preempt._session.supervisor import Supervisor
from lightning_preempt._session.training import Boundary, BoundaryKind, Launcher, Training
from lightning_preempt._session.warm_start import load_if_ours
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import Edit
from lightning_preempt._state.splits import Splits
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Summary
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.records import AttemptStart, Beat
from lightning_preempt._store.store import Store
from lightning_preempt._values.objects import ScriptClasses

UPLOAD_GRACE_SECONDS = 10.0  # After Ctrl+C or an exception.
_OUTCOMES = {KeyboardInterrupt: "interrupted", SupersededError: "superseded"}


class Session:
    """Takes over `ranks`, and gives up all that it holds in `close`. Every rank makes the same calls.

    The driver has `monitor` listen for signals before it calls `open`.
    """

    # From `auto_resume` on.
    _rerun: Rerun
    _state: TrainingState

    def __init__(self, settings: Settings, training: Training, io: ShardedIO, ranks: Ranks, launcher: Launcher) -> None:
        if ranks.rank == 0 and (obstacle := schedulers.obstacle_to_last_save(settings.grace_seconds)):
            log.warning(obstacle)
        settings = replace(settings, grace_seconds=schedulers.effective_grace(settings.grace_seconds))
        self.settings = settings
        self.attempt: RunningAttempt | None = None  # Once the job is claimed.
        self._training = training
        self._io = io
        self._ranks = ranks
        self._began = time.monotonic()
        self._conditions = run_conditions()
        self._save_request = SaveRequest()
        self._manager: CheckpointManager | None = None
        self._summary: Summary = {}  # Of the checkpoint that is resumed.
        self._classes: ScriptClasses | None = None  # During the resume.
        self._safety_net: SafetyNet | None = None
        self._reporter: Reporter | None = None
        self._artifacts: ArtifactRestorer | None = None
        self._cloud = notices.choose_cloud(settings.notices)
        self.monitor = PreemptionMonitor(self._cloud if launcher.is_first_on_machine else None)
        self.supervisor = Supervisor(settings, ranks, self.monitor, launcher)
        self._cleanup = ExitStack()
        self._cleanup.callback(ranks.leave)
        self._cleanup.callback(self.monitor.signals.close)
        self._cleanup.callback(self.supervisor.close)

    @property
    def manager(self) -> CheckpointManager:
        assert self._manager is not None
        return self._manager

    @property
    def reporter(self) -> Reporter:
        assert self._reporter is not None
        return self._reporter

    def open(self) -> None:
        """Checks that the job's store works. Rank 0 decides the ID: a launcher may not hand it to the others."""
        self.settings = replace(self.settings, job_id=self._ranks.on_first(lambda: self.settings.job_id))
        self._io.connect(self._ranks)
        self._manager = CheckpointManager(self.settings, self._io, self._ranks)
        self._reporter = Reporter(
            self._manager, self._ranks, self.supervisor.hangs, self.settings.storage_options, self._training.secrets()
        )
        self.supervisor.reporter = self._reporter

    def has_earlier_attempt(self) -> bool:
        """For rank 0. One under the ID that an earlier version gave the job counts too."""
        settings = self.settings
        former = replace(
            settings, job_id=settings.job_id._replace(value=settings.job_id.formerly or settings.job_id.value)
        )
        stores = (Store.open(url, settings.storage_options) for url in {settings.job_url, former.job_url})
        return any(Job(store).recorded_attempts() for store in stores)

    def auto_resume(self, warm_start: object = None, ahead: ReadAhead | None = None) -> Checkpoint | None:
        """Finds, verifies and returns this training's newest valid checkpoint, and brings back the run's local files.

        Without one, it returns `warm_start` if that is the URL of one of ours. The driver then loads the result.
        """
        training = self._training
        ranks = self._ranks
        sources = training.artifact_sources()
        rerun = self._rerun = Rerun(training, self.settings, self._conditions, ranks)
        if rerun.settings.job_url != self.settings.job_url:
            self.manager.job.store.delete_if_empty()
            self._manager = self.reporter.manager = CheckpointManager(rerun.settings, self._io, ranks)
        settings = self.settings = rerun.settings
        manager = self.manager
        self._classes = training.classes()
        target = LoadTarget(training.templates(), self._classes, training.frozen_weights(), ahead)
        checkpoint = manager.load_latest(rerun.choice.number, target, rerun.choice.goes_on_from)
        if ahead:
            ahead.close()
        if warm_start and ranks.on_first(lambda: rerun.prefers_handed_in(warm_start, checkpoint)) and checkpoint:
            checkpoint = None
            manager.discard_loaded()
        if checkpoint and manager.search.name:
            rerun.note_loaded(checkpoint, manager.search.name, manager.search.history)
            self._summary = checkpoint.manifest.summary
            self._spread_safety_net(checkpoint, manager.search.name)
            self._put_back_splits(checkpoint)

        self._artifacts = ArtifactRestorer(sources, settings, manager.patient_job, manager.job)
        self._artifacts.restore(checkpoint, manager.search.name, ranks)
        if ranks.rank == 0:
            messages.report_start(settings, manager, rerun.choice, warm_start)
            if not rerun.is_seeded:
                log.warning(messages.UNSEEDED)

        is_warm_start = checkpoint is None
        checkpoint = checkpoint or load_if_ours(warm_start, settings, self._io, ranks, target)
        is_resuming = bool(checkpoint and KEY in checkpoint.state)
        if checkpoint and is_resuming and is_warm_start:
            rerun.note_loaded(checkpoint, None, manager.search.history)
            if not rerun.is_seeded:  # Otherwise other subsets are what the user wants of this fork.
                self._put_back_splits(checkpoint)
        self._state = TrainingState(training, ranks, rerun.now, self._splits.parts, is_resuming=is_resuming)
        if checkpoint:
            resume = rerun.resume(is_warm_start=is_warm_start)
            scope = training.baseline.scope
            scope.restores_precision = scope.restores_attributes and not resume.is_edited
            training.accept(checkpoint.state, resume)
            if is_resuming:
                self._state.expect(checkpoint.state)
        return checkpoint

    @property
    def has_to_end(self) -> bool:
        """Whether the checkpoint that is resumed was taken before the training had finished."""
        return bool(self._summary) and not self._summary.get("finished")

    def after_load(self) -> None:
        """The script's load hooks have run."""
        self._state.after_load()

    def after_set_up(self) -> None:
        """The model is on its device, and the optimizers are made."""
        self._state.after_set_up()

    def repeatable(self, name: Literal["training", "epoch"]) -> AbstractContextManager[None]:
        """Around what the script does at the start of training or of an epoch, which a resume runs again."""
        return self._state.starting_training() if name == "training" else self._state.starting_epoch()

    def begin(self, *, trains_on: bool = True) -> None:
        """After the start hooks: puts the state back, goes to the position in the data, and claims the job."""
        rerun = self._rerun
        ranks = self._ranks
        report = self._state.restore(rerun.edited_numbers(), trains_on=trains_on)
        edits: list[Edit] = []
        if report:
            if self.manager.search.name and rerun.before.get("ranks") == ranks.size:
                rerun.refuse_other_split(self._training.data.split_otherwise())
            rerun.require_same_work(trains_on=trains_on)
            edits = list(dict.fromkeys(rerun.early_edits() + rerun.data_edits() + report.edits))
            if ranks.rank == 0 and trains_on:
                messages.report_edits([edit for edit in edits if edit.name != "the seed"], self._training.step)
            identities = rerun.before, rerun.now
            messages.report_resume(self._training, ranks, report, identities, self._classes, trains_on=trains_on)
        self._classes = None
        if trains_on:  # Only now, so that a launch which fails to restore cannot stop a healthy one.
            self._claim(report, edits)
        elif self._summary and ranks.rank == 0:
            messages.report_nothing_to_train(self.settings)
            self.manager.forget_failures()

    def boundary(self, where: Boundary) -> None:
        """Saves if that is due. After a preemption, it raises `SystemExit`."""
        stop = self.attempt.on_boundary(where) if self.attempt else None
        if stop:
            self.supervisor.stop(*stop)
        assert self._artifacts is not None
        if where.kind in (BoundaryKind.LAST, BoundaryKind.END):
            self._artifacts.settle()
        elif self.attempt and self.attempt.has_stepped:
            self._artifacts.after_step()
        if where.kind is BoundaryKind.END:
            self._rerun.note_finished(self.manager.status().committed)

    def close_window_early(self) -> None:
        """This batch ends its accumulation window, and another rank's may go on."""
        if self.attempt:
            self.attempt.close_window_early()

    def before_update(self) -> None:
        """An optimizer is about to change what the last save may still be copying."""
        if self.attempt:
            self.attempt.before_update()

    def stop_if_preempted(self) -> None:
        """Between two batches of a validation."""
        _activity.note()
        self.supervisor.stop_if_nothing_is_unsaved()

    def note_cut_short(self) -> None:
        """After the batch at which a limit ends the training within an epoch."""
        self._state.note_cut_short()

    def request_save(self) -> None:
        self._save_request.is_open = True

    def close(self, error: BaseException | None) -> None:
        is_preempted = self.supervisor.is_stopping or self.monitor.level() is PreemptionLevel.STOP
        if self._reporter:
            if isinstance(error, Exception) and not (is_preempted or isinstance(error, SupersededError)):
                self._reporter.note_error(error)
            self._reporter.close(has_finished=error is None)
        has_crashed = isinstance(error, Exception) and not (is_preempted or isinstance(error, PreemptError))
        with self._cleanup:
            if self._artifacts:  # A script of one process may catch the error, and go on to its best model.
                self._artifacts.close(waits=has_crashed and self._ranks.size == 1)
        if self._manager and isinstance(error, PreemptError | KeyboardInterrupt | None):
            self._manager.withdraw()
        if self._safety_net and error:
            self._safety_net.note(error, self._training.step, self.manager.status().committed)
        if self.attempt and error:
            self._rerun.note_failure(error)
            failed = "preempted" if is_preempted else f"failed with {type(error).__name__}"
            self.attempt.record_end(_OUTCOMES.get(type(error), failed))
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return
        if self.monitor.level() is PreemptionLevel.INTERRUPT:
            if error is None:  # It came after the last boundary.
                raise KeyboardInterrupt
            return
        # Either the signal came after the last boundary, or it took away a rank or a process that this one needed.
        if self.supervisor.is_stopping or self.monitor.level() is PreemptionLevel.STOP:
            if error and not self.supervisor.is_stopping:
                log.warning(f"Training failed after the signal, with {error!r}.")
            raise SystemExit(self.settings.exit_code) from None

    @cached_property
    def _splits(self) -> Splits:
        return Splits(self._training.data.roots(), self._training.baseline.scope)

    def _put_back_splits(self, checkpoint: Checkpoint) -> None:
        put_back, leaking = self._splits.put_back(checkpoint.state[KEY]["splits"])
        self._rerun.refuse_other_split(leaking)
        if put_back and self._ranks.rank == 0:
            log.warning(
                f"The script has split its data otherwise than before, so {listed(put_back, separator=', ')} got "
                "their earlier samples back."
            )

    def _spread_safety_net(self, checkpoint: Checkpoint, name: CheckpointName) -> None:
        has_attributes = bool(checkpoint.state[KEY]["generators"].get("attributes", {}).get("values"))
        self._safety_net = SafetyNet(self.manager.job, name, self._ranks, has_attributes=has_attributes)
        if self._safety_net.leaves_attributes:
            self._training.baseline.scope.restores_attributes = False
            if self._ranks.rank == 0:
                log.warning(messages.WITHOUT_ATTRIBUTES)

    def _claim(self, report: Report | None, edits: list[Edit]) -> None:
        rerun = self._rerun
        training = self._training
        manager = self.manager
        settings = self.settings
        ranks = self._ranks
        assert self._artifacts is not None
        self.monitor.signals.reclaim()
        self.monitor.signals.defers_interrupt = True
        record: AttemptStart = {
            "step": training.step,
            "name": settings.name,
            "restoring_seconds": time.monotonic() - self._began,
            "event_files": self._artifacts.own_files,
            "trackers": training.tracker_runs(),
            "identity": dict(shortened(rerun.now)),
            "descends_from": rerun.descends_from,
        }
        files = self._artifacts.uploader if ranks.rank == 0 else None
        manager.claim(record, files, is_first_fit=rerun.now["place"]["after"] is None)
        self._cleanup.callback(lambda: manager.close(0 if self.monitor.signals.is_impatient else UPLOAD_GRACE_SECONDS))
        rerun.note_claim()
        grace_seconds = settings.grace_seconds
        notice = (grace_seconds, "grace_period") if grace_seconds else schedulers.shortest_notice(self._cloud)
        trained_seconds = self._summary.get("trained_seconds", 0.0)
        attempts = 1 + len(manager.search.history.trainings().get(manager.fit, ()))
        policy = SavePolicy(settings, training.step, trained_seconds, attempts, notice, self._save_request)
        check = ResumeCheck(training.recorder, training.choices(), manager.job, manager.attempt, ranks)
        self.attempt = RunningAttempt(self._state, manager, policy, check, ranks, self.monitor, grace_seconds)
        self.supervisor.attempt = self.attempt
        self.reporter.figures = lambda: cast(Beat, {"step": training.step, **policy.totals()})
        self._cleanup.callback(self.attempt.close)
        if report and manager.search.name:
            check.expect(
                manager.search.name, [edit.name for edit in edits], report.missing, is_resized=report.is_resized
            )
