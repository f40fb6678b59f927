"""What the ranks do where they meet. No clock, no store and no collective."""

import enum
from typing import NamedTuple

from lightning_preempt._platforms.monitor import PreemptionLevel

SHORT_VALIDATION_SECONDS = 1.0  # A preemption can wait for the end of one like this.


class Occasion(enum.IntEnum):
    """Where the ranks meet."""

    STEP = enum.auto()  # Before the first batch of an optimizer step.
    WINDOW = enum.auto()  # Before a later batch of it.
    VALIDATION = enum.auto()
    LAST = enum.auto()  # Before the script's own hooks at the end of training.
    END = enum.auto()


class Agreement(NamedTuple):
    """Each field is the maximum over all ranks."""

    occasion: int
    step: int = 0
    level: int = PreemptionLevel.NONE
    is_unsaved: int = False  # Training has gone on since the last save began.
    is_step_due: int = False
    is_time_due: int = False
    is_overdue: int = False  # A signal cannot wait for the end of the accumulation window.
    validation_ms: int = 0  # What the next one is expected to take.
    is_saving: int = False
    is_far_from_durable: int = False  # Of the save that is running.
    is_store_failing: int = False
    has_failed: int = False  # Of the last save that ended.
    is_outage: int = False  # And through the store's fault.
    is_sending_files: int = False  # That its commit has not waited for.
    is_pruning: int = False
    is_retry_due: int = False
    is_fatal: int = False
    can_end_again: int = False  # There is a save from before the hooks at the end.
    waited_ms: int = 0  # At this meeting.
    has_made_last_save: int = False  # Likewise.

    @property
    def must_stop(self) -> bool:
        return self.level >= PreemptionLevel.TIME_UP

    @property
    def is_news(self) -> bool:
        return bool(self.level or self.is_fatal or self.is_step_due or (self.is_time_due and not self.is_saving))

    @property
    def can_save(self) -> bool:
        return not self.is_saving and bool(self.is_unsaved or self.has_failed)


class Action(enum.Enum):
    """After the first three, the ranks agree and decide again."""

    WAIT = enum.auto()  # A moment, for the save that is running.
    CANCEL = enum.auto()  # That save.
    SAVE_LAST = enum.auto()
    SAVE = enum.auto()  # And train on.
    STAND_BY = enum.auto()  # Copy the state, and upload it if the validation is interrupted or takes long.
    GO_ON = enum.auto()
    STOP = enum.auto()
    FINISH = enum.auto()
    FAIL = enum.auto()


def decide(agreed: Agreement) -> Action:
    if agreed.occasion == Occasion.END and agreed.must_stop and agreed.can_end_again:
        # What those hooks have written goes with the machine, so the training must not count as finished.
        if agreed.is_saving:
            return Action.CANCEL if agreed.has_made_last_save else Action.WAIT
        if agreed.has_made_last_save or not agreed.has_failed:
            return _leave(agreed)
    if agreed.has_made_last_save:
        return Action.WAIT if agreed.is_saving else _leave(agreed)
    is_uploading = agreed.is_saving and not agreed.is_store_failing  # Training does not wait for a failing store.
    if agreed.is_fatal:
        return Action.WAIT if is_uploading else Action.FAIL
    is_long_validation = agreed.validation_ms > 1000 * SHORT_VALIDATION_SECONDS
    match agreed.occasion:
        case Occasion.END:
            return _save_and_leave(agreed)
        case Occasion.WINDOW:
            return _save_and_leave(agreed) if agreed.is_overdue else Action.GO_ON
        case Occasion.VALIDATION if not is_long_validation:
            return Action.GO_ON
        case _ if agreed.must_stop:
            return _save_and_leave(agreed)
        case Occasion.LAST:
            return Action.WAIT if is_uploading else Action.SAVE if agreed.can_save else Action.GO_ON
        case Occasion.VALIDATION:
            is_patient = agreed.waited_ms < max(1000, agreed.validation_ms / 10)
            return Action.WAIT if is_uploading and is_patient else Action.STAND_BY
    if agreed.is_step_due and is_uploading:
        return Action.WAIT
    return Action.SAVE if agreed.is_news and agreed.can_save else Action.GO_ON


def _save_and_leave(agreed: Agreement) -> Action:
    """An upload in flight is left to finish if it is nearly there, and otherwise gives way to the newer state."""
    if not agreed.is_saving:
        return Action.SAVE_LAST if agreed.can_save else _leave(agreed)
    is_pressed = agreed.must_stop or agreed.is_store_failing
    return Action.CANCEL if is_pressed and agreed.is_unsaved and agreed.is_far_from_durable else Action.WAIT


def _leave(agreed: Agreement) -> Action:
    if agreed.must_stop:
        return Action.WAIT if agreed.is_sending_files else Action.STOP
    if agreed.is_outage and not agreed.is_fatal:
        return Action.SAVE_LAST if agreed.is_retry_due else Action.WAIT
    return Action.FAIL if agreed.has_failed else Action.WAIT if agreed.is_pruning else Action.FINISH
