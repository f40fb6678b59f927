"""Every resume checks itself: an attempt notes what followed each checkpoint, and the next one compares."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import NoReturn, cast

from lightning_preempt._checks import verdict
from lightning_preempt._checks.fingerprint import VERSION, Fingerprint
from lightning_preempt._checks.verdict import Verdict
from lightning_preempt._log import log, printable
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.recorder import StepRecorder
from lightning_preempt._store.fingerprints import FingerprintStore, Part
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.threads import in_background, in_parallel

FETCH_SECONDS = 1.0  # A job that is stopping waits this long for its next batch,
WRITE_SECONDS = 1.0  # and this long for its fingerprints to be stored.
_PARTS: tuple[Part, Part] = ("batch", "step")


class ResumeCheck:
    """Belongs to the training thread. It writes in the background, and a write that fails is let go."""

    def __init__(
        self, recorder: StepRecorder, choices: dict[str, str], job: Job, attempt: Attempt, ranks: Ranks
    ) -> None:
        self._recorder = recorder
        self._choices = choices
        self._attempt = attempt
        self._ranks = ranks
        self._job = Job(job.store.with_few_retries().reporting_retries(lambda: None))  # Its failures are no outage.
        self._fingerprints = FingerprintStore(self._job.store)
        self._writes: list[Future[None]] = []
        self._conclude: Callable[[], None] | None = None

    def expect(self, name: CheckpointName, edits: list[str], missing: list[str], *, is_resized: bool) -> None:
        """This attempt has resumed from `name`, and the user has made `edits` since. `missing` did not come back."""
        before = Fingerprint() if is_resized else self._read(name)
        now = Fingerprint()
        if not any(self._ranks.gather(bool(before))):
            self._report(verdict.unchecked(name.step, is_resized=is_resized))
            return
        self._recorder.record_next(now.update, now.update)

        def conclude() -> None:
            mine = verdict.judge_rank(before, now, edits + self._edits_since(before), missing)
            results = self._ranks.gather(mine)
            stored = verdict.judge(name.step, list(map(verdict.without_names, results)))
            self._report(verdict.judge(name.step, results), stored)

        self._conclude = conclude

    def conclude(self) -> None:
        """Every rank must call this at the same boundary, once a whole step has run."""
        conclude = self._conclude
        self._conclude = None
        if conclude:
            conclude()

    def follow(self, name: CheckpointName) -> None:
        """Leaves a fingerprint of the step after the checkpoint that has just been copied."""

        def write(part: Part, fingerprint: Fingerprint) -> None:
            values = {"version": VERSION, **fingerprint}
            self._in_background(lambda: self._fingerprints.put(name, self._ranks.rank, part, values))

        def write_batch(fingerprint: Fingerprint) -> None:
            write("batch", {**fingerprint, "batch": {**fingerprint["batch"], "names": {}}, "choices": self._choices})

        self._recorder.record_next(write_batch, lambda fingerprint: write("step", fingerprint))

    def fetch_last_batch(self) -> None:
        """For a job that stops before the step after its checkpoint. Call it after the commit, which comes first."""
        if self._recorder.awaits_batch and threading.current_thread() is threading.main_thread():
            # The signal may have killed the loader's workers, and nothing here may change how the job ends.
            with suppress(Exception, _OutOfTime), _time_limit(FETCH_SECONDS):
                self._recorder.fetch_batch()
        self.wait()

    def wait(self, seconds: float = WRITE_SECONDS) -> None:
        writes = self._writes
        self._writes = []
        wait(writes, seconds)

    def _read(self, name: CheckpointName) -> Fingerprint:
        parts = in_parallel(lambda part: self._fingerprints.get(name, self._ranks.rank, part), _PARTS, len(_PARTS))
        batch, step = (part if part.get("version") == VERSION else {} for part in parts)
        return cast(Fingerprint, {**batch, **step} if batch else {})

    def _edits_since(self, before: Fingerprint) -> list[str]:
        stored = before.get("choices", {})
        return [name for name, text in self._choices.items() if stored.get(name, text) != text]

    def _report(self, result: Verdict, stored: Verdict | None = None) -> None:
        if self._ranks.rank == 0:
            (log.warning if result.outcome in ("differs", "partial") else log.info)(printable(result.message))
            self._in_background(lambda: self._job.record_check(self._attempt, *(stored or result)))

    def _in_background(self, write: Callable[[], None]) -> None:
        def after_a_pause() -> None:
            time.sleep(0.001)  # Or the training thread, which starts this one, would wait for the GIL.
            write()

        self._writes = [*(each for each in self._writes if not each.done()), in_background(after_a_pause)]


class _OutOfTime(BaseException):
    """Not an Exception, so that no retry loop in a dataset swallows it."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """On the training thread itself, since a dataset may hold what only that thread can use."""

    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    theirs = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, theirs)
