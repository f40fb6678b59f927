"""A long list of like rows as one tensor for each column, so that a row costs a save next to nothing.

A row is a tensor, or a tuple or a dict of tensors, as a dataset's samples and a list of step outputs mostly are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lightning_preempt._values.arrays import is_array


class Table(NamedTuple):
    """`keys` are those of rows that are dicts."""

    kind: str
    keys: list[str]
    columns: list[list[torch.Tensor]]


def as_table(rows: Sequence[Any]) -> Table | None:
    first = rows[0]
    cls = type(first)
    if cls not in (torch.Tensor, tuple, dict) or not all(map(_is_cell, _cells(first))):
        return None
    keys = list(first) if cls is dict else []
    form = _form(first)
    if not form[-1] or not all(type(key) is str for key in keys) or any(_form(row) != form for row in rows):
        return None
    return Table(cls.__name__, keys, [list(column) for column in zip(*map(_cells, rows), strict=True)])


def size_of_row(row: object) -> int:
    is_plain = type(row) in (torch.Tensor, tuple, dict)
    return sum(cell.nbytes for cell in _cells(row) if _is_cell(cell)) if is_plain else 0


def as_rows(kind: str, keys: list[str], columns: list[torch.Tensor]) -> list[Any]:
    rows = zip(*(column.unbind() for column in columns), strict=True)
    if kind == "dict":
        return [dict(zip(keys, row, strict=True)) for row in rows]
    return list(rows) if kind == "tuple" else [row[0] for row in rows]


def _cells(row: Any) -> Sequence[Any]:
    return list(row.values()) if type(row) is dict else row if type(row) is tuple else (row,)


def _is_cell(value: object) -> bool:
    return type(value) is torch.Tensor and is_array(value) and not (value.is_leaf and value.requires_grad)


def _form(row: Any) -> tuple[object, ...]:
    forms = [type(cell) is torch.Tensor and (cell.shape, cell.dtype, cell.device) for cell in _cells(row)]
    return type(row), type(row) is dict and list(row), forms
