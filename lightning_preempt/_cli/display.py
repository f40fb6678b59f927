"""Tables and progress bars. Whatever comes from the store is shown as text, never as markup."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from lightning_preempt._durations import format_duration
from lightning_preempt._log import counted, printable

size = decimal


def as_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    shown = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        shown.add_row(*(Text("?" if cell is None else printable(str(cell))) for cell in row))
    Console(width=10_000).print(shown)  # Never wrapped or cut, so that a name can be copied.


def state(row: Mapping[str, Any]) -> str:
    return str(row["state"]) + ", milestone" * bool(row.get("milestone"))


def age(moment: float | None) -> str | None:
    return None if moment is None else format_duration(max(0.0, time.time() - moment))


@contextmanager
def progress(what: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shown only on a terminal."""
    console = Console(stderr=True)
    columns = TextColumn(what), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)


def status(report: Mapping[str, Any]) -> None:
    resume = report["resumes_from"]
    share = report["useful_share"]
    click.echo(f"Job:          {printable(report['url'])}")
    click.echo(f"State:        {'finished' if report['finished'] else 'not finished'}")
    click.echo(f"Last commit:  {f'{ago} ago' if (ago := age(report['last_commit_time'])) else 'none'}")
    click.echo(f"Resumes from: step {resume['step']}, if its bytes verify" if resume else "Resumes from: nothing")
    if report["damaged"]:
        click.echo(f"Damaged:      {counted(report['damaged'], 'checkpoint')}. `verify` names the files.")
    if report["no_progress"]:
        click.echo(f"Warning:      {printable(report['no_progress'])}")
    if share is not None:
        click.echo(f"Useful time:  {'~' * report['is_estimate']}{share:.0%} of the attempts' time")
    if report["attempts"]:
        click.echo()
        headers = [
            "attempt",
            "began",
            "ranks",
            "from step",
            "to step",
            "ended",
            "steps lost",
            "ran",
            "saving",
            "restoring",
            "resume",
        ]
        table(headers, [_attempt_row(row) for row in report["attempts"]])
    for row in report["attempts"]:
        if row["check"] in ("differs", "partial"):
            click.echo(f"\nAttempt {row['attempt']}: {printable(row['check_message'])}")
    if report["is_estimate"]:
        click.echo("\n~ is an estimate: a killed attempt is taken to have died halfway between two saves.")


def _attempt_row(row: Mapping[str, Any]) -> list[object]:
    def figure(key: str, show: Callable[[Any], str] = str) -> str | None:
        return None if row[key] is None else "~" * row["is_estimate"] + show(row[key])

    return [
        *(
            row["attempt"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"])),
            row["ranks"],
            row["first_step"],
        ),
        *(figure("last_step"), row["ended"], figure("steps_lost"), figure("seconds", format_duration)),
        *(figure("saving_seconds", format_duration), format_duration(row["restoring_seconds"])),
        row["check"] or "-",
    ]
