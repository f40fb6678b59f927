"""A rehearsal's progress on stderr, and its verdict as text or JSON."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from lightning_preempt._cli import display
from lightning_preempt._cli.rehearsal.run import Result
from lightning_preempt._durations import format_duration
from lightning_preempt._log import counted, printable

EXIT_CODES = {"exact": 0, "incomplete": 0, "inexact": 1, "not reproducible": 1, "failed": 5, "no callback": 6}


@contextmanager
def progress(title: str) -> Iterator[Callable[[int], None]]:
    click.echo(title, err=True)
    began = time.monotonic()
    steps = list[int]()
    with Console(stderr=True).status(Text("starting")) as status:

        def on_step(step: int) -> None:
            steps.append(step)
            status.update(Text(f"step {step}"))

        yield on_step
    done = f"steps {steps[0]} to {steps[-1]}" if steps else "no step"
    click.echo(f"   {done} in {format_duration(time.monotonic() - began)}", err=True)


def as_json(result: Result) -> dict[str, Any]:
    def median(values: list[float]) -> float | None:
        return statistics.median(values) if values else None

    return {
        "verdict": result.verdict,
        "steps": result.steps,
        "ranks": result.ranks,
        "difference": result.difference and result.difference._asdict(),
        "resumes": [{"signal": each.signal, "place": each.place, "step": each.step} for each in result.resumes],
        "checkpoint_bytes": max((save["bytes"] for save in result.saves), default=None),
        "stall_seconds": median([save["stall_seconds"] for save in result.saves]),
        "durable_seconds": median([save["durable_seconds"] for save in result.saves]),
        "resume_seconds": median([each.restoring_seconds for each in result.resumes]),
        "restart_seconds": median([each.restart_seconds for each in result.resumes]),
        "notes": result.notes,
        "error": result.error,
    }


def show(result: Result) -> None:
    figures = as_json(result)
    click.echo()
    click.secho(_headline(result), fg={"exact": "green", "incomplete": "yellow"}.get(result.verdict, "red"), bold=True)
    if result.difference:
        click.echo(f"Likely cause: {printable(result.difference.cause)}.")
    if result.saves:
        stall, durable = (_duration(figures[key]) for key in ("stall_seconds", "durable_seconds"))
        size = display.size(figures["checkpoint_bytes"])
        click.echo(f"Checkpoint:   {size}. A save stalls training for {stall}, and is durable after {durable}.")
    if result.resumes:
        resume, restart = (_duration(figures[key]) for key in ("resume_seconds", "restart_seconds"))
        click.echo(f"Resume:       {resume} from setup to training, and {restart} from the launch.")
    for note in result.notes:
        click.echo(f"Note: {printable(note)}")


def _duration(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else format_duration(seconds)


def _headline(result: Result) -> str:
    if not (found := result.difference):
        on_ranks = f" on {result.ranks} ranks" * (result.ranks > 1)
        return (
            f"{result.verdict.capitalize()}: through {counted(len(result.resumes), 'interruption')}, all "
            f"{result.steps} steps{on_ranks} had the same batches, losses, learning rates and weights."
        )
    where = f"at step {found.step}" + f" on rank {found.rank}" * (result.ranks > 1)
    what = printable(f"in the {found.quantity}" + f" ({found.detail})" * bool(found.detail))
    if result.verdict == "not reproducible":
        return f"Not reproducible: two undisturbed runs first differ {where}, {what}."
    if not result.resumes:
        return f"Inexact: before any interruption, the run first differs {where}, {what}."
    last = result.resumes[-1]
    return (
        f"Inexact: after {last.signal} {last.place} and a resume from step {last.step}, the run first differs "
        f"{where}, {what}."
    )
