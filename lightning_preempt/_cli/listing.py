"""What `ls` finds, and how it shows that."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_preempt._cli import display
from lightning_preempt._cli.inventory import Inventory

Row = dict[str, Any]  # As `--json` prints it.


def of_job(inventory: Inventory) -> Row:
    entries = inventory.entries
    newest = next((entry.as_json() for entry in entries if not entry.is_set_aside), {})
    return {
        **{key: newest.get(key) for key in ("step", "epoch", "time", "best")},
        "url": inventory.job.store.url,
        "checkpoints": len(entries),
        "bytes": inventory.size,
        "synced_bytes": sum(inventory.chunks.values()),
        "state": "finished" if inventory.is_finished else "not finished",
    }


def show(rows: Sequence[Row], last_columns: Sequence[str]) -> None:
    has_best = any(row["best"] for row in rows)

    def cells(row: Row) -> list[object]:
        state = row["state"] + ", milestone" * bool(row.get("milestone")) + ", set aside" * bool(row.get("set_aside"))
        first = [row["step"], row["epoch"], display.size(row["bytes"]), display.age(row["time"]), state]
        return [*first, *[_best(row["best"])] * has_best, *map(row.get, last_columns)]

    if rows:
        headers = ["step", "epoch", "size", "age", "state", *["best"] * has_best, *last_columns]
        display.table(headers, list(map(cells, rows)))


def _best(best: Mapping[str, Any] | None) -> str:
    if not best:
        return "-"
    return (
        f"{best['file']} ({best['monitor']} {'not finite' if best['score'] is None else format(best['score'], '.6g')})"
    )
