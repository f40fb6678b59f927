"""The script's side of `lightning-preempt rehearse`: it traces each batch, and brings about the interruption."""

import logging
import math
import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import fsspec

from lightning_preempt._checks.fingerprint import Fingerprint
from lightning_preempt._checks.plan import CREDENTIALS, MOST_STEPS, USUAL_STEPS, Event, Plan, SaveFigures
from lightning_preempt._io.fingerprint import fingerprints
from lightning_preempt._log import log
from lightning_preempt._manager.access import check_access
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.recorder import StepRecorder
from lightning_preempt._session.session import Session
from lightning_preempt._settings import Settings
from lightning_preempt._state.weights import Model
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store
from lightning_preempt._values import dtensors
from lightning_preempt._values.arrays import is_array

_STEPS_BEFORE_KILL = 2  # After the checkpoint. The next attempt has to repeat them.
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GCSFS_", "STORAGE_EMULATOR_HOST")


class Standing(NamedTuple):
    """Where one rank's training stands."""

    rank: int
    ranks: int
    step: int
    epoch: int
    batches: int  # Done, over all epochs.
    is_accumulating: bool
    steps_in_epoch: float = math.inf
    validates: bool = False
    has_epochs: bool = True


class Witness:
    """It holds the script still at the end. Without a `session`, it only watches."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        session: Session | None,
        model: Model,
        recorder: StepRecorder,
        standing: Callable[[], Standing],
    ) -> None:
        self._plan = plan
        self._session = session
        self._model = model
        self._recorder = recorder
        self._standing = standing
        self._began: float | None = time.monotonic()  # Until the start is reported.
        self._steps = 0
        self._steps_when_past = MOST_STEPS  # An epoch's end and a validation.
        self._first_epoch: int | None = None
        self._has_validated = False
        self._steps_at_interruption: int | None = None
        self._warnings = _WarningReporter(plan)
        log.addHandler(self._warnings)
        if session:
            Patches().wrap(session.supervisor, "stop", self._hold_at_exit)
        elif standing().rank == 0 and urls.scheme_of(plan.store):
            _try_store(settings, plan)

    def start_epoch(self) -> None:
        self.record_next()
        self._interrupt_if_due()

    def record_next(self) -> None:
        self._recorder.cancel()
        self._fingerprint = Fingerprint()
        self._recorder.record_next(self._fingerprint.update, self._fingerprint.update, until_optimizer_step=False)

    def report_start(self) -> None:
        """Once the restore is over."""
        if self._began is not None:
            now = self._standing()
            event: Event = {"kind": "start", "ranks": now.ranks, "restoring_seconds": time.monotonic() - self._began}
            self._began = None
            self._first_epoch = now.epoch
            self._report({**event, "validates": now.validates, "weights": self._weights()})

    def end_batch(self) -> None:
        self.report_start()
        now = self._standing()
        self._steps += not now.is_accumulating
        event: Event = {"kind": "batch", "epoch": now.epoch, "ends_step": not now.is_accumulating}
        self._report(
            {**event, "has_epochs": now.has_epochs, "fingerprint": self._fingerprint, "weights": self._weights()}
        )
        if self._is_done(now):
            self._hold()
        self.record_next()
        self._interrupt_if_due()

    def end_validation(self, metrics: dict[str, str]) -> None:
        self._has_validated = True
        self._report({"kind": "validation", "metrics": metrics})

    def finish(self) -> NoReturn:
        self.report_start()
        self._hold(has_finished=True)

    def note_exception(self, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and self._steps_at_interruption is not None:
            self._report({"kind": "warning", "text": "The script's own handler of SIGTERM exits before we can save."})
            self._hold()

    def _interrupt_if_due(self) -> None:
        due = self._plan.interruption
        attempt = self._session and self._session.attempt
        if due and attempt and self._standing().batches >= due.batches and self._steps_at_interruption is None:
            self._steps_at_interruption = self._steps
            if due.signal == "SIGTERM":
                self._report({"kind": "signal"})
                log.removeHandler(self._warnings)  # That the job exits is no news.
                signal.raise_signal(signal.SIGTERM)
            else:
                attempt.policy.request.is_open = True

    def _is_done(self, now: Standing) -> bool:
        plan = self._plan
        interrupted_at = self._steps_at_interruption
        if interrupted_at is not None and self._steps >= interrupted_at + _STEPS_BEFORE_KILL:
            return True
        if plan.batches is not None:
            return now.batches >= plan.batches
        if plan.steps is not None:
            return self._steps >= plan.steps
        if (now.epoch != self._first_epoch or not now.has_epochs) and (self._has_validated or not now.validates):
            self._steps_when_past = min(self._steps_when_past, self._steps)
        most = USUAL_STEPS if MOST_STEPS < now.steps_in_epoch < math.inf else MOST_STEPS
        return self._steps >= max(USUAL_STEPS, min(most, self._steps_when_past + _STEPS_BEFORE_KILL))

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
        if not (attempt := self._session and self._session.attempt):
            return None
        attempt.manager.wait()
        attempt.check.wait()
        status = attempt.manager.status()
        if status.failure:
            raise status.failure
        if not status.committed or self._standing().rank > 0:
            return None
        return {
            "step": status.committed.step,
            "bytes": sum(attempt.manager.job.folder(status.committed).list().values()),
            "stall_seconds": attempt.policy.stall_seconds,
            "durable_seconds": attempt.policy.stall_seconds + status.upload_seconds,
        }

    def _weights(self) -> dict[str, int]:
        live = self._model.weights()
        return fingerprints({name: dtensors.local(each).detach() for name, each in live.items() if is_array(each)})

    def _report(self, event: Event) -> None:
        now = self._standing()
        self._plan.report({**event, "rank": now.rank, "step": now.step, "batches": now.batches})


def _try_store(settings: Settings, plan: Plan) -> None:
    """In the first launch. The command deletes that store, and only the script may know how to reach it."""
    options = {**fsspec.config.conf.get(urls.scheme_of(plan.store), {}), **settings.storage_options}
    variables = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
    with suppress(Exception), open(os.open(plan.scratch / CREDENTIALS, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        pipe.write(pickle.dumps((options, variables)))
    store = Store.open(settings.job_url, settings.storage_options)
    check_access(store, plan.store, 0, Ranks())  # Someone is waiting, so with no patience.


class _WarningReporter(logging.Handler):
    """Passes the callback's warnings on to the command."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(logging.WARNING)
        self._plan = plan

    def emit(self, record: logging.LogRecord) -> None:
        if record.module != "resume_check":  # The rehearsal makes the same comparison, and more.
            self._plan.report({"kind": "warning", "text": record.getMessage()})
