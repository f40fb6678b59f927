"""Tells whether an attempt is still at work. Imports no torch, since the command asks too."""

import threading
import time
from contextlib import suppress

from lightning_preempt._errors import StoreError
from lightning_preempt._log import log
from lightning_preempt._processes import Process
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt

BEAT_SECONDS = 30.0
_MISSED_BEATS = 3


class Heartbeat:
    """Tells other machines that an attempt's process is alive. A process has one, for its latest attempt.

    After a finished training it goes on, since the script may have a further stage to come.
    """

    _latest: "Heartbeat | None" = None

    def __init__(self, job: Job, attempt: Attempt) -> None:
        self._job = Job(job.store.with_few_retries().reporting_retries(lambda: None))  # Its failures are no outage.
        self._attempt = attempt
        self._is_stopped = threading.Event()
        self.is_lingering = False
        if Heartbeat._latest and Heartbeat._latest.is_lingering:
            Heartbeat._latest.stop()
        Heartbeat._latest = self
        threading.Thread(target=self._beat, name="preempt-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def _beat(self) -> None:
        while not self._is_stopped.wait(BEAT_SECONDS):
            with suppress(StoreError):
                if self.is_lingering and not self._job.start(self._attempt):
                    return  # Someone has deleted the job.
                self._job.beat(self._attempt)


def may_be_alive(job: Job, attempt: Attempt) -> bool:
    """Of its process, which may have gone on to other work. On another machine, by the age of its heartbeat."""
    process = _process_of(job, attempt)
    if process and not process.is_local:
        return _seconds_to_silence(job, attempt) > 0
    return bool(process and process.is_alive())


def is_running(job: Job, attempt: Attempt) -> bool:
    """A fresh heartbeat may be a dead machine's last, so this waits for the next."""
    process = _process_of(job, attempt)
    if not process or job.end(attempt):
        return False
    if process.is_local:
        return process.is_alive()
    beat = job.last_beat(attempt)
    seconds = _seconds_to_silence(job, attempt)
    if seconds > 0:
        log.info(f"Waiting up to {seconds:.0f} s to see whether attempt {attempt.number} is still running.")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not job.end(attempt):
        time.sleep(BEAT_SECONDS / 15)
        if job.last_beat(attempt) != beat:
            return True
    return False


def _process_of(job: Job, attempt: Attempt) -> Process | None:
    """Formats 1 and 2 do not name it."""
    fields = job.start(attempt).get("process")
    return Process(*fields) if fields else None


def _seconds_to_silence(job: Job, attempt: Attempt) -> float:
    age = time.time() - (job.last_beat(attempt) or job.start(attempt)["time"])
    return _MISSED_BEATS * BEAT_SECONDS - max(0.0, age)
