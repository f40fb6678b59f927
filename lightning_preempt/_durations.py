"""Lengths of time, as people type and read them."""

import math
import re
from datetime import timedelta

from lightning_preempt._errors import ConfigurationError

_UNITS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("w", "week", "weeks"), 604800.0),
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d):(\d\d)")  # Days are optional, as in Trainer(max_time=...).


def parse_duration(value: object, argument: str) -> float:
    """Returns the seconds in a timedelta, a number of seconds, or text such as "10m", "1h 30m" or "01:30:00"."""
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif isinstance(value, str):
        seconds = _parse_text(value.strip().lower())
    if not 0 < seconds < math.inf:
        raise ConfigurationError(
            f'{argument}={value!r} is not a positive length of time. Write it like "90s", "10m" or "1h30m", '
            "or pass a timedelta."
        )
    return seconds


def _parse_text(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    if _TERM.sub("", text):
        return math.nan
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _TERM.findall(text))


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 4 * 86400 else f"{seconds / 86400:.0f} days"
