"""The callback. Its hooks, in the order in which they run, are the table of contents of the package."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from lightning_preempt import _settings as check
from lightning_preempt._arguments import WithSettings
from lightning_preempt._bases import Callback, LightningModule, Trainer
from lightning_preempt._checks.plan import current_plan
from lightning_preempt._errors import ConfigurationError, UnsupportedError
from lightning_preempt._io.read_ahead import ReadAhead
from lightning_preempt._lightning import rehearsal
from lightning_preempt._lightning.early_hook import patch_before_setup
from lightning_preempt._lightning.evaluation import Evaluation
from lightning_preempt._lightning.fit_loop import FitLoop
from lightning_preempt._lightning.isolation import isolate
from lightning_preempt._lightning.launchers import is_child_of_script
from lightning_preempt._lightning.tracker_runs import join_runs
from lightning_preempt._lightning.workarounds import is_trial_run
from lightning_preempt._platforms.trials import optuna_parameters
from lightning_preempt._store.urls import is_in_bucket
from lightning_preempt._visits import this_origin
from lightning_preempt.checkpoint_io import for_callback

if TYPE_CHECKING:
    import lightning.pytorch as pl

__all__ = ["PreemptCheckpoint"]

if _plan := current_plan():
    isolate(_plan)  # A rehearsal has done this already, unless its command replaced PYTHONPATH.


class PreemptCheckpoint(WithSettings, Callback):
    """Streams checkpoints to a store, and resumes from the newest valid one when the same job runs again.

    Your `ModelCheckpoint` works beside it as before, and keeps writing ordinary `.ckpt` files.

    Args:
        dirpath: A folder, a mount, or a URL such as `az://container/runs`, `gs://bucket/runs` or `s3://bucket/runs`.
        job_id: The key that stays the same across retries. By default `LIGHTNING_PREEMPT_JOB_ID`, else the
            platform's ID. Without any, the script and its arguments name a job in a folder, and a URL is an error.
        name: Gives a training its own folder within the job.
        auto_resume: `False` starts a fresh line of checkpoints, and does so again on every retry.
        every_n_train_steps: Save after this many optimizer steps.
        train_time_interval: Save after this much time, such as `"10m"`. With neither, the cadence is automatic.
        keep_last: How many checkpoints to keep.
        keep_every_n_steps: Also keep the first checkpoint at or after each multiple of this, as a milestone.
        on_corrupt: Whether to fail or start over when there are checkpoints and none is usable.
        max_rollback_steps: A fallback further than this behind the newest checkpoint counts as not usable.
        exit_code: The exit status after a save on SIGTERM.
        grace_period: The platform's time from its signal to the kill, such as `"30s"`. The job exits a little before
            that, with whatever is committed. Without it, only a silent store is given up, 20 s after the signal.
        notices: Whose eviction notices to poll: `auto`, `off`, `azure`, `gcp` or `aws`. By default
            `LIGHTNING_PREEMPT_NOTICES`, else `auto`, which polls only on local evidence of a cloud.
        max_outage: How long to wait for a store that is busy or away. `None` waits for ever.
        hang_timeout: End a job in which no rank has got any further for this long, with every rank's stack. It must
            be longer than the longest batch or hook, compiling included.
        sync_artifacts: Keep the local files of `ModelCheckpoint`, `CSVLogger` and `TensorBoardLogger` in the store,
            and bring them back on a resume. "models" or "logs" keeps only those.
        sync_dirs: Local folders to treat likewise, of up to 10 GiB and 10,000 files each.
        weights_only: `False` lets a resume run pickled code from the store, as in `torch.load`.
        exclude_state: Glob patterns of attributes that a resume leaves alone, as the log spells them, such as
            `"*.cache"`. `"*"` is all of them.
        include_state: Likewise, of attributes that come back although the rules would leave them to the script.
        storage_options: Passed to fsspec, on top of its own configuration.
    """

    _is_scripts = True  # Rather than one that the environment has asked for.

    def _after_init(self) -> None:
        self._fit: FitLoop | None = None
        self._evaluation: Evaluation | None = None
        self._ahead: ReadAhead | None = None
        self._early_hook = patch_before_setup()

    @property
    def job_url(self) -> str:
        """The job's folder, as `list_checkpoints` and `load_checkpoint` take it."""
        return (self._fit.session.settings if self._fit else self._settings).job_url

    def request_save(self) -> None:
        """Saves before the next step, or with several ranks at most two steps later. Returns at once.

        Any hook or thread of any one rank may call this. Outside a `fit` it does nothing.
        """
        if fit := self._fit:
            fit.session.request_save()

    def _before_setup(self, trainer: Trainer) -> None:
        """The load begins behind the script's own set-up. W&B and MLflow go on with the earlier attempt's run."""
        self._close(None)  # Lightning skips our `on_exception` if an earlier callback's raises.
        if trainer.state.fn != "fit" or is_trial_run(trainer) or current_plan():
            return
        settings = self._settings_for(trainer)
        if settings.auto_resume and is_in_bucket(settings.dirpath):
            self._ahead = ReadAhead()
            self._ahead.start(settings.job_url, settings.storage_options, trainer.global_rank, trainer.world_size)
        if trainer.is_global_zero:
            join_runs(trainer, settings)

    def setup(self, trainer: "pl.Trainer", pl_module: LightningModule, stage: str) -> None:
        """Opens the job, and checks that its store works. From here on, `FitLoop` drives the resume and the saves."""
        trainer = cast(Trainer, trainer)
        io = for_callback(weights_only=self._settings.weights_only)
        if stage != "fit":
            self._evaluation = Evaluation(trainer, getattr(stage, "value", stage), self._settings_for(trainer), io)
            return
        if is_trial_run(trainer):
            return
        if sum(isinstance(each, PreemptCheckpoint) and each._is_scripts for each in trainer.callbacks) > 1:
            raise ConfigurationError("The Trainer has two PreemptCheckpoint callbacks. Remove one.")
        plan = current_plan()
        if not plan or plan.is_protected:
            self._fit = FitLoop(trainer, self, self._settings_for(trainer), io, self._ahead, self._give_up)
            self._fit.open()
        if plan:
            rehearsal.attend(trainer, self._fit.session.settings if self._fit else self._settings, plan, self._fit)

    def on_train_batch_start(self, trainer: "pl.Trainer", *args: object, **kwargs: object) -> None:
        """Only now is it known whether this batch ends the epoch."""
        if self._fit and trainer.accumulate_grad_batches > 1 and trainer.is_last_batch:
            self._fit.session.close_window_early()

    def on_before_optimizer_step(self, *args: object, **kwargs: object) -> None:
        """A save copies most of the state during the forward and backward pass. Here the step waits for the rest."""
        if self._fit:
            self._fit.session.before_update()

    def on_validation_batch_start(self, *args: object, **kwargs: object) -> None:
        """A preemption does not wait for a long validation to end."""
        if self._fit:
            self._fit.session.stop_if_preempted()
        elif self._evaluation:
            self._evaluation.stop_if_preempted()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: "pl.Trainer", pl_module: LightningModule, stage: str) -> None:
        """Leaves the Trainer, the loaders and the signal handlers as they were."""
        self._close(None)

    def on_exception(self, trainer: "pl.Trainer", pl_module: LightningModule, exception: BaseException) -> None:
        """As `teardown`, after giving an upload in flight a few seconds to finish."""
        self._close(exception)

    def __getstate__(self) -> dict[str, object]:
        settings = replace(self._settings, trial=optuna_parameters())  # A spawned rank cannot see its caller's.
        return {**vars(self), "_settings": settings, "_fit": None, "_evaluation": None, "_ahead": None}

    def _settings_for(self, trainer: Trainer) -> check.Settings:
        if is_child_of_script(trainer):
            return replace(self._settings, trial=optuna_parameters() or self._settings.trial)
        return replace(self._settings, trial=optuna_parameters(), origin=this_origin())

    def _give_up(self, error: UnsupportedError) -> None:
        raise error

    def _close(self, exception: BaseException | None) -> None:
        fit = self._fit
        evaluation = self._evaluation
        self._fit = None
        self._evaluation = None
        if self._ahead:
            self._ahead.close()
            self._ahead = None
        if evaluation:
            evaluation.close(exception)
        if fit:
            self._settings = replace(self._settings, job_id=fit.session.settings.job_id)
            fit.close(exception)
