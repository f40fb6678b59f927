"""Tells a folder that has moved, as a mount does between attempts, from one that holds other data."""

import hashlib
import itertools
import os
import re
from contextlib import suppress
from typing import TypedDict

from lightning_preempt._store.threads import with_timeout
from lightning_preempt._values.arrays import spread

PATH_VALUE = re.compile(r"(\.{0,2}/|~|[A-Za-z]:\\|\w+://)")
_PATH_NAME = re.compile(r"(^|[_.])(dir|path|root|folder|file|url|uri)s?$|(dir|path)$", re.IGNORECASE)
_OUTPUT_NAME = re.compile(
    r"(^|[_.])(out(put)?|log|cache|te?mp|save|ckpt|checkpoint|work|scratch|run|result|exp(eriment)?|default_root)s?"
    r"([_.]|dir|path|$)",
    re.IGNORECASE,
)
_MAX_ENTRIES = 5000  # Of a folder. With more, the order in which they are listed would decide the sample.
_FOLLOWED_ENTRIES = 4
_DEPTH = 3
_BYTES_OF_FILE = 4096
_SECONDS = 2.0


class PathDescription(TypedDict):
    """Two digests. A path may hold a secret."""

    path: str
    holds: str | None


def is_path(name: str, value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    return bool(_PATH_NAME.search(name) or PATH_VALUE.match(value))


def describe_path(name: str, path: "str | os.PathLike[str]") -> PathDescription | None:
    """Nothing for a place that the script writes to."""
    text = str(os.fspath(path))
    if _OUTPUT_NAME.search(name):
        return None
    if re.match(r"\w+://", text):
        address = _digest(re.sub(r"//[^/]*@|\?.*", "", text).rstrip("/"))
        return {"path": address, "holds": address}
    holds = None
    with suppress(OSError, ValueError):  # A time-out is one too.
        holds = _digest(with_timeout(lambda: _sample(os.path.expanduser(text), _DEPTH), _SECONDS))
    return {"path": _digest(text), "holds": holds}


def is_other_data(before: PathDescription, now: PathDescription) -> bool:
    """What lies under an unchanged path is not compared, since it may be a folder that the script writes to."""
    is_known = before["holds"] is not None and now["holds"] is not None
    return is_known and before["path"] != now["path"] and before["holds"] != now["holds"]


def _sample(path: str, depth: int) -> object:
    if os.path.isfile(path):
        with open(path, "rb", buffering=0) as file:
            return os.path.getsize(path), file.read(_BYTES_OF_FILE)
    with os.scandir(path) as entries:
        names = sorted(each.name for each in itertools.islice(entries, _MAX_ENTRIES) if each.name[0] != ".")
        if next(entries, None):
            return "a large folder"
    followed = spread(len(names), min(len(names), _FOLLOWED_ENTRIES)).tolist() if depth and names else []
    return names, [_sample(os.path.join(path, names[index]), depth - 1) for index in followed]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
