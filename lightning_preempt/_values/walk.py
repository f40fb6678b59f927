"""The one traversal of a value. Each caller says how far it goes."""

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lightning_preempt._values.arrays import spread
from lightning_preempt._values.objects import attributes_of, plain_base
from lightning_preempt._values.types import Kind, kind_of

Path = tuple[Any, ...]  # The attributes, keys and indices that lead to a value.
Members = Sequence[tuple[Any, Any]]


def walk(top: object, enter: Callable[[Path, Any, Kind], Members]) -> Iterator[tuple[Path, Any, Kind]]:
    """Depth first, and without recursion. Once a value has been yielded, `enter` gives the members to go on with."""
    waiting: list[tuple[Path, object]] = [((), top)]
    while waiting:
        path, value = waiting.pop()
        kind = kind_of(value)
        yield path, value, kind
        if kind is not Kind.ATOM and (within := enter(path, value, kind)):
            waiting += [((*path, key), member) for key, member in reversed(within)]


def members(value: Any, kind: Kind, most: int | None = None) -> Members:
    """By key, index or attribute, or a sample of `most` of them. It runs none of the value's own code."""
    if kind is Kind.OBJECT:
        is_method = type(value) is types.MethodType
        return [("__self__", value.__self__)] if is_method else list(attributes_of(value).items())
    if kind not in (Kind.MAPPING, Kind.SEQUENCE):
        return ()
    base = plain_base(type(value))
    if kind is Kind.MAPPING:
        return list(itertools.islice(base.items(value), most))
    if most is not None and base in (list, tuple) and (size := base.__len__(value)) > most:
        return [(index, base.__getitem__(value, index)) for index in spread(size, most).tolist()]
    return list(enumerate(itertools.islice(base.__iter__(value), most)))
