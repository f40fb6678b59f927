"""Reads the `with` block of a loop. It stands in for the hooks and the loaders that a Trainer is given."""

import contextlib
import inspect
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from lightning_preempt._loop.variables import Variables, variables_of
from lightning_preempt._state.code import Code, describe_code, is_scripts, lines_of_block
from lightning_preempt._state.description import Description, describe_constants, name_of_code
from lightning_preempt._values.digest import digest
from lightning_preempt._values.objects import attributes_of


class Block(NamedTuple):
    """What is known of a loop before it runs."""

    method: Description  # Its code, and the constants that it reads.
    objects: dict[str, object]  # That it names, such as `loader` or `self.loader`.
    iterated: set[str]  # The words on the lines that begin its loops.
    in_scope: dict[str, object]  # All variables, and those objects.
    variables: Variables  # As they change.


def read_callers_block() -> Block:
    """The lines that begin its loops are left out of its code, since a higher limit there is no other training."""
    frame = inspect.currentframe()
    while frame and frame.f_back and _is_ours(frame):
        frame = frame.f_back
    assert frame is not None
    variables = variables_of(frame)
    lines = lines_of_block(frame)
    heads = [line for line in lines if _begins_loop(line)]
    body = [each for line in lines if not _begins_loop(line) for each in line]
    iterated = _words(each for line in heads for each in line)
    assigned = _words(each for line in lines for each in line if each[0].startswith("STORE"))
    named = {name: variables[name] for name in sorted(_words(body) | iterated) if name in variables}
    called = describe_code([each for each in named.values() if is_scripts(each)], variables.get("self"))
    words = _words(body) | called.words
    read = {**called.variables, **{name: value for name, value in named.items() if name not in assigned}}
    method: Description = {name_of_code("the loop"): f"{digest([ascii(body), called.digest]):016x}"[:8]}
    method.update(describe_constants(Code("", words - iterated, read)))
    objects = _with_members(read, words | iterated)
    return Block(method, objects, iterated, {**variables, **objects}, Variables(frame, _words(body) | iterated))


def _is_ours(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("lightning_preempt.") or module == contextlib.__name__


def _begins_loop(line: list[tuple[str, Any]]) -> bool:
    operations = [operation for operation, _ in line]
    names = {argument for operation, argument in line if operation in ("LOAD_ATTR", "LOAD_METHOD")}
    return bool(names & {"epochs", "enumerate"}) and "GET_ITER" in operations


def _words(instructions: Iterable[tuple[str, Any]]) -> set[str]:
    """From Python 3.13, one instruction may name two variables."""
    arguments = (each for _, argument in instructions for each in (argument if type(argument) is list else [argument]))
    return {each for each in arguments if isinstance(each, str)}


def _with_members(variables: dict[str, object], words: set[str]) -> dict[str, object]:
    found = dict(variables)
    for name, value in variables.items():
        if not isinstance(value, type | types.ModuleType):
            members = value if type(value) is dict else attributes_of(value)
            found.update({f"{name}.{key}": members[key] for key in sorted(words) if key in members})
    return found
