"""The package's logger, and how values are worded in messages."""

import logging
import re
import sys
from collections.abc import Sequence

# Text under such a name is neither shown nor stored.
SECRET_NAME = re.compile(r"secret|passw|credential|(^|[_.])(token|key)$", re.IGNORECASE)


class _Fallback(logging.Handler):
    """Prints to stderr until the program configures logging: where a job resumed must be seen by default."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"lightning-preempt: {self.format(record)}", file=sys.stderr, flush=True)


log = logging.getLogger("lightning_preempt")
log.addHandler(_Fallback())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot drive the terminal or forge a log line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def listed(phrases: Sequence[str], most: int = 5, separator: str = "; ") -> str:
    more = [f"and {len(phrases) - most} more"] if phrases[most:] else []
    return printable(separator.join([*phrases[:most], *more]))
