"""Ties one fit to its job, from `setup` to `teardown`."""

import secrets
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lightning_preempt._errors import ConfigurationError, StoreError, SupersededError
from lightning_preempt._fit import doubts, start
from lightning_preempt._fit.alerts import Alerts, Urgency
from lightning_preempt._fit.departure import Departure
from lightning_preempt._fit.pacer import Pacer
from lightning_preempt._fit.provenance import Provenance
from lightning_preempt._fit.run_folder import RunFolder
from lightning_preempt._fit.saver import Saver
from lightning_preempt._fit.schedule import Schedule
from lightning_preempt._fit.settings import Settings
from lightning_preempt._log import log
from lightning_preempt._platforms import notices, schedulers
from lightning_preempt._resume import compat, launch, strategies
from lightning_preempt._resume.keys import KEY
from lightning_preempt._resume.loop import Loop
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.snapshot import Boundary
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store
from lightning_preempt._transfer.probe import prove
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Loaded, Reading
from lightning_preempt._transfer.recovery import Recovery

UPLOAD_GRACE_SECONDS = 10.0  # After Ctrl+C or an exception.
_OUTCOMES = {KeyboardInterrupt: "interrupted", SupersededError: "superseded"}

_fits_completed: "weakref.WeakKeyDictionary[Any, dict[str, int]]" = weakref.WeakKeyDictionary()


