"""The variables of a loop's block that carry something from one batch to a later one. No resume brings them back."""

import dis
import inspect
import re
import sys
import types
from collections.abc import Collection, Iterator

from lightning_preempt._state.attributes.scope import ABSENT

_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")


class Variables:
    """Of the block that `frame` is entering, which uses `words`."""

    def __init__(self, frame: types.FrameType, words: Collection[str]) -> None:
        self._frame: types.FrameType | None = frame
        self._accesses = [each for each in _accesses(frame.f_code) if each[0] > frame.f_lasti and each[2] in words]

    def carried(self) -> dict[str, object]:
        """Those that the script, from where it stands, reads before it sets them. So no loss and no batch."""
        frame = self._frame
        if frame is None:
            return {}
        first_access: dict[str, str] = {}
        for _, access, name in sorted(self._accesses, key=lambda each: each[0] <= frame.f_lasti):
            first_access.setdefault(name, access)
        own = frame.f_locals
        names = [name for name, access in first_access.items() if access == "LOAD"]
        found = {name: own.get(name, frame.f_globals.get(name, ABSENT)) for name in names}
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            # There, `f_locals` is a copy that stays with the frame, and would keep this step's tensors alive.
            for name in {name for _, access, name in self._accesses if access == "STORE"}:
                own.pop(name, None)
        return found

    def close(self) -> None:
        """The frame would keep all of its variables alive."""
        self._frame = None


def _accesses(code: types.CodeType) -> Iterator[tuple[int, str, str]]:
    """The offset, LOAD or STORE, and the name. From Python 3.13, one instruction may make two."""
    for each in dis.get_instructions(code):
        names = each.argval if type(each.argval) is tuple else [each.argval]
        for access, name in zip(_ACCESS.findall(each.opname), names, strict=False):
            yield each.offset, access, name
