"""The package's logger, and how values are worded in messages."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress


class _Fallback(logging.Handler):
    """Prints to stderr until the program configures logging: where a job resumed must be seen by default."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            with suppress(OSError):  # The terminal may be gone.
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


def listed(phrases: Sequence[object], most: int = 5, separator: str = "; ") -> str:
    more = [f"and {len(phrases) - most} more"] if phrases[most:] else []
    return printable(separator.join([*map(str, phrases[:most]), *more]))
