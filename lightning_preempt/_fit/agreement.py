"""Where the ranks can meet, and what they decide there."""

from typing import NamedTuple

from lightning_preempt._lightning.snapshot import Boundary
from lightning_preempt._platforms.monitor import PreemptionLevel

_PLACES_IN_WINDOW = 1 << 24
END = 1 << 60


class Places:
    """Numbers the boundaries, alike on all ranks.

    Epochs, validations and so accumulation windows may end at other batches on each rank. What the ranks have in common
    is how many windows they have closed, since each closes in a collective.
    """

    def __init__(self, batch: int) -> None:
        self._batch, self._windows, self._batches_in_window = batch, 1, 0
        self.current = 0

    def advance(self, boundary: Boundary, batch: int, *, is_accumulating: bool) -> None:
        if batch != self._batch:
            self._windows += not is_accumulating
            self._batch, self._batches_in_window = batch, self._batches_in_window + 1 if is_accumulating else 0
        within = 2 * self._batches_in_window + (boundary is Boundary.BATCH)
        self.current = END if boundary is Boundary.END else self._windows * _PLACES_IN_WINDOW + within

    @property
    def end_of_window(self) -> int:
        """Not a boundary, and later than any within this window."""
        return (self._windows + 1) * _PLACES_IN_WINDOW - 1


class Agreement(NamedTuple):
    """What the ranks decide on. Each field is the maximum over all of them."""

    level: int
    is_overdue: int  # A signal cannot wait for the end of the accumulation window.
    is_step_due: int
    is_time_due: int
    is_saving: int
    is_store_failing: int
    is_far_from_durable: int
    has_failed: int
    is_fatal: int
    validation_ms: int  # What the next one is expected to take.

    @property
    def must_stop(self) -> bool:
        return self.level >= PreemptionLevel.REQUEUE

    @property
    def is_news(self) -> bool:
        return bool(self.level or self.is_fatal or self.is_step_due or (self.is_time_due and not self.is_saving))
