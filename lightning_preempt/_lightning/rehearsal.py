"""The script's side of `lightning-preempt rehearse`: scratch settings, and a callback that traces and interrupts."""

import logging
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import fsspec
import torch

from lightning_preempt._bases import Callback, LightningModule, Trainer
from lightning_preempt._checks.fingerprint import Fingerprint
from lightning_preempt._checks.plan import CREDENTIALS, MOST_STEPS, USUAL_STEPS, Event, Plan, SaveFigures
from lightning_preempt._io.fingerprint import fingerprints
from lightning_preempt._lightning.fit_loop import FitLoop
from lightning_preempt._lightning.steps import StepRecorder
from lightning_preempt._lightning.strategies import adapter_for
from lightning_preempt._log import log
from lightning_preempt._manager.access import check_access
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._settings import Settings
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store
from lightning_preempt._values import dtensors
from lightning_preempt._values.arrays import is_array

if TYPE_CHECKING:
    import lightning.pytorch as pl

_STEPS_BEFORE_KILL = 2  # After the checkpoint. The next attempt has to repeat them.
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_HOST")


def scratch_settings(settings: Settings, plan: Plan) -> Settings:
    """No save but those that the plan asks for, and no `sync_dirs`, since a restore would write to the real ones."""
    return replace(
        settings,
        dirpath=plan.store,
        storage_options=settings.storage_options if urls.is_same_kind(plan.store, settings.dirpath) else {},
        every_n_train_steps=sys.maxsize,
        interval_seconds=None,
        notices="off",
        sync_dirs={},
    )


def attend(trainer: Trainer, settings: Settings, plan: Plan, fit: FitLoop | None) -> None:
    """Call in `setup`. Without a `fit`, the callback only watches."""
    if fit is None and trainer.global_rank == 0 and urls.scheme_of(plan.store):
        _lend_credentials(settings, plan)
        store = Store.open(settings.job_url, settings.storage_options)
        check_access(store, plan.store, 0, Ranks())  # Now, not in run 3. Someone is waiting, so with no patience.
    # First, so that it stops the script before another callback can publish a model.
    trainer.callbacks = [Witness(trainer, settings, plan, fit), *trainer.callbacks]


