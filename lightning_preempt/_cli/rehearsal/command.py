"""From the command as it was typed to the exit status."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence

import click

from lightning_preempt._cli import display
from lightning_preempt._cli.rehearsal import report
from lightning_preempt._cli.rehearsal.launch import CommandError, NoCallbackError, Starter, command_starter
from lightning_preempt._cli.rehearsal.run import Rehearsal, Result
from lightning_preempt._cli.rehearsal.scratch import open_scratch
from lightning_preempt._errors import ConfigurationError

EXIT_INTERRUPTED = 130


def rehearse_command(typed: Sequence[str], steps: int | None, store: str | None, *, as_json: bool) -> int:
    try:
        result = rehearse(command_starter(_words(typed)), steps, store)
    except KeyboardInterrupt:
        click.echo("\nInterrupted.", err=True)
        return EXIT_INTERRUPTED
    if result.error:
        click.echo(f"\n{result.output}\n" * bool(result.output) + f"\nError: {result.error}", err=True)
    if as_json:
        display.as_json(report.as_json(result))
    elif not result.error:
        report.show(result)
    return report.EXIT_CODES[result.verdict]


def rehearse(start: Starter, steps: int | None, store: str | None) -> Result:
    with open_scratch(store) as scratch:
        rehearsal = Rehearsal(start, scratch, steps, report.progress)
        result = rehearsal.result
        try:
            rehearsal.run()
        except CommandError as error:
            result.verdict = "no callback" if isinstance(error, NoCallbackError) else "failed"
            result.error = str(error)
            result.output = error.output
    return result


def _words(typed: Sequence[str]) -> list[str]:
    """Takes a command in one pair of quotes, and one that begins by setting a variable."""
    try:
        words = shlex.split(typed[0]) if len(typed) == 1 and not shutil.which(typed[0]) else list(typed)
    except ValueError:
        words = []
    while words and (assignment := re.fullmatch(r"(\w+)=(.*)", words[0], re.DOTALL)):
        # Here, so that ours go on top of it.
        os.environ[assignment[1]] = assignment[2]
        words = words[1:]
    if not words:
        raise ConfigurationError("Give the command that trains, as in: lightning-preempt rehearse -- python train.py")
    return words
