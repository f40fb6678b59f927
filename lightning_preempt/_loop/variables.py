"""The variables of a loop's block that carry something from one batch to a later one. No resume brings them back."""

import dis
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lightning_preempt._state.attributes.scope import ABSENT
from lightning_preempt._state.hidden import SCRATCH

_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")


class _Access(NamedTuple):
    """An instruction reads or sets a variable."""

    offset: int
    name: str
    is_read: bool


class Variables:
    """Of the block that `frame` is entering, which uses `words`."""

    def __init__(self, frame: types.FrameType, words: Collection[str]) -> None:
        self._frame = None if _has_copy_of_locals(frame) and _may_hold_its_locals(frame.f_code) else frame
        self._accesses = [
            each for each in _accesses(frame.f_code) if each.offset > frame.f_lasti and each.name in words
        ]

    def read(self) -> dict[str, object]:
        """One that the script, from where it stands, sets before it reads it is scratch, as a loss or a batch is."""
        frame = self._frame
        if frame is None:
            return {}
        is_read_first: dict[str, bool] = {}
        for access in sorted(self._accesses, key=lambda each: each.offset <= frame.f_lasti):
            is_read_first.setdefault(access.name, access.is_read)
        values = variables_of(frame)
        return {name: values.get(name, ABSENT) if is_read else SCRATCH for name, is_read in is_read_first.items()}

    def close(self) -> None:
        """The frame would keep all of its variables alive."""
        self._frame = None


def variables_of(frame: types.FrameType) -> dict[str, object]:
    own = frame.f_locals
    found = {**frame.f_globals, **own}
    if _has_copy_of_locals(frame) and not _may_hold_its_locals(frame.f_code):
        own.clear()  # Or it would keep alive what the script has let go.
    return found


def _has_copy_of_locals(frame: types.FrameType) -> bool:
    """Then each look at `f_locals` rewrites one dict, which stays with the frame, and which `locals()` gives too."""
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


@functools.lru_cache(maxsize=16)
def _may_hold_its_locals(code: types.CodeType) -> bool:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(
        first.opname == "LOAD_GLOBAL"
        and (first.argval in ("locals", "exec", "eval") or (first.argval == "vars" and "CALL" in second.opname))
        for first, second in pairs
    )


def _accesses(code: types.CodeType) -> Iterator[_Access]:
    """From Python 3.13, one instruction may make two."""
    for each in dis.get_instructions(code):
        names = each.argval if type(each.argval) is tuple else [each.argval]
        for kind, name in zip(_ACCESS.findall(each.opname), names, strict=False):
            yield _Access(each.offset, name, kind == "LOAD")