def _lend_credentials(settings: Settings, plan: Plan) -> None:
    """The command deletes the scratch store, and only the script may know how to reach it."""
    options = {**fsspec.config.conf.get(urls.scheme_of(plan.store), {}), **settings.storage_options}
    variables = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
    with suppress(Exception), open(os.open(plan.scratch / CREDENTIALS, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        pipe.write(pickle.dumps((options, variables)))


class Witness(Callback):
    """Reports every batch, carries out the plan's interruption, and holds the script still at the end."""

    def __init__(self, trainer: Trainer, settings: Settings, plan: Plan, fit: FitLoop | None) -> None:
        self._trainer = trainer
        self._plan = plan
        self._fit = fit
        self._began: float | None = time.monotonic()  # Until the start is reported.
        self._strategy = adapter_for(trainer)
        self._recorder = StepRecorder(trainer, self._strategy, settings.exclude_state, Patches())
        self._steps = 0
        self._steps_when_past = MOST_STEPS  # An epoch's end and a validation.
        self._first_epoch = 0
        self._has_validated = False
        self._steps_at_interruption: int | None = None
        self._warnings = _WarningReporter(plan)
        log.addHandler(self._warnings)
        if fit:
            fit.patches.wrap(fit.session.supervisor, "stop", self._hold_at_exit)

    def __reduce__(self) -> tuple[object, ...]:
        return Callback, ()  # A copy of the Trainer takes no part.

    def on_train_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._first_epoch = trainer.current_epoch
        self._record_next()  # Lightning skips the next hook where a `ckpt_path` lies in mid-epoch.

    def on_train_epoch_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._record_next()
        self._interrupt_if_due()

    def on_train_batch_start(self, *args: object, **kwargs: object) -> None:
        self._report_start()

    def on_train_batch_end(
        self, trainer: "pl.Trainer", pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._report_start()
        ends_step = not self._strategy.is_accumulating()
        self._steps += ends_step
        event: Event = {"kind": "batch", "epoch": trainer.current_epoch, "ends_step": ends_step}
        self._report({**event, "fingerprint": self._fingerprint, "weights": self._weights()})
        if self._is_done():
            self._hold()
        self._record_next()
        self._interrupt_if_due()

    def on_validation_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._report_start()

    def on_validation_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._has_validated = True
            metrics = {
                name: str(value.tolist() if torch.is_tensor(value) else value)
                for name, value in trainer.callback_metrics.items()
            }
            self._report({"kind": "validation", "metrics": metrics})

    def on_train_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._report_start()
        self._hold(has_finished=True)

    def on_fit_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        """There was nothing to train."""
        self.on_train_end(trainer, pl_module)

    def on_exception(self, trainer: "pl.Trainer", pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and self._steps_at_interruption is not None:
            self._report({"kind": "warning", "text": "The script's own handler of SIGTERM exits before we can save."})
            self._hold()

    @property
    def _batches(self) -> int:
        return self._trainer.fit_loop.total_batch_idx + 1

    def _record_next(self) -> None:
        self._recorder.cancel()
        self._fingerprint = Fingerprint()
        self._recorder.record_next(self._fingerprint.update, self._fingerprint.update, until_optimizer_step=False)

    def _interrupt_if_due(self) -> None:
        due = self._plan.interruption
        attempt = self._fit and self._fit.session.attempt
        if due and attempt and self._batches >= due.batches and self._steps_at_interruption is None:
            self._steps_at_interruption = self._steps
            if due.signal == "SIGTERM":
                self._report({"kind": "signal"})
                log.removeHandler(self._warnings)  # That the job exits is no news.
                signal.raise_signal(signal.SIGTERM)
            else:
                attempt.policy.request.is_open = True

    def _is_done(self) -> bool:
        plan = self._plan
        interrupted_at = self._steps_at_interruption
        if interrupted_at is not None and self._steps >= interrupted_at + _STEPS_BEFORE_KILL:
            return True
        if plan.batches is not None:
            return self._batches >= plan.batches
        if plan.steps is not None:
            return self._steps >= plan.steps
        trainer = self._trainer
        if trainer.current_epoch > self._first_epoch and (self._has_validated or not trainer.enable_validation):
            self._steps_when_past = min(self._steps_when_past, self._steps)
        steps_in_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        most = USUAL_STEPS if MOST_STEPS < steps_in_epoch < math.inf else MOST_STEPS
        return self._steps >= max(USUAL_STEPS, min(most, self._steps_when_past + _STEPS_BEFORE_KILL))

    def _report_start(self) -> None:
        if self._began is not None:
            seconds = time.monotonic() - self._began
            self._began = None
            event: Event = {"kind": "start", "ranks": self._trainer.world_size, "restoring_seconds": seconds}
            self._report({**event, "validates": self._trainer.enable_validation, "weights": self._weights()})

    def _hold(self, *, has_finished: bool = False) -> NoReturn:
        event: Event = {"kind": "hold", "has_finished": has_finished}
        if saved := self._await_save():
            event["saved"] = saved
        self._report(event)
        self._plan.hold()

    def _hold_at_exit(self, prepare_and_exit: Callable[..., None], *arguments: object) -> NoReturn:
        with suppress(SystemExit):
            prepare_and_exit(*arguments)
        self._hold()

    def _await_save(self) -> SaveFigures | None:
        if not (attempt := self._fit and self._fit.session.attempt):
            return None
        attempt.manager.wait()
        attempt.check.wait()
        status = attempt.manager.status()
        if status.failure:
            raise status.failure
        if not status.committed or self._trainer.global_rank > 0:
            return None
        stall = attempt.policy.stall_seconds
        return {
            "step": status.committed.step,
            "bytes": sum(attempt.manager.job.folder(status.committed).list().values()),
            "stall_seconds": stall,
            "durable_seconds": stall + status.upload_seconds,
        }

    def _weights(self) -> dict[str, int]:
        live = self._strategy.weights()
        return fingerprints({name: dtensors.local(each).detach() for name, each in live.items() if is_array(each)})

    def _report(self, event: Event) -> None:
        trainer = self._trainer
        self._plan.report({**event, "rank": trainer.global_rank, "step": trainer.global_step, "batches": self._batches})


class _WarningReporter(logging.Handler):
    """Passes the callback's warnings on to the command."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(logging.WARNING)
        self._plan = plan

    def emit(self, record: logging.LogRecord) -> None:
        if record.module != "resume_check":  # The rehearsal makes the same comparison, and more.
            self._plan.report({"kind": "warning", "text": record.getMessage()})
