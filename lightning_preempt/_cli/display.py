"""Tables, sizes and ages. Whatever comes from the store is shown as text."""

import json
import time
from collections.abc import Sequence

import click
from rich.cells import cell_len
from rich.filesize import decimal

from lightning_preempt._durations import format_duration
from lightning_preempt._log import printable

size = decimal


def as_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never wrapped or cut, so that a name can be copied."""
    lines = [list(headers), *(["?" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.secho("  ".join(padded).rstrip(), bold=not number)


def age(moment: float | None) -> str | None:
    return None if moment is None else format_duration(max(0.0, time.time() - moment))
