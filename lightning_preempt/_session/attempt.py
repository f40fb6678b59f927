"""An attempt that has claimed its job. At each boundary it meets the other ranks, and does what they decide."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from lightning_preempt import _activity
from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import PreemptError
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._manager.policy import RETRY_SECONDS, SavePolicy
from lightning_preempt._manager.status import AttemptStatus
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._ranks.ranks import LONG_WAIT_SECONDS, Ranks
from lightning_preempt._session.decision import Action, Agreement, Occasion, decide
from lightning_preempt._session.places import Places
from lightning_preempt._session.resume_check import ResumeCheck
from lightning_preempt._session.standby import Standby
from lightning_preempt._session.state import TrainingState
from lightning_preempt._session.training import Boundary, BoundaryKind
from lightning_preempt._store.manifest import Summary
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._values.arrays import is_array

LONG_VALIDATION_SECONDS = 30.0  # One that lasts this long gets a checkpoint, due or not.
DUE_VALIDATION_SECONDS = 2.0  # And one that lasts this long, where a save is due.
SLOW_STEP_SECONDS = 1.0
WINDOW_PATIENCE_SECONDS = 1.0  # A signal always waits this long for an accumulation window to end.
_POLL_SECONDS = 0.05
_UNKNOWN_SECONDS = 1e9
_OUTCOMES = {PreemptionLevel.INTERRUPT: "interrupted", PreemptionLevel.TIME_UP: "out of time"}


class Stop(NamedTuple):
    """The last save has ended, and the process is to exit."""

    level: PreemptionLevel
    message: str


class RunningAttempt:
    """Belongs to the training thread. The supervisor reads `manager` and `standby`, and may record the end."""

    def __init__(
        self,
        state: TrainingState,
        manager: CheckpointManager,
        policy: SavePolicy,
        check: ResumeCheck,
        ranks: Ranks,
        monitor: PreemptionMonitor,
        grace_seconds: float | None,
    ) -> None:
        self.manager = manager
        self.policy = policy
        self.check = check
        self.standby: Standby | None = None
        self._state = state
        self._training = state.training
        self._ranks = ranks
        self._monitor = monitor
        self._patience_seconds = min(WINDOW_PATIENCE_SECONDS, (grace_seconds or math.inf) / 4)
        parameters = state.training.model.parameters().values()
        self._assumed_bytes = 3 * sum(_own_bytes(each) for each in parameters if is_array(each))  # With Adam's state.
        self._places = Places()
        self._saved_place = 0
        self._unfollowed: list[CheckpointName] = []  # Saves since the last batch.
        self._seconds_since_chance = math.inf  # To meet before a step.
        self._validation_began: float | None = None
        self._validation_seconds = _UNKNOWN_SECONDS
        self._retry_at = 0.0  # Of a last save that fails.
        self._batches_to_step = 1
        self._is_after_last_step = False
        self._can_end_again = False
        self._has_noted_preemption = False
        self._has_recorded_end = False

    @property
    def has_stepped(self) -> bool:
        return self._places.has_stepped

    def on_boundary(self, where: Boundary) -> Stop | None:
        _activity.note()
        self._arrive(where)
        occasion = _occasion(where)
        stop = self._meet_and_act(occasion) if self._is_meeting(occasion, can_save=where.can_save) else None
        if where.kind is BoundaryKind.VALIDATION:
            self._validation_began = time.monotonic()
        elif where.kind is BoundaryKind.BATCH:
            while self._unfollowed:
                self.check.follow(self._unfollowed.pop())
            if stop:
                self.check.fetch_last_batch()
        return stop

    def close_window_early(self) -> None:
        self._ranks.skip_to(self._places.end_of_window)

    def before_update(self) -> None:
        _activity.note()
        began = time.monotonic()
        if self.manager.fence():
            self.policy.note_fence(time.monotonic() - began)

    def tell_of_signal(self) -> None:
        """Any thread may call this."""
        if self._ranks.rank == 0:
            self._monitor.tell_of_signal("The job saves after this step, and exits.")

    def log_commit(self, status: AttemptStatus) -> None:
        """Gives the loggers the figures of the newest commit, once."""
        manager = self.manager
        if self._ranks.rank == 0:
            figures = self.policy.note_status(status, manager.committed_bytes, manager.own_bytes)
            if figures:
                self._training.log_metrics({f"preempt/{name}": value for name, value in figures.items()})

    def seconds_to_stop(self) -> float:
        """From a signal to its commit, by the last step and the last save. Any thread may call this."""
        upload = self.manager.status().upload_seconds or self.manager.seconds_to_store(self._assumed_bytes)
        return self.policy.last_step_seconds + self.policy.stall_seconds + upload

    def record_end(self, outcome: str) -> None:
        if not self._has_recorded_end:
            self._has_recorded_end = True
            self.manager.record_end(outcome, self._training.step, self.policy.totals())

    def record_preemption(self) -> str:
        """Returns the message to exit with."""
        self._note_preemption(self._monitor.level())
        self.record_end(_OUTCOMES.get(self._monitor.level(), "preempted"))
        status = self.manager.status()
        newest = (
            f"Step {status.committed.step} is committed." if status.committed else "This attempt has committed nothing."
        )
        return f"The last save failed. {newest}" if status.failure and status.is_store_failing else newest

    def close(self) -> None:
        if self.standby:
            self.standby.end()
            self.standby = None
        self.check.wait()

    def _arrive(self, where: Boundary) -> None:
        self.policy.note_step(is_uploading=self.manager.is_saving, is_typical=self._validation_began is None)
        self._seconds_since_chance += self.policy.last_step_seconds
        self._end_validation()
        self._places.advance(where)
        self._batches_to_step = where.batches_to_step
        self._is_after_last_step = where.is_after_last_step
        self._saved_place = self._saved_place or self._places.current
        is_at_end = where.kind in (BoundaryKind.LAST, BoundaryKind.END)
        if is_at_end:
            self._ranks.skip_to(self._places.current)
            self._ranks.maximum([], LONG_WAIT_SECONDS)  # A rank may be exporting the model.
        if is_at_end or (self._places.has_stepped and not where.is_accumulating):
            self._state.end_first_step()
            self.check.conclude()

    def _end_validation(self) -> None:
        if self._validation_began is not None:
            self._validation_seconds = time.monotonic() - self._validation_began
            self._validation_began = None
        standby = self.standby
        if standby:
            self._ranks.maximum([], LONG_WAIT_SECONDS)  # It stands by while other ranks are still validating.
            standby.end()
            self.standby = None
            if self._ranks.maximum([standby.has_started])[0]:
                standby.start()

    def _is_meeting(self, occasion: Occasion, *, can_save: bool) -> bool:
        if occasion >= Occasion.LAST:
            return True
        if occasion is Occasion.STEP:
            # After a slow step the ranks always meet: the wait costs nothing, and one more step could cost the save.
            is_slow = self._seconds_since_chance > SLOW_STEP_SECONDS
            has_news = is_slow or self._own_news(occasion, self.manager.status()).is_news
        elif occasion is Occasion.WINDOW:
            has_news = can_save and self._is_overdue()
        elif can_save:
            has_news = True
        else:
            return False
        has_met = self._ranks.meet(self._places.current, has_news=has_news)
        if occasion is Occasion.STEP and (has_met or not has_news):
            self._seconds_since_chance = 0.0
        elif has_met:
            self._seconds_since_chance = math.inf  # It may have been called for a step, so they meet again there.
        return has_met and can_save

    def _meet_and_act(self, occasion: Occasion) -> Stop | None:
        began = time.monotonic()
        has_made_last_save = False
        while True:
            _activity.note()
            waited_ms = int(1000 * (time.monotonic() - began))
            mine = self._own_view(occasion)._replace(waited_ms=waited_ms, has_made_last_save=has_made_last_save)
            agreed = Agreement(*self._ranks.maximum(mine))
            self._note_preemption(agreed.level)
            if agreed.must_stop:
                self._monitor.hear(PreemptionLevel(agreed.level))
                self.tell_of_signal()
            match decide(agreed):
                case Action.WAIT:
                    self._wait_a_moment()
                    continue
                case Action.CANCEL:
                    with self._held_up():
                        self.manager.cancel()
                    continue
                case Action.SAVE_LAST:
                    self._save(agreed)()
                    has_made_last_save = True
                    self._retry_at = time.monotonic() + min(RETRY_SECONDS, max(1.0, (time.monotonic() - began) / 2))
                    continue
                case Action.SAVE:
                    self.policy.request.is_open = False  # A request from here on is for a later state.
                    self._save(agreed, is_routine=not agreed.level and occasion is not Occasion.LAST)()
                    self._can_end_again = occasion is Occasion.LAST
                case Action.STAND_BY:
                    # After the last step, the final save stands in for the cadence's.
                    is_due = (agreed.is_time_due or agreed.is_step_due) and not self._is_after_last_step
                    self.standby = Standby(
                        self._save(agreed) if agreed.can_save else lambda: None,
                        f"validation{self._places.current}",
                        DUE_VALIDATION_SECONDS if is_due else LONG_VALIDATION_SECONDS,
                    )
                case Action.STOP:
                    return Stop(PreemptionLevel(agreed.level), self.record_preemption())
                case Action.FINISH:
                    self.manager.wait()  # Raises what no store has caused.
                    self.record_end("finished")
                case Action.FAIL:
                    raise self._failure(agreed)
            return None

    def _wait_a_moment(self) -> None:
        with self._held_up():
            if self.manager.is_saving:
                self.manager.wait(_POLL_SECONDS)
            elif self.manager.await_pruning(0):
                time.sleep(_POLL_SECONDS)
            else:
                self.manager.await_pruning(_POLL_SECONDS)

    @contextmanager
    def _held_up(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.policy.note_held_up(time.monotonic() - began)

    @gc_paused()
    def _save(self, agreed: Agreement, *, is_routine: bool = False) -> Callable[[], None]:
        """Captures and copies the state. Calling the result starts the upload."""
        began = time.monotonic()
        place = self._places.current
        hooks = self._training.hooks()
        state = self._state.capture(hooks, is_final=agreed.occasion >= Occasion.LAST)
        summary: Summary = {
            "step": agreed.step,  # A rank may have skipped an update, and all must give the checkpoint one name.
            "epoch": self._training.epoch,
            "finished": agreed.occasion == Occasion.END,
            "trained_seconds": self.policy.trained_seconds,
            "attempt": self.policy.totals(saves_to_come=1),
        }
        parameters = self._training.model.parameters().values()
        pending = self.manager.save(state, summary, parameters, defer=is_routine and not hooks.may_disturb_training)
        stall_seconds = time.monotonic() - began
        self.policy.note_held_up(stall_seconds)
        is_before_batch = agreed.occasion in (Occasion.STEP, Occasion.WINDOW)

        def start_upload() -> None:
            self.set_pace()
            pending.start()
            self._saved_place = place
            self._unfollowed.append(self.manager.name)
            self._monitor.note_save()
            self.policy.note_save(agreed.step if is_before_batch else None, stall_seconds)

        return start_upload

    def set_pace(self) -> None:
        """Of the latest save, by what the platform has announced. Any thread may call this."""
        pending = self.manager.pending
        level = self._monitor.level()
        if pending and level:
            pending.hurry(is_urgent=level >= PreemptionLevel.TIME_UP)

    def _note_preemption(self, level: int) -> None:
        if level not in (PreemptionLevel.NONE, PreemptionLevel.INTERRUPT) and not self._has_noted_preemption:
            self._has_noted_preemption = True
            self._training.note_preemption()

    def _own_news(self, occasion: Occasion, status: AttemptStatus) -> Agreement:
        """Only what `is_news` reads, since every step pays for this."""
        self.log_commit(status)
        step = self._training.step
        has_failed = status.failure is not None
        return Agreement(
            occasion=occasion,
            step=step,
            level=self._monitor.level(),
            is_step_due=self.policy.is_step_due(step),
            is_time_due=self._ranks.rank == 0
            and (status.was_dropped or self.policy.is_time_due(has_failed=has_failed)),
            is_saving=status.is_saving,
            has_failed=has_failed,
            is_fatal=self.manager.fatal_error(status) is not None,
        )

    def _own_view(self, occasion: Occasion) -> Agreement:
        status = self.manager.status()
        return self._own_news(occasion, status)._replace(
            is_unsaved=self._places.current != self._saved_place,
            is_overdue=self._is_overdue(),
            validation_ms=int(1000 * self._validation_seconds),
            is_far_from_durable=status.is_saving and (status.is_store_failing or not status.is_half_stored),
            is_store_failing=status.is_store_failing,
            is_outage=status.is_outage,
            is_sending_files=self.manager.is_sending_files,
            is_pruning=not self.manager.await_pruning(0),
            is_retry_due=time.monotonic() >= self._retry_at,
            can_end_again=self._can_end_again,
        )

    def _is_overdue(self) -> bool:
        """Whether a save now, with the gradients, would be committed sooner than one at the window's end."""
        if self._monitor.level() < PreemptionLevel.TIME_UP:
            return False
        gradients = (each.grad for each in self._training.model.parameters().values() if each.grad is not None)
        size = sum(map(_own_bytes, gradients))
        patience = max(
            self.manager.seconds_to_store(size), self._patience_seconds - self._monitor.seconds_since_signal()
        )
        return self._batches_to_step * self.policy.last_step_seconds > patience

    def _failure(self, agreed: Agreement) -> PreemptError:
        """The same on all ranks."""
        status = self.manager.status()
        is_of_last_save = agreed.has_made_last_save
        mine = status.failure if is_of_last_save else self.manager.fatal_error(status)
        error = next(filter(None, self._ranks.gather(mine)))
        if is_of_last_save:
            return type(error)(f"Training has finished, but its final state was not saved. {error}")
        return error


def _own_bytes(tensor: torch.Tensor) -> int:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return 0 if local.is_sparse else local.numel() * local.element_size()


def _occasion(where: Boundary) -> Occasion:
    if where.kind is BoundaryKind.BATCH:
        return Occasion.WINDOW if where.is_accumulating else Occasion.STEP
    return Occasion[where.kind.name]
