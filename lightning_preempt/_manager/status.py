"""How an attempt's saves stand."""

from typing import NamedTuple

from lightning_preempt._errors import PreemptError, RequestError, StateChangedError, StoreError
from lightning_preempt._io.pending import SaveStatus
from lightning_preempt._store.names import CheckpointName


class AttemptStatus(NamedTuple):
    """What has become of an attempt's saves, at one instant."""

    is_saving: bool = False
    is_half_stored: bool = False  # Of the save that is running.
    committed: CheckpointName | None = None  # The newest.
    upload_seconds: float = 0.0  # Of that one.
    failure: PreemptError | None = None  # Of the last save that ended.
    failing_since: float | None = None
    is_store_failing: bool = False  # A request has failed since the last commit.

    @property
    def was_dropped(self) -> bool:
        """Through no fault of the store, so the next save is due at once."""
        return isinstance(self.failure, StateChangedError)

    @property
    def is_outage(self) -> bool:
        """Of the last failure. Waiting would mend no other kind."""
        return _is_outage(self.failure)

    def after(self, save: SaveStatus, name: CheckpointName) -> "AttemptStatus":
        if save.started_at is None:
            return self
        if save.committed_at is not None:
            seconds = save.committed_at - save.started_at
            return AttemptStatus(save.is_running, True, name, seconds, is_store_failing=save.has_retried)
        is_outage = not save.is_cancelled and _is_outage(save.error)
        return self._replace(
            is_saving=save.is_running,
            is_half_stored=save.stored_share >= 0.5,
            failure=save.error if isinstance(save.error, PreemptError) else self.failure,
            failing_since=self.failing_since or (save.started_at if is_outage else None),
            is_store_failing=self.is_store_failing or save.has_retried or is_outage,
        )


def _is_outage(error: BaseException | None) -> bool:
    return isinstance(error, StoreError) and not isinstance(error, RequestError)
