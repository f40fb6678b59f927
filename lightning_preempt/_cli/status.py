"""What `status` finds of one job or of many, and how it shows that."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

from lightning_preempt._cli import display, health, timeline
from lightning_preempt._cli.health import AttemptRecords
from lightning_preempt._cli.inventory import Inventory
from lightning_preempt._cli.timeline import Row
from lightning_preempt._durations import format_duration
from lightning_preempt._log import counted, printable
from lightning_preempt._manager.progress import lack_of_progress
from lightning_preempt._store.records import ErrorRecord
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel

_MAX_NOTE = 100
_OF_ATTEMPTS = [
    *("attempt", "began", "ranks", "from step", "to step", "ended", "steps lost", "ran", "saving", "restoring"),
    *("resume", "host"),
]


def overview(inventory: Inventory) -> Row:
    """It takes the same few requests however many attempts there were."""
    found, refused = health.of_job(inventory)
    resume = next(iter(inventory.candidates(inventory.latest_training)), None)
    steps = [found.step, resume.name.step if resume else None]
    is_over = inventory.is_finished
    fit = inventory.latest_training
    return {
        "url": inventory.job.store.url,
        "state": found.state,
        "finished": is_over,
        "step": max((each for each in steps if each is not None), default=None),
        "host": found.where.get("host"),
        "platform_job": found.where.get("platform_job"),
        "last_sign_time": found.last_sign,
        "last_commit_time": next((each.summary["time"] for each in inventory.entries if "time" in each.summary), None),
        "resumes_from": resume and resume.as_json(),
        "bytes": inventory.size,
        "damaged": sum(entry.state == "damaged" for entry in inventory.entries),
        "refused_launches": refused,
        "error": _as_json(found.error),
        "no_progress": None
        if is_over
        else lack_of_progress(inventory.job, inventory.history, fit, inventory.passed_over()),
    }


def details(inventory: Inventory) -> Row:
    job = inventory.job
    attempts = inventory.history.recorded_attempts
    records = in_parallel(lambda attempt: AttemptRecords.read(job, attempt), attempts, PARALLEL_REQUESTS)
    report = overview(inventory)
    earlier = next((each.error for each in reversed(records) if each.error), ErrorRecord())
    report["error"] = report["error"] or _as_json(earlier)
    return {**report, **timeline.attempts(inventory, dict(zip(attempts, records, strict=True)), job.checks(attempts))}


def urgency(row: Row) -> tuple[object, ...]:
    """A job that only seems to be at work needs a person as much as one that has failed."""
    is_troubled = row["no_progress"] or row["damaged"]
    rank = health.STATES.index(row["state"])
    return min(rank, health.STATES.index("gone")) if is_troubled else rank, -(row["last_sign_time"] or 0), row["job"]


def show_fleet(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> list[object]:
        note = row["error"]["message"] if row["error"] else row["no_progress"] or "damaged" * bool(row["damaged"])
        ages = [display.age(row[key]) or "-" for key in ("last_sign_time", "last_commit_time")]
        places = [row[key] or "-" for key in ("host", "platform_job")]
        return [row["state"], row["step"], *ages, display.size(row["bytes"]), *places, row["job"], note[:_MAX_NOTE]]

    if rows:
        headers = ["state", "step", "last sign", "last commit", "size", "host", "platform's job", "job", "note"]
        display.table(headers, list(map(cells, rows)))
    counts = {state: sum(row["state"] == state for row in rows) for state in health.STATES}
    by_state = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    click.echo(f"{counted(len(rows), 'job')}: {by_state}" if rows else "No job matches.")


def show_job(report: Row) -> None:
    resume = report["resumes_from"]
    share = report["useful_share"]
    refused = report["refused_launches"]
    lines = {
        "Job": report["url"],
        "State": report["state"] + (f", at step {report['step']}" if report["step"] is not None else ""),
        "Where": ", ".join(filter(None, [report["host"], report["platform_job"]])),
        "Last sign": report["last_sign_time"] and f"{display.age(report['last_sign_time'])} ago",
        "Last commit": f"{display.age(report['last_commit_time'])} ago" if report["last_commit_time"] else "none",
        "Resumes from": f"step {resume['step']}, if its bytes verify" if resume else "nothing",
        "Damaged": report["damaged"] and f"{counted(report['damaged'], 'checkpoint')}. `verify` names the files.",
        "Refused": refused and f"{refused} launch{'es' * (refused > 1)} since the last commit",
        "Warning": report["no_progress"],
        "Useful time": share is not None and f"{'~' * report['is_estimate']}{share:.0%} of the attempts' time",
    }
    for name, text in lines.items():
        if text:
            click.echo(f"{name + ':':14}{printable(text)}")
    if report["attempts"]:
        click.echo()
        display.table(_OF_ATTEMPTS, [_attempt_row(row) for row in report["attempts"]])
    if report["is_estimate"]:
        click.echo("\n~ is an estimate, from that attempt's last heartbeat or commit.")
    for row in report["attempts"]:
        if row["check"] in ("differs", "partial"):
            click.echo(f"\nAttempt {row['attempt']}: {printable(row['check_message'])}")
    if report["error"]:
        _show_error(report["error"])


def _show_error(error: Mapping[str, Any]) -> None:
    where = f", on rank {error['rank']}" if error["rank"] is not None else ""
    where += f" ({error['host']})" if error["host"] else ""
    click.echo(f"\nThe last error, {display.age(error['time'])} ago{printable(where)}:")
    lines = (error["traceback"] or "").splitlines()
    message = error["message"].splitlines()
    for line in lines if message and any(message[0] in each for each in lines) else [*message, *lines]:
        click.echo(f"  {printable(line)}")


def _as_json(error: ErrorRecord) -> Row | None:
    return (
        {key: error.get(key) for key in ("outcome", "time", "host", "rank", "message", "traceback")} if error else None
    )


def _attempt_row(row: Row) -> list[object]:
    def figure(key: str, show: Callable[[Any], str] = str) -> str | None:
        return None if row[key] is None else "~" * row["is_estimate"] + show(row[key])

    return [
        row["attempt"],
        time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"])),
        row["ranks"],
        row["first_step"],
        figure("last_step"),
        row["ended"],
        figure("steps_lost"),
        figure("seconds", format_duration),
        figure("saving_seconds", format_duration),
        format_duration(row["restoring_seconds"]),
        row["check"] or "-",
        row["host"],
    ]
