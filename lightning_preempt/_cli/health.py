"""How a job stands: whether it runs, and if not, why. Imports no torch."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from lightning_preempt._cli.inventory import Entry, Inventory
from lightning_preempt._durations import format_duration
from lightning_preempt._manager import liveness
from lightning_preempt._processes import Process
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.records import AttemptEnd, AttemptStart, Beat, ErrorRecord, Whereabouts
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel

State = Literal[
    "hung",
    "failed",
    "refused",
    "gone",
    "out of time",
    "preempted",
    "stopped",
    "unknown",
    "starting",
    "running",
    "finished",
]
STATES: tuple[State, ...] = get_args(State)  # Those that need a person come first.
_OF_ERRORS: dict[str, State] = {"hung": "hung", "refused": "refused"}
_OF_ENDS: dict[str, State] = {"hung": "hung", "preempted": "preempted", "out of time": "out of time"}


@dataclass
class Health:
    """Of one launch or attempt, or of the job whose latest that is."""

    state: State
    last_sign: float | None = None
    where: Whereabouts = field(default_factory=Whereabouts)
    step: int | None = None
    error: ErrorRecord = field(default_factory=ErrorRecord)
    is_alive: bool = False


@dataclass
class AttemptRecords:
    """All that an attempt has left but its checkpoints."""

    start: AttemptStart
    end: AttemptEnd
    beat: Beat
    error: ErrorRecord

    @classmethod
    def read(cls, job: Job, attempt: Attempt) -> "AttemptRecords":
        end = job.end(attempt)
        error = ErrorRecord() if end.get("outcome") == "finished" else job.error(attempt)
        return cls(job.start(attempt), end, Beat() if end else job.last_beat(attempt), error)

    def health(self) -> Health:
        step = (self.end or self.beat or self.start).get("step")
        if self.error:  # Rank 0 may have been ended before it could say so, or by a signal.
            return Health(
                _OF_ERRORS.get(self.error["outcome"], "failed"), self.error["time"], self.error, step, self.error
            )
        if self.end:
            outcome = self.end.get("outcome", "")
            state = "failed" if outcome.startswith("failed") else _OF_ENDS.get(outcome, "stopped")
            return Health(state, self.end.get("time"), self.start, step)
        health = _by_signs_of_life(self.start, self.beat, "running")
        health.step = step
        return health


def of_job(inventory: Inventory) -> tuple[Health, int]:
    """And how many launches were refused since its last commit."""
    job = inventory.job
    history = inventory.history
    errors = [each for each in in_parallel(job.error, history.failures, PARALLEL_REQUESTS) if each]
    beats = [each for each in in_parallel(job.last_beat, history.launches, PARALLEL_REQUESTS) if each]
    ended = {each.get("process") for each in errors}
    found = [_by_signs_of_life(each, each, "starting") for each in beats if each.get("process") not in ended]
    found += [Health(_OF_ERRORS.get(each["outcome"], "failed"), each["time"], each, error=each) for each in errors]
    if attempt := _attempt_of_interest(inventory):
        found.append(AttemptRecords.read(job, attempt).health())
        if inventory.is_finished:
            found[-1].state = "finished"
        elif last := next((each for each in inventory.entries if _has_ended_in_nan(each, attempt)), None):
            message = f"It has ended at step {last.name.step} with weights that are NaN or infinite."
            found[-1].state = "failed"
            found[-1].error = ErrorRecord(outcome="failed", time=last.summary.get("time", 0), message=message)
    unknown = Health("finished" if inventory.is_finished else "unknown")
    latest = max(found, key=lambda each: (each.is_alive, each.last_sign or 0), default=unknown)
    return latest, sum(each["outcome"] == "refused" for each in errors)


def _has_ended_in_nan(entry: Entry, attempt: Attempt) -> bool:
    is_final = entry.name.attempt == attempt and bool(entry.summary.get("finished"))
    return is_final and entry.state == "not finite" and not entry.is_set_aside


def _attempt_of_interest(inventory: Inventory) -> Attempt | None:
    """Trainings may run side by side, so a finished one gives way to one that is not."""
    history = inventory.history
    recorded = set(history.recorded_attempts)
    unfinished = [] if inventory.is_finished else inventory.unfinished_attempts()
    return max(recorded.intersection(unfinished) or recorded, default=None)


def _by_signs_of_life(start: Whereabouts, beat: Beat, state: State) -> Health:
    last_sign = (beat or start).get("time")
    if "process" not in start or last_sign is None:  # Version 0.2 had no heartbeat.
        return Health("unknown", last_sign)
    process = Process(*start["process"])
    is_silent = liveness.is_silent(last_sign)
    if not (process.is_alive() if process.is_local else not is_silent):
        return Health("gone", last_sign, start)
    if is_silent:
        error = ErrorRecord(outcome="hung", time=last_sign, message="Its process exists, and gives no sign of life.")
    elif "stack" in beat:
        idle = format_duration(beat.get("idle_seconds", 0))
        error = ErrorRecord(
            outcome="hung",
            time=last_sign,
            rank=0,
            message=f"It has made no progress for {idle}.",
            traceback=beat["stack"],
        )
    else:
        return Health(state, last_sign, start, is_alive=True)
    return Health("hung", last_sign, start, error=error, is_alive=True)
