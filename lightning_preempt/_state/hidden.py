"""State that a resume cannot put back: the script's globals, closures and class attributes, and a loop's variables.

Only digests are stored, so that the check of a resume can name what did not come back.
"""

import functools
import itertools
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch

from lightning_preempt._state.attributes import rules
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.scope import ABSENT
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.attributes.texts import is_text
from lightning_preempt._state.code import is_scripts
from lightning_preempt._values import generators
from lightning_preempt._values.digest import digest
from lightning_preempt._values.types import Kind, kind_of
from lightning_preempt._values.walk import members, walk

Digests = dict[str, int]  # By the name that the log uses.
_Reader = Callable[[], Any]

SCRATCH = object()  # Stands for a value that the script will set before it reads it.

_BEGAN = time.perf_counter()
_MAX_VARIABLES = 500
_MAX_VALUES = 100  # Within each.


class HiddenState:
    """Make it when the start hooks have run. What the rules would leave of an attribute does not count here either.

    `further` gives more values by name, as they stand.
    """

    def __init__(self, objects: ObjectState, further: Callable[[], dict[str, object]]) -> None:
        self._baseline = objects.baseline
        self._further = further
        given = further()  # The script's functions may use these too, as globals or through a closure.
        variables = (item for item in _variables(objects, given) if item[0].rpartition(".")[2] not in given)
        self._readers = dict(itertools.islice(variables, _MAX_VARIABLES))
        values = self._values()
        self._at_start = {name: self._digest(value) for name, value in values.items()}
        self._began_unset = {name for name, value in values.items() if rules.is_unset(value)}
        self._caches = {name: len(value) for name, value in values.items() if type(value) in (dict, set)}
        self._latches: dict[str, object] = {}

    def end_first_step(self) -> None:
        scalars = ((name, value) for name, value in self._values().items() if kind_of(value) is Kind.ATOM)
        self._latches = {name: value for name, value in scalars if name in self._began_unset}

    def capture(self) -> Digests:
        """Of those that training has changed."""
        now = {name: self._digest(value) for name, value in self._values().items() if self._counts(name, value)}
        return {name: value for name, value in now.items() if value is not None and value != self._at_start.get(name)}

    def missing(self, saved: Digests) -> list[str]:
        return [name for name, value in self._values().items() if name in saved and saved[name] != self._digest(value)]

    def _values(self) -> dict[str, Any]:
        values = {name: read() for name, read in self._readers.items()} | self._further()
        is_excluded = self._baseline.scope.is_excluded
        return {name: value for name, value in values.items() if value is not SCRATCH and not is_excluded([name])}

    def _counts(self, name: str, value: Any) -> bool:
        is_latch = name in self._latches and self._latches[name] is value
        is_cache = name in self._caches and type(value) in (dict, set) and len(value) > self._caches[name]
        is_time = rules.is_clock_reading(value) or (type(value) is float and _BEGAN <= value <= time.perf_counter())
        return not (is_latch or is_cache or is_time or type(value) is bool or is_text(value) or value is ABSENT)

    def _digest(self, value: object) -> int | None:
        with suppress(Exception):
            kind = kind_of(value)
            if kind is Kind.GENERATOR:
                return digest(generators.get_state(value))
            is_context = hasattr(type(value), "__enter__")  # Such as an autocast, which notes what it has replaced.
            if kind is Kind.HANDLE or is_context or _leads_to_searched(value, self._baseline):
                return None
            if isinstance(value, torch.nn.Module):  # Its weights lie too deep for a digest of its attributes.
                value = [*value.parameters(), *value.buffers(), value]
            return digest(value, sampled=True, most=_MAX_VALUES)
        return None


def _leads_to_searched(value: object, baseline: Baseline) -> bool:
    within = walk(value, lambda path, held, kind: members(held, kind, _MAX_VALUES))
    return any(
        kind is not Kind.ATOM and (baseline.is_followed(held) or id(held) in baseline.scope.fence)
        for _, held, kind in itertools.islice(within, _MAX_VALUES)
    )


def _variables(objects: ObjectState, further: dict[str, object]) -> Iterator[tuple[str, _Reader]]:
    functions, classes = objects.code()
    for cls in sorted(classes, key=lambda cls: cls.__qualname__):
        methods = {name: each for name, each in vars(cls).items() if is_scripts(each)}
        functions.update({f"{cls.__name__}.{name}": method for name, method in methods.items()})
        for name in {name for method in methods.values() for name in _names_in(method.__code__)} & vars(cls).keys():
            yield from _if_data(f"{cls.__name__}.{name}", functools.partial(vars(cls).get, name, ABSENT))
    waiting = [(owner, function) for owner, function in (functions | further).items() if is_scripts(function)]
    seen = {function for _, function in waiting}
    for owner, function in waiting:  # It grows by the functions that these call.
        for name, read in _used_by(function, owner):
            held = read()
            if is_scripts(held) and held not in seen:
                seen.add(held)
                waiting.append((name, held))
            yield from _if_data(name, read)


def _used_by(function: Any, owner: str) -> Iterable[tuple[str, _Reader]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"{owner}.{name}", functools.partial(_contents, cell)
    for name in sorted(_names_in(function.__code__) & function.__globals__.keys()):
        yield name, functools.partial(function.__globals__.get, name, ABSENT)


def _if_data(name: str, read: _Reader) -> list[tuple[str, _Reader]]:
    return [] if kind_of(read()) is Kind.HANDLE else [(name, read)]


def _contents(cell: types.CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return set(code.co_names).union(*map(_names_in, inner))
