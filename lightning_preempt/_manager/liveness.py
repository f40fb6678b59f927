"""Tells whether an attempt is still at work. Imports no torch, since the command asks too."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_preempt._errors import StoreError
from lightning_preempt._log import log
from lightning_preempt._platforms import job_ids
from lightning_preempt._processes import Process
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.records import Whereabouts

BEAT_SECONDS = 30.0
_MISSED_BEATS = 3


class Heartbeat:
    """Tells other machines that a launch is alive, and how it stands."""

    _lingering: "Heartbeat | None" = None

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._is_stopped = threading.Event()
        threading.Thread(target=self._run, name="preempt-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def linger(self, job: Job, attempt: Attempt) -> None:
        """For a process's last finished training, since the script may have a further stage to come."""

        def beat() -> None:
            if job.start(attempt):
                job.beat(attempt, {"time": time.time()})
            else:  # Someone has deleted the job.
                self.stop()

        self._beat = beat
        if Heartbeat._lingering:
            Heartbeat._lingering.stop()
        Heartbeat._lingering = self

    def _run(self) -> None:
        while not self._is_stopped.wait(BEAT_SECONDS):
            with suppress(StoreError):
                self._beat()


def whereabouts() -> Whereabouts:
    return {
        "time": time.time(),
        "host": socket.gethostname(),
        "platform_job": job_ids.describe_scheduled_job(),
        "process": Process.this(),
    }


def is_silent(last_sign: float) -> bool:
    return time.time() - last_sign > _MISSED_BEATS * BEAT_SECONDS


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
    age = time.time() - (job.last_beat(attempt) or job.start(attempt))["time"]
    return _MISSED_BEATS * BEAT_SECONDS - max(0.0, age)
