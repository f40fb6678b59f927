"""A job's attempts, one after another, worked out from their records. No I/O."""

from collections.abc import Mapping
from typing import Any

from lightning_preempt._cli.health import AttemptRecords
from lightning_preempt._cli.inventory import Inventory
from lightning_preempt._store.names import Attempt, CheckpointName
from lightning_preempt._store.records import AttemptCheck, AttemptEnd

Row = dict[str, Any]  # As `--json` prints it.
Records = Mapping[Attempt, AttemptRecords]  # Oldest first.

_ENDED = {"gone": "killed", "unknown": "running or killed"}


def attempts(inventory: Inventory, records: Records, checks: Mapping[Attempt, AttemptCheck]) -> Row:
    rows = {
        attempt: _row(attempt, each, each.end or _estimate_end(attempt, inventory, records), checks.get(attempt, {}))
        for attempt, each in records.items()
        if each.start
    }
    useful = 0.0
    total = 0.0
    next_steps: dict[int | None, int] = {}  # By training: where the attempt after this one began.
    for attempt, row in reversed(rows.items()):
        fit = inventory.history.fits.get(attempt)
        if row["ended"] == _ENDED["unknown"] and attempt != next(reversed(rows)):
            row["ended"] = "killed"
        resume = next(iter(inventory.candidates(fit)), None)
        # Formats 1 and 2 do not tell the training of an attempt that has no checkpoint.
        next_step = next_steps.get(fit, resume.name.step if resume else 0)
        next_steps[fit] = next_steps[None] = row["first_step"]
        if row["last_step"] is not None:
            done = row["last_step"] - row["first_step"]
            lost = 0 if row["ended"] == "running" else max(0, row["last_step"] - next_step)
            row["steps_lost"] = lost
            training = row["seconds"] - row["restoring_seconds"] - row["saving_seconds"]
            useful += max(0.0, training) * max(0.0, 1 - lost / done) if done > 0 else 0.0
            total += row["seconds"]
    return {
        "attempts": list(rows.values()),
        "useful_share": useful / total if total > 0 else None,
        "is_estimate": any(row["is_estimate"] for row in rows.values()),
    }


def _row(attempt: Attempt, records: AttemptRecords, end: AttemptEnd, check: AttemptCheck) -> Row:
    start = records.start
    restoring = start["restoring_seconds"]
    state = records.health().state
    is_failure_of_other_rank = state == "failed" and not end.get("outcome", "").startswith("failed")
    ended = state if is_failure_of_other_rank else end.get("outcome", _ENDED.get(state, state))
    return {
        "attempt": attempt.number,
        "time": start["time"] - restoring,
        "host": start.get("host"),
        "platform_job": start.get("platform_job"),
        "ranks": start["ranks"],
        "first_step": start["step"],
        "last_step": end.get("step"),
        "ended": ended,
        "steps_lost": None,
        "seconds": restoring + end["seconds"] if "seconds" in end else None,
        "saving_seconds": end.get("saving_seconds"),
        "restoring_seconds": restoring,
        "is_estimate": "outcome" not in end,
        "check": check.get("outcome", "unchecked" if start.get("from") else None),
        "check_message": check.get("message"),
    }


def _estimate_end(attempt: Attempt, inventory: Inventory, records: Records) -> AttemptEnd:
    """By its last heartbeat. Where a commit is later, a killed attempt dies half an interval after that, on average."""
    own = records[attempt]
    summaries = [entry.summary for entry in inventory.entries if entry.name.attempt == attempt]
    for later in records.values():  # Its checkpoints may have been pruned since.
        if (name := CheckpointName.parse(later.start.get("from") or "")) and name.attempt == attempt:
            summaries.append(later.start.get("from_summary", {}))
    last = max((each for each in summaries if "attempt" in each), key=lambda each: each["step"], default=None)
    beat = own.beat
    if {"step", "seconds", "saving_seconds"} <= beat.keys() and beat["step"] >= (last["step"] if last else 0):
        return {"step": beat["step"], "seconds": beat["seconds"], "saving_seconds": beat["saving_seconds"]}
    if last is None:
        return {}
    so_far = last["attempt"]
    stretch = 1 if own.health().is_alive else 1 + 0.5 / so_far["saves"]
    step = own.start["step"] + round((last["step"] - own.start["step"]) * stretch)
    return {"step": step, "seconds": so_far["seconds"] * stretch, "saving_seconds": so_far["saving_seconds"]}
