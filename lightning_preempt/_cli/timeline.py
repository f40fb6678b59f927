"""A job's attempts, one after another, worked out from their records. No I/O."""

from collections.abc import Mapping
from typing import Any

from lightning_preempt._cli.inventory import Inventory
from lightning_preempt._store.job import AttemptCheck, AttemptEnd, AttemptStart, Records
from lightning_preempt._store.names import Attempt, CheckpointName

Row = dict[str, Any]  # As `--json` prints it.


def status(inventory: Inventory, records: Records, checks: Mapping[Attempt, AttemptCheck]) -> Row:
    resume = next(iter(inventory.candidates(inventory.latest_training)), None)
    rows = [
        _row(attempt, start, end or _estimate_end(attempt, start, inventory, records), checks.get(attempt, {}))
        for attempt, (start, end) in records.items()
        if start
    ]
    next_steps = [*(row["first_step"] for row in rows[1:]), resume.name.step if resume else 0]
    useful = 0.0
    total = 0.0
    for row, next_step in zip(rows, next_steps, strict=False):
        if row["last_step"] is not None:
            done = row["last_step"] - row["first_step"]
            row["steps_lost"] = max(0, row["last_step"] - next_step)
            training = row["seconds"] - row["restoring_seconds"] - row["saving_seconds"]
            useful += max(0.0, training) * max(0.0, 1 - row["steps_lost"] / done) if done > 0 else 0.0
            total += row["seconds"]
    if rows and rows[-1]["ended"] == "killed":
        rows[-1]["ended"] = "running or killed"
    return {
        "url": inventory.job.store.url,
        "finished": inventory.is_finished,
        "last_commit_time": next(
            (entry.summary["time"] for entry in inventory.entries if "time" in entry.summary), None
        ),
        "resumes_from": resume and resume.as_json(),
        "damaged": sum(entry.state == "damaged" for entry in inventory.entries),
        "attempts": rows,
        "useful_share": useful / total if total > 0 else None,
        "is_estimate": any(row["is_estimate"] for row in rows),
    }


def _row(attempt: Attempt, start: AttemptStart, end: AttemptEnd, check: AttemptCheck) -> Row:
    restoring = start["restoring_seconds"]
    return {
        "attempt": attempt.number,
        "time": start["time"] - restoring,
        "ranks": start["ranks"],
        "first_step": start["step"],
        "last_step": end.get("step"),
        "ended": end.get("outcome", "killed"),
        "steps_lost": None,
        "seconds": restoring + end["seconds"] if "seconds" in end else None,
        "saving_seconds": end.get("saving_seconds"),
        "restoring_seconds": restoring,
        "is_estimate": "outcome" not in end,
        "check": check.get("outcome", "unchecked" if start.get("from") else None),
        "check_message": check.get("message"),
    }


def _estimate_end(attempt: Attempt, start: AttemptStart, inventory: Inventory, records: Records) -> AttemptEnd:
    """A killed attempt leaves no word. On average it dies half an interval after its last commit."""
    summaries = [entry.summary for entry in inventory.entries if entry.name.attempt == attempt]
    for later, _ in records.values():  # Its checkpoints may have been pruned since.
        if (name := CheckpointName.parse(later.get("from") or "")) and name.attempt == attempt:
            summaries.append(later["from_summary"])
    last = max((each for each in summaries if "attempt" in each), key=lambda each: each["step"], default=None)
    if last is None:
        return {}
    so_far = last["attempt"]
    stretch = 1 + 0.5 / last["attempt"]["saves"]
    step = start["step"] + round((last["step"] - start["step"]) * stretch)
    return {"step": step, "seconds": so_far["seconds"] * stretch, "saving_seconds": so_far["saving_seconds"]}
