"""What happens at each boundary of a fit that is training: agree with the other ranks, then save, stop or go on."""

import math
import time
from collections.abc import Callable
from typing import NoReturn

from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import PreemptError
from lightning_preempt._fit.agreement import END, Agreement, Places
from lightning_preempt._fit.identity import IdentityRecord
from lightning_preempt._fit.resume_check import ResumeCheck
from lightning_preempt._fit.shutdown import Shutdown
from lightning_preempt._fit.validation import ValidationWatcher
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import metrics
from lightning_preempt._lightning.side_effects import has_save_hooks
from lightning_preempt._lightning.snapshot import Boundary, TrainerState
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._manager.policy import SavePolicy
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._store.manifest import Summary
from lightning_preempt._store.names import CheckpointName

SHORT_VALIDATION_SECONDS = 1.0  # A preemption can wait for the end of one like this.
LONG_VALIDATION_SECONDS = 30.0  # One that lasts this long gets a checkpoint, due or not.
SLOW_STEP_SECONDS = 1.0
WINDOW_PATIENCE_SECONDS = 2.0  # A signal waits this long for an accumulation window to end.
_POLL_SECONDS = 0.05
_UNKNOWN_SECONDS = 1e9


class SaveController:
    """Belongs to the training thread, which lends it to a `ValidationWatcher` for the length of a validation."""

    def __init__(
        self,
        state: TrainerState,
        identity: IdentityRecord,
        manager: CheckpointManager,
        policy: SavePolicy,
        ranks: Ranks,
        monitor: PreemptionMonitor,
        shutdown: Shutdown,
        check: ResumeCheck,
    ) -> None:
        self._state, self._trainer, self._identity, self._ranks = state, state.trainer, identity, ranks
        self.manager, self.policy, self._monitor, self._shutdown = manager, policy, monitor, shutdown
        self.check, self._first_batch = check, self._trainer.fit_loop.total_batch_idx
        self._unfollowed: list[CheckpointName] = []  # Saves since the last batch.
        self._places, self._saved_place = Places(self._first_batch), 0
        self._step_seconds = math.inf  # Of all the batches since the last chance to meet.
        self._has_recorded_end = self._is_stopping = self._owes_meeting = self._is_copying = False
        self._watcher: ValidationWatcher | None = None
        self._validation_began: float | None = None
        self._validation_seconds = _UNKNOWN_SECONDS

    def on_boundary(self, boundary: Boundary) -> None:
        strategy, batch = self._state.strategy, self._trainer.fit_loop.total_batch_idx
        is_accumulating = strategy.is_accumulating()
        self.policy.note_step(is_uploading=self.manager.is_saving, is_typical=self._validation_began is None)
        self._step_seconds += self.policy.last_step_seconds
        self._after_validation()
        self._places.advance(boundary, batch, is_accumulating=is_accumulating)
        self._saved_place = self._saved_place or self._places.current
        if boundary is Boundary.END:
            self._ranks.skip_to(END)
        if boundary is Boundary.END or (batch > self._first_batch and not is_accumulating):
            self.check.conclude()
        if boundary is Boundary.END:
            self._finish()
        elif boundary is Boundary.VALIDATION:
            if (strategy.saves_within_accumulation or not is_accumulating) and self._meet(has_news=True):
                self._before_validation()
            self._validation_began = time.monotonic()
        else:
            (self._within_window if is_accumulating else self._before_step)()
            self._follow_saves()

    def note_batch(self) -> None:
        """An epoch's last batch closes its window early, and another rank's window may go on."""
        trainer = self._trainer
        if trainer.accumulate_grad_batches > 1 and trainer.is_last_batch:
            self._ranks.skip_to(self._places.end_of_window)

    def fence(self) -> None:
        """The optimizer is about to change what the last save may still be copying."""
        if self._is_copying:
            self._is_copying, began = False, time.monotonic()
            self.manager.fence()
            self.policy.note_fence(time.monotonic() - began)

    def stop_if_saved(self) -> None:
        """Exits in good order, if the watcher has saved for a preemption."""
        if self._watcher and self._watcher.may_stop:
            self._watcher.stop()  # First, so that it cannot force an exit during teardown.
            self._shutdown.exit(self._watcher.level, self.record_preemption())

    def record_end(self, outcome: str) -> None:
        if not self._has_recorded_end:
            self._has_recorded_end = True
            self.manager.record_end(outcome, self._trainer.global_step, self.policy.totals())

    def record_preemption(self) -> str:
        """Returns the message to exit with."""
        self.record_end("preempted")
        status = self.manager.status()
        newest = (
            f"Step {status.committed.step} is committed." if status.committed else "This attempt has committed nothing."
        )
        return f"The last save failed. {newest}" if status.failure else newest

    def close(self) -> None:
        if self._watcher:
            self._watcher.stop()
        self.check.wait()

    def _meet(self, *, has_news: bool) -> bool:
        """A meeting elsewhere than before a step may have been meant for that, so the ranks meet again there."""
        has_met = self._ranks.meet(self._places.current, has_news=has_news)
        self._owes_meeting |= has_met
        return has_met

    def _before_step(self) -> None:
        # After a slow step the ranks always meet: the wait costs nothing, and one more step could cost the save.
        is_slow, self._step_seconds = self._step_seconds > SLOW_STEP_SECONDS, 0.0
        if not self._meet(has_news=self._owes_meeting or is_slow or self._own_view()[0].is_news):
            return
        self._owes_meeting, agreed = False, self._agree()
        if agreed.is_step_due:
            agreed = self._await_upload(agreed, math.inf)
        if agreed.must_stop:
            self._save_and_stop(Boundary.BATCH, agreed)
        if agreed.is_news and self._can_save(agreed):
            self.policy.request.is_open = False  # A request from here on is for a later state.
            self._save(Boundary.BATCH, is_routine=not agreed.level)()

    def _within_window(self) -> None:
        can_save = self._state.strategy.saves_within_accumulation
        if self._meet(has_news=can_save and self._is_overdue()) and can_save and (agreed := self._agree()).is_overdue:
            self._save_and_stop(Boundary.BATCH, agreed)

    def _before_validation(self) -> None:
        """Only where all ranks validate at this place."""
        agreed = self._agree()
        if (expected := agreed.validation_ms / 1000) > SHORT_VALIDATION_SECONDS:
            agreed = self._await_upload(agreed, max(1.0, 0.1 * expected))
            if agreed.must_stop:
                self._save_and_stop(Boundary.VALIDATION, agreed)
            is_due = agreed.is_time_due or agreed.is_step_due
            self._watcher = ValidationWatcher(
                self._ranks,
                self._monitor,
                f"validation{self._places.current}",
                upload=self._save(Boundary.VALIDATION) if self._can_save(agreed) else lambda: None,
                upload_after=2 * SHORT_VALIDATION_SECONDS if is_due else LONG_VALIDATION_SECONDS,
                is_uploading=lambda: self.manager.is_saving,
                exit_now=lambda level: self._shutdown.exit_now(level, self.record_preemption),
            )

    def _after_validation(self) -> None:
        if self._validation_began is not None:
            self._validation_seconds = time.monotonic() - self._validation_began
            self._validation_began = None
        if watcher := self._watcher:
            self._ranks.maximum([0])  # The watcher goes on while other ranks are still validating.
            watcher.stop()
            self._watcher = None
            if self._ranks.maximum([watcher.has_uploaded])[0]:
                watcher.upload()

    def _finish(self) -> None:
        self._save_and_wait(Boundary.END, self._agree())
        failure = next(filter(None, self._ranks.gather(self.manager.status().failure)), None)
        if (level := PreemptionLevel(self._ranks.maximum([self._monitor.level()])[0])) >= PreemptionLevel.REQUEUE:
            self._shutdown.exit(level, self.record_preemption())
        if failure:
            raise type(failure)(f"Training has finished, but its final state was not saved. {failure}")
        self.record_end("finished")

    @gc_paused()
    def _save(self, boundary: Boundary, *, is_routine: bool = False) -> Callable[[], None]:
        """Captures and copies the state. Calling the result starts the upload."""
        trainer, began, place = self._trainer, time.monotonic(), self._places.current
        state = self._state.capture(boundary, self._ranks)
        state[KEY]["identity"] = self._identity
        summary: Summary = {
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "finished": boundary is Boundary.END,
            "trained_seconds": self.policy.trained_seconds,
            "attempt": self.policy.totals(saves_to_come=1),
        }
        self._is_copying = is_routine and not has_save_hooks(self._state.script)
        pending = self.manager.save(state, summary, self._state.strategy.parameters().values(), defer=self._is_copying)
        stall_seconds = time.monotonic() - began

        def start_upload() -> None:
            if self._is_stopping or self._monitor.level() >= PreemptionLevel.REQUEUE:
                pending.hurry()
            elif self._monitor.level():
                pending.speed_up()
            pending.start()
            self._saved_place = place
            self._unfollowed.append(self.manager.name)
            self._monitor.note_save()
            self.policy.note_save(summary["step"] if boundary is Boundary.BATCH else None, stall_seconds)

        return start_upload

    def _follow_saves(self) -> None:
        while self._unfollowed:
            self.check.follow(self._unfollowed.pop())

    def _save_and_stop(self, boundary: Boundary, agreed: Agreement) -> NoReturn:
        self._is_stopping = True
        if self.manager.pending:
            self.manager.pending.hurry()
        self._save_and_wait(boundary, agreed)
        message = self.record_preemption()
        if boundary is Boundary.BATCH:
            self._follow_saves()
            self.check.fetch_last_batch()
        self._shutdown.exit(PreemptionLevel(agreed.level), message)

    def _save_and_wait(self, boundary: Boundary, agreed: Agreement) -> None:
        """An upload in flight is left to finish if it is nearly there, and otherwise gives way to this newer one."""
        manager, is_newer = self.manager, self._places.current != self._saved_place
        if (
            manager.pending
            and is_newer
            and agreed.is_far_from_durable
            and (agreed.is_store_failing or agreed.must_stop)
        ):
            manager.pending.cancel()
        manager.wait()
        if self._ranks.maximum([manager.status().failure is not None])[0] or is_newer:
            self._save(boundary)()
            manager.wait()

    def _await_upload(self, agreed: Agreement, seconds: float) -> Agreement:
        """Gives up early if the store is failing, since training must go on, or on a preemption."""
        polls = seconds / _POLL_SECONDS  # Counted, because the ranks' clocks would not agree.
        while agreed.is_saving and not agreed.is_store_failing and not agreed.must_stop and polls > 0:
            self.manager.wait(_POLL_SECONDS)
            agreed, polls = self._agree(), polls - 1
        return agreed

    def _is_overdue(self) -> bool:
        waited = self._monitor.seconds_since_signal() + self.policy.last_step_seconds  # After one more batch.
        patience = min(WINDOW_PATIENCE_SECONDS, (self._shutdown.grace_seconds or math.inf) / 4)
        return self._monitor.level() >= PreemptionLevel.REQUEUE and waited > patience

    def _agree(self) -> Agreement:
        """Raises, on all ranks alike, if any has a reason not to train on."""
        mine, fatal = self._own_view()
        agreed = Agreement(*self._ranks.maximum(mine))
        if agreed.is_fatal:
            if not mine.is_store_failing:
                self.manager.wait()
            raise next(filter(None, self._ranks.gather(fatal)))
        return agreed

    def _own_view(self) -> tuple[Agreement, PreemptError | None]:
        status, is_first = self.manager.status(), self._ranks.rank == 0
        fatal = self.manager.fatal_error(status)
        if is_first and (figures := self.policy.note_status(status)):
            metrics.send_to_loggers(self._trainer, {f"preempt/{name}": value for name, value in figures.items()})
        mine = Agreement(
            level=self._monitor.level(),
            is_overdue=self._is_overdue(),
            is_step_due=self.policy.is_step_due(self._trainer.global_step),
            is_time_due=is_first
            and (status.was_dropped or self.policy.is_time_due(has_failed=status.failure is not None)),
            is_saving=status.is_saving,
            is_store_failing=status.is_store_failing,
            is_far_from_durable=status.is_saving and (status.is_store_failing or not status.is_half_stored),
            has_failed=status.failure is not None,
            is_fatal=fatal is not None,
            validation_ms=int(1000 * self._validation_seconds),
        )
        return mine, fatal

    def _can_save(self, agreed: Agreement) -> bool:
        return not agreed.is_saving and (bool(agreed.has_failed) or self._places.current != self._saved_place)
