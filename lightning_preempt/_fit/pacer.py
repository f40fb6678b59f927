"""What happens at each boundary of a fit that is training: agree with the other ranks, then save, stop or go on."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from lightning_preempt._errors import PreemptError
from lightning_preempt._fit.alerts import Alerts, Urgency
from lightning_preempt._fit.departure import Departure
from lightning_preempt._fit.saver import Saver
from lightning_preempt._fit.schedule import Schedule
from lightning_preempt._fit.vigil import Vigil
from lightning_preempt._log import log
from lightning_preempt._resume import metrics
from lightning_preempt._resume.keys import KEY
from lightning_preempt._resume.snapshot import Boundary, Snapshots
from lightning_preempt._tensors.garbage import uncollected
from lightning_preempt._transfer.ranks import Ranks

SHORT_VALIDATION_SECONDS = 1.0  # A warning can wait for the end of one like this.
LONG_VALIDATION_SECONDS = 30.0  # One that lasts this long gets a checkpoint, due or not.
_POLL_SECONDS = 0.05


class Agreed(NamedTuple):
    """Each field is the maximum over the ranks."""

    urgency: int
    is_time_due: int
    is_busy: int
    is_troubled: int
    is_far_from_durable: int
    has_failed: int
    is_fatal: int
    last_validation_ms: int


class Pacer:
    def __init__(
        self,
        trainer: Any,
        snapshots: Snapshots,
        saver: Saver,
        schedule: Schedule,
        ranks: Ranks,
        alerts: Alerts,
        departure: Departure,
        identity: Mapping[str, Any],
    ) -> None:
        self._trainer, self._snapshots, self._saver, self._schedule = trainer, snapshots, saver, schedule
        self._ranks, self._alerts, self._departure, self._identity = ranks, alerts, departure, identity
        self._saved_place: tuple[int, Boundary] | None = None
        self._has_recorded_end = False
        self._vigil: Vigil | None = None
        self._validation_began: float | None = None
        self._last_validation_seconds: float | None = None

    def on_boundary(self, boundary: Boundary) -> None:
        self._saved_place = self._saved_place or self._place(boundary)
        self._schedule.note_step(is_uploading=self._saver.busy, is_typical=self._validation_began is None)
        self._after_validation()
        if boundary is Boundary.END:
            self._finish()
        elif boundary is Boundary.VALIDATION:
            self._before_validation()
        elif not self._snapshots.has_gradients_pending():
            self._before_batch()

    def stop_if_told(self) -> None:
        """For the training thread to call when it can, between boundaries."""
        if self._vigil and self._vigil.may_stop:
            self._vigil.end()  # Or, while we wait for the other ranks, it would cut the teardown short.
            self._departure.exit(self._vigil.urgency, self._last_words())

    def record_end(self, outcome: str) -> None:
        if not self._has_recorded_end:
            self._has_recorded_end = True
            self._saver.record_end({"outcome": outcome, "step": self._trainer.global_step, **self._schedule.so_far()})

    def close(self) -> None:
        if self._vigil:
            self._vigil.end()

    def _last_words(self) -> str:
        self.record_end("preempted")
        committed = self._saver.committed
        newest = f"Step {committed.step} is committed." if committed else "This attempt has committed nothing."
        return f"The last save failed. {newest}" if self._saver.failure else newest

    def _before_batch(self) -> None:
        agreed = self._agree()
        if is_step_due := self._schedule.is_step_due(self._trainer.global_step):
            agreed = self._await_upload(agreed, math.inf)
        if agreed.urgency >= Urgency.REQUEUE:
            self._save_and_stop(Boundary.BATCH, agreed)
        is_due = is_step_due or agreed.is_time_due or agreed.urgency
        if is_due and not agreed.is_busy and self._has_unsaved_work(Boundary.BATCH, agreed):
            self._stage(Boundary.BATCH)()

    def _before_validation(self) -> None:
        agreed = self._agree()
        expected = agreed.last_validation_ms / 1000 if self._last_validation_seconds is not None else math.inf
        if expected > SHORT_VALIDATION_SECONDS:
            agreed = self._await_upload(agreed, max(1.0, 0.1 * expected))
            if agreed.urgency >= Urgency.REQUEUE:
                self._save_and_stop(Boundary.VALIDATION, agreed)
            self._keep_vigil(agreed)
        self._validation_began = time.monotonic()

    def _keep_vigil(self, agreed: Agreed) -> None:
        can_save = not agreed.is_busy and self._has_unsaved_work(Boundary.VALIDATION, agreed)
        is_due = agreed.is_time_due or self._schedule.is_step_due(self._trainer.global_step)
        self._vigil = Vigil(
            self._ranks,
            self._alerts,
            f"{self._saver.attempt}/{self._place(Boundary.VALIDATION)[0]}",
            upload=self._stage(Boundary.VALIDATION) if can_save else lambda: None,
            upload_after=2 * SHORT_VALIDATION_SECONDS if is_due else LONG_VALIDATION_SECONDS,
            is_uploading=lambda: self._saver.busy,
            exit_now=lambda urgency: self._departure.exit_now(urgency, self._last_words()),
        )

    def _after_validation(self) -> None:
        if self._validation_began is not None:
            self._last_validation_seconds = time.monotonic() - self._validation_began
            self._validation_began = None
        if vigil := self._vigil:
            self._ranks.maximum([0])  # The vigil goes on while other ranks are still validating.
            vigil.end()
            self._vigil = None
            if self._ranks.maximum([vigil.has_uploaded])[0]:
                vigil.upload()

    def _save_and_stop(self, boundary: Boundary, agreed: Agreed) -> NoReturn:
        self._saver.is_hurried = True
        self._save_now(boundary, agreed)
        self._departure.exit(Urgency(agreed.urgency), self._last_words())

    def _finish(self) -> None:
        self._save_now(Boundary.END, self._agree())
        if self._saver.unsafe:
            log.warning(str(self._saver.unsafe))
        failure = next(filter(None, self._ranks.gather(self._saver.failure)), None)
        if (urgency := Urgency(self._ranks.maximum([self._alerts.urgency()])[0])) >= Urgency.REQUEUE:
            self._departure.exit(urgency, self._last_words())
        if failure:
            raise type(failure)(f"Training has finished, but its final state was not saved. {failure}")
        self.record_end("finished")

    def _save_now(self, boundary: Boundary, agreed: Agreed) -> None:
        """An upload in flight is left to finish if it is nearly there, and otherwise gives way to this newer one."""
        is_pressing = agreed.is_troubled or agreed.urgency >= Urgency.REQUEUE
        if is_pressing and agreed.is_far_from_durable and self._place(boundary) != self._saved_place:
            self._saver.cancel()
        self._saver.wait()
        has_failed = self._ranks.maximum([self._saver.failure is not None])[0]
        if has_failed or self._place(boundary) != self._saved_place:
            self._stage(boundary)()
            self._saver.wait()

    def _await_upload(self, agreed: Agreed, seconds: float) -> Agreed:
        """Gives up early if the store is failing, since training must go on, or if a warning has come."""
        polls = seconds / _POLL_SECONDS  # Counted, because the ranks' clocks would not agree.
        while agreed.is_busy and not agreed.is_troubled and agreed.urgency < Urgency.REQUEUE and polls > 0:
            self._saver.wait(_POLL_SECONDS)
            agreed, polls = self._agree(), polls - 1
        return agreed

    def _agree(self) -> Agreed:
        saver = self._saver
        fatal, is_busy = saver.fatal(), saver.busy
        if figures := self._schedule.note_commit(saver):
            metrics.send_to_loggers(self._trainer, {f"preempt/{name}": value for name, value in figures.items()})
        mine = Agreed(
            urgency=self._alerts.urgency(),
            is_time_due=self._ranks.rank == 0 and self._schedule.is_time_due(has_failed=saver.failure is not None),
            is_busy=is_busy,
            is_troubled=saver.is_troubled,
            is_far_from_durable=saver.is_far_from_durable,
            has_failed=saver.failure is not None,
            is_fatal=fatal is not None,
            last_validation_ms=int(1000 * (self._last_validation_seconds or 0)),
        )
        agreed = Agreed(*self._ranks.maximum(mine))
        if agreed.is_fatal:
            self._fail(fatal)
        return agreed

    def _fail(self, mine: PreemptError | None) -> NoReturn:
        if not self._saver.is_troubled:
            self._saver.wait()
        raise next(filter(None, self._ranks.gather(mine)))

    def _has_unsaved_work(self, boundary: Boundary, agreed: Agreed) -> bool:
        return bool(agreed.has_failed) or self._place(boundary) != self._saved_place

    def _place(self, boundary: Boundary) -> tuple[int, Boundary]:
        return self._trainer.fit_loop.total_batch_idx, boundary

    @uncollected()
    def _stage(self, boundary: Boundary) -> Callable[[], None]:
        trainer, began, place = self._trainer, time.monotonic(), self._place(boundary)
        step = trainer.global_step
        checkpoint = self._snapshots.take(boundary)
        checkpoint[KEY]["identity"] = self._identity
        summary = {
            "step": step,
            "epoch": trainer.current_epoch,
            "finished": boundary is Boundary.END,
            "trained_seconds": self._schedule.trained_seconds,
            "attempt": self._schedule.so_far(saves_to_come=1),
        }
        launch = self._saver.stage(checkpoint, trainer.lightning_module.parameters(), summary)
        stall_seconds = time.monotonic() - began

        def upload() -> None:
            launch()
            self._saved_place = place
            self._alerts.note_save()
            self._schedule.note_save(step if boundary is Boundary.BATCH else None, stall_seconds)

        return upload