class Session:
    def __init__(self, trainer: Any, callback: object, settings: Settings) -> None:
        compat.check_lightning(trainer)
        strategies.check_strategy(trainer)
        self._began = time.monotonic()
        self._trainer, self._conditions = trainer, doubts.conditions()
        self._pacer: Pacer | None = None
        self._stored_identity: dict[str, Any] | None = None
        self._recovery: Recovery
        with ExitStack() as cleanup:
            self._ranks = Ranks.join(strategies.collective_timeout(trainer)) if trainer.world_size > 1 else Ranks()
            cleanup.callback(self._ranks.leave)
            # Rank 0 decides: a launcher may not hand the others all that the ID is made from.
            job_id, topic = self._ranks.on_first(lambda: (settings.job_id, secrets.token_hex(4)))
            self.settings = replace(settings, job_id=job_id)
            self._fit = 1 + _fits_completed.get(trainer, {}).get(self.settings.job_url, 0)
            self._job = self._open_job()
            self._allow_config_of_earlier_attempt()
            self._cloud = notices.choose_cloud(settings.notices)
            self._alerts = Alerts(self._cloud if trainer.local_rank == 0 else None)
            cleanup.callback(self._alerts.close)
            self._departure = Departure(trainer, self._ranks, self._alerts, settings.exit_code, topic)
            patches = self._patches = Patches()
            cleanup.callback(patches.undo)
            self._loop = Loop(trainer, callback, self._ranks, self, patches)
            cleanup.callback(self._loop.close)
            launch.replace_signal_handlers(trainer, patches, self._alerts.listen)
            self._cleanup = cleanup.pop_all()

    def choose_checkpoint(self, ckpt_path: Any) -> Loaded | None:
        settings = self.settings
        self._provenance = Provenance(self._trainer, settings, self._fit)
        reading = Reading(self._ranks, settings.weights_only, strategies.templates(self._trainer))
        self._recovery = start.find_own_checkpoint(self._job, reading, settings, self._fit)
        loaded = self._recovery.loaded
        self._resumed_summary = loaded.manifest.summary if loaded else {}
        if loaded:
            self._stored_identity = self._identity_in(loaded)
            self._provenance.check_model(self._stored_identity)
        self._run_folder = RunFolder(self._trainer, settings, self._job, self._patches)
        self._run_folder.restore(loaded, self._ranks)
        message = start.describe_start(self._recovery, ckpt_path, settings, self._fit)
        is_routine = settings.auto_resume and not (self._recovery.damaged or self._recovery.diverged)
        self._say(message, is_warning=not is_routine)
        if doubts.is_unseeded():
            self._say(doubts.UNSEEDED, is_warning=True)
        self._recovery.loaded = None  # Or the weights would stay in memory twice.
        return loaded or start.load_warm_start(ckpt_path, reading, settings)

    def on_resumed(self, reasons: list[str]) -> None:
        reasons = [
            *reasons,
            *doubts.about_trainer(self._trainer, self._stored_identity or self._conditions, self._conditions),
        ]
        if everywhere := dict.fromkeys(reason for each in self._ranks.gather(reasons) for reason in each):
            self._say(f"The resumed run may no longer be bit-identical: {'; '.join(everywhere)}.", is_warning=True)
        if self._stored_identity and (changes := self._provenance.changed_hyperparameters(self._stored_identity)):
            self._say(f"Hyperparameters differ from the checkpoint's: {changes}.", is_warning=True)

    def on_boundary(self, boundary: Boundary) -> None:
        if self._pacer is None and boundary is not Boundary.END:
            self._pacer = self._begin_training()
        if self._pacer is not None:
            self._pacer.on_boundary(boundary)
        elif self._stored_identity:
            self._provenance.check_finished(self._stored_identity)
        if boundary is Boundary.END:
            self._provenance.note_use()
            _fits_completed.setdefault(self._trainer, {})[self.settings.job_url] = self._fit

    def between_boundaries(self) -> None:
        if self._pacer is not None:
            self._pacer.stop_if_told()
        elif (urgency := self._alerts.urgency()) >= Urgency.REQUEUE and self._ranks.size == 1:
            self._departure.exit(urgency, "Training had not begun.")

    def close(self, exception: BaseException | None = None) -> None:
        self._cleanup.close()
        if self._pacer and exception:
            # The type alone, since a message may hold a secret.
            self._pacer.record_end(_OUTCOMES.get(type(exception), f"failed with {type(exception).__name__}"))
        if isinstance(exception, SystemExit | KeyboardInterrupt):
            return
        # Either the signal came after the last boundary, or it took away a rank or a process that this one needed.
        if self._departure.has_begun or self._alerts.urgency() is Urgency.STOP:
            if exception and not self._departure.has_begun:
                log.warning(f"Training failed after SIGTERM, with {exception!r}.")
            raise SystemExit(self.settings.exit_code) from None

    def _open_job(self) -> Job:
        settings = self.settings
        try:
            store = self._ranks.on_all(lambda: Store.open(settings.job_url, settings.storage_options))
            prove(store, settings.dirpath, self._ranks)
        except StoreError as error:
            raise StoreError(f"{error} No training was done.") from None
        return Job(store)

    def _allow_config_of_earlier_attempt(self) -> None:
        if savers := launch.config_savers(self._trainer):
            log_dir = self._trainer.log_dir
            is_rerun = self._ranks.on_first(
                lambda: bool(self._job.recorded_attempts()) or launch.has_saved_same_config(savers[0], log_dir)
            )
            for saver in savers:
                saver.overwrite = is_rerun

    def _identity_in(self, loaded: Loaded) -> dict[str, Any]:
        if not (isinstance(loaded.state, dict) and KEY in loaded.state):
            raise ConfigurationError(
                f"{self._job.store} was written by ShardedCheckpointIO and is not a job. Choose another dirpath or "
                "job_id, and pass this one as ckpt_path."
            )
        identity: dict[str, Any] = loaded.state[KEY]["identity"]
        return identity

    def _begin_training(self) -> Pacer:
        """Only now is the job claimed, so that a launch which fails to restore cannot stop a healthy one."""
        trainer, ranks, step = self._trainer, self._ranks, self._trainer.global_step
        self._alerts.signals.reclaim()
        record = {
            "step": step,
            "name": self.settings.name,
            "from_summary": self._resumed_summary,
            "restoring_seconds": time.monotonic() - self._began,
            "event_files": self._run_folder.event_files,
        }
        backup = self._run_folder.backup() if ranks.rank == 0 else None
        saver = Saver(self._job, ranks, self.settings, self._recovery, self._fit, record, backup)
        self._cleanup.callback(saver.close, UPLOAD_GRACE_SECONDS)
        notice = schedulers.shortest_notice(self._cloud)
        trained_before = float(self._resumed_summary.get("trained_seconds", 0.0))
        schedule = Schedule(self.settings, step, trained_before, notice, speaks=ranks.rank == 0)
        identity = {**self._provenance.record, **self._conditions}
        pacer = Pacer(trainer, self._loop.snapshots, saver, schedule, ranks, self._alerts, self._departure, identity)
        self._cleanup.callback(pacer.close)
        return pacer

    def _say(self, message: str, *, is_warning: bool) -> None:
        if self._ranks.rank == 0:
            (log.warning if is_warning else log.info)(message)
