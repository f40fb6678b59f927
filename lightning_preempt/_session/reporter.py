"""Leaves word in the store of how a launch stands and of what ended it, since its log goes with the machine."""

import traceback
from collections.abc import Callable, Collection, Mapping

from lightning_preempt._errors import ConfigurationError, PreemptError, RankLostError, StoreError
from lightning_preempt._manager.liveness import Heartbeat
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._secrets import redacted
from lightning_preempt._session.hangs import Hang, HangWatch
from lightning_preempt._store.job import Job
from lightning_preempt._store.records import Beat, ErrorRecord

_MAX_MESSAGE = 2000
_MAX_TRACEBACK = 20_000


class Reporter:
    """Any thread may use it. `secrets` are those of the script's own."""

    def __init__(
        self,
        manager: CheckpointManager,
        ranks: Ranks,
        hangs: HangWatch,
        storage_options: Mapping[str, object],
        secrets: Collection[str],
    ) -> None:
        self.manager = manager
        self.figures: Callable[[], Beat] | None = None  # From the claim on.
        self._ranks = ranks
        self._hangs = hangs
        self._storage_options = storage_options
        self._secrets = secrets
        self._heartbeat = Heartbeat(self._beat) if ranks.rank == 0 else None

    def note_error(self, error: BaseException) -> None:
        """Call before the ranks part. Only the first to fail records it, as the others may have failed through that."""
        if not self._ranks.is_first_to("fail"):
            return
        is_refusal = isinstance(error, PreemptError) and not isinstance(error, StoreError | RankLostError)
        outcome = "refused" if is_refusal and not self.figures else "failed"
        record = self._record(
            outcome, f"{type(error).__name__}: {_text_of(error)}", "".join(traceback.format_exception(error))
        )
        self.manager.record_error(record, is_of_settings=isinstance(error, ConfigurationError))

    def note_hang(self, hang: Hang) -> None:
        self.manager.record_error(self._record("hung", hang.message, hang.stack))

    def close(self, *, has_finished: bool) -> None:
        if self._heartbeat and has_finished and self.figures:
            self._heartbeat.linger(Job(self.manager.job.store.for_heartbeat()), self.manager.attempt)
        elif self._heartbeat:
            self._heartbeat.stop()

    def _beat(self) -> None:
        beat = self.figures() if self.figures else Beat()
        beat["idle_seconds"] = self._hangs.idle_seconds
        if self._hangs.seems_hung:
            beat["stack"] = self._redacted(self._hangs.own_state().stack)[-_MAX_TRACEBACK:]
        self.manager.beat(beat)

    def _record(self, outcome: str, message: str, stack: str) -> ErrorRecord:
        return {
            "outcome": outcome,
            "rank": self._ranks.rank,
            "message": self._redacted(message)[:_MAX_MESSAGE],
            "traceback": self._redacted(stack)[-_MAX_TRACEBACK:],
        }

    def _redacted(self, text: str) -> str:
        """A long line is cut late, so that no part of a secret is left where the record is cut."""
        lines = (line[: 2 * _MAX_TRACEBACK] for line in text.splitlines()[-1000:])
        clean = redacted("\n".join(lines), self._storage_options, self._secrets)
        return "\n".join(line[:_MAX_MESSAGE] for line in clean.splitlines())


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"
