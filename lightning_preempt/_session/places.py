"""Numbers the boundaries, alike on all ranks, so that they can name a place to meet."""

from lightning_preempt._session.training import Boundary, BoundaryKind

END = 1 << 60
_AT_THE_END = {BoundaryKind.LAST: END - 1, BoundaryKind.END: END}
_PLACES_IN_WINDOW = 1 << 24


class Places:
    """Epochs, validations and so accumulation windows may end at other batches on each rank.

    What the ranks have in common is how many windows they have closed, since each closes in a collective.
    """

    def __init__(self) -> None:
        self.current = 0
        self._batch: int | None = None
        self._windows = 1
        self._batches_in_window = 0

    def advance(self, where: Boundary) -> None:
        if self._batch not in (None, where.batch):
            self._windows += not where.is_accumulating
            self._batches_in_window = self._batches_in_window + 1 if where.is_accumulating else 0
        self._batch = where.batch
        within = 2 * self._batches_in_window + (where.kind is BoundaryKind.BATCH)
        self.current = _AT_THE_END.get(where.kind, self._windows * _PLACES_IN_WINDOW + within)

    @property
    def has_stepped(self) -> bool:
        return self._windows > 1

    @property
    def end_of_window(self) -> int:
        """Not a boundary, and later than any within this window."""
        return (self._windows + 1) * _PLACES_IN_WINDOW - 1
