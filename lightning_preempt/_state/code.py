"""Describes the script's own code by what it does. Comments, docstrings and line numbers do not count."""

import dis
import functools
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_preempt._values.digest import digest
from lightning_preempt._values.objects import attributes_of

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"  # Each has its own bytecode.

_FRAMEWORKS = re.compile(r"(torch|torchmetrics|numpy|pytorch_lightning|lightning(_fabric|_utilities|_preempt)?)(\.|$)")
_INSTALLED = re.compile(rf"(site|dist)-packages|^<frozen|^{re.escape(sysconfig.get_path('stdlib'))}")
_MAX_FUNCTIONS = 300


class Code(NamedTuple):
    """Some functions, and all of the script's that they call."""

    digest: str
    words: set[str]  # The names and the literal texts in them.
    variables: dict[str, object]  # The globals and closures that they only read.


def is_scripts(value: object) -> bool:
    """A function that is no part of an installed package."""
    if type(value) is not types.FunctionType:
        return False
    return not (is_installed(value.__code__) or _FRAMEWORKS.match(str(value.__module__)))


def is_installed(code: types.CodeType) -> bool:
    return bool(_INSTALLED.search(code.co_filename))


def methods_of(owner: object, name: str) -> list[Any]:
    """Along its bases. A class that is installed may be the user's too, unless it is a framework's."""
    found = [attributes_of(owner).get(name), *(vars(base).get(name) for base in type(owner).__mro__)]
    return [each for each in map(_function_in, found) if each and not _FRAMEWORKS.match(str(each.__module__))]


def describe_code(functions: Iterable[object], owner: object = None) -> Code:
    """A name that `owner` has a method of is taken for a call of that."""
    reached = list(dict.fromkeys(filter(None, map(_function_in, functions))))
    instructions: list[object] = []
    words: set[str] = set()
    variables: dict[str, object] = {}
    assigned: set[str] = set()
    for function in reached:  # It grows.
        own = list(_instructions(function.__code__))
        names = sorted({argument for _, argument in own if isinstance(argument, str)})
        read = _variables(function, {argument for operation, argument in own if operation == "LOAD_GLOBAL"})
        holders = [each for each in read.values() if isinstance(each, type | types.ModuleType)]
        candidates = [*read.values(), *(vars(holder).get(name) for holder in holders for name in (*names, "forward"))]
        called = [each for each in map(_function_in, candidates) if is_scripts(each)]
        called += [method for name in names if owner is not None for method in methods_of(owner, name)]
        reached += [each for each in dict.fromkeys(called) if each not in reached][: _MAX_FUNCTIONS - len(reached)]
        instructions.append(ascii([own, _plain(function.__defaults__)]))
        words.update(names)
        variables.update(read)
        assigned.update(argument for operation, argument in own if operation in ("STORE_GLOBAL", "STORE_DEREF"))
    only_read = {name: value for name, value in variables.items() if name not in assigned}
    return Code(f"{digest(instructions):016x}"[:8], words, only_read)


def lines_of_block(frame: types.FrameType) -> list[list[tuple[str, Any]]]:
    """The instructions of each line in the `with` block that `frame` is entering."""
    lines: dict[int, list[tuple[str, Any]]] = {}
    ranges = [(start, end, line) for start, end, line in frame.f_code.co_lines() if line and start > frame.f_lasti]
    instructions = {each.offset: each for each in dis.get_instructions(frame.f_code)}
    for start, end, line in ranges:
        if line <= frame.f_lineno and lines:  # The way out of a block belongs to its first line.
            break
        if line > frame.f_lineno:
            own = (instructions[offset] for offset in range(start, end) if offset in instructions)
            lines.setdefault(line, []).extend(_spelled_out(own))
    return list(lines.values())


def _function_in(value: Any) -> Any:
    for kind, attribute in [(property, "fget"), (functools.partial, "func")]:
        value = getattr(value, attribute) if issubclass(type(value), kind) else value
    if issubclass(type(value), staticmethod | classmethod | types.MethodType):
        value = value.__func__
    value = inspect.unwrap(value) if type(value) is types.FunctionType else None
    return value if type(value) is types.FunctionType else None


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    return _spelled_out(dis.get_instructions(code))


def _spelled_out(instructions: Iterable[dis.Instruction]) -> Iterator[tuple[str, Any]]:
    for each in instructions:
        if isinstance(each.argval, types.CodeType):
            yield from _instructions(each.argval)
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            is_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs  # Its distance depends on the layout.
            yield each.opname, None if is_jump else _plain(each.argval)


def _plain(value: Any) -> object:
    if isinstance(value, tuple | frozenset):
        items = list(map(_plain, value))
        return items if isinstance(value, tuple) else sorted(items, key=ascii)
    return value if type(value) in (str, bytes, int, float, complex, bool) else type(value).__name__


def _variables(function: Any, globals_read: set[str]) -> dict[str, object]:
    found = {name: function.__globals__[name] for name in sorted(globals_read & function.__globals__.keys())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found
