"""Refuses a path that was meant for a shell to expand. Taken literally, it would be a new folder that nobody meant."""

import os
import re
from collections.abc import Mapping

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._log import printable
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store

VARIABLE = re.compile(r"\$[A-Za-z_]\w*|\$[{(][^/]*|%[A-Za-z_]\w{2,}%|\{+ ?[\w.]* ?\}+")
NO_VALUE = re.compile("None|null")  # YAML reads the first as text, and a template may have quoted the second.
_KINDS = [
    (VARIABLE, "a variable", "Put its value there, as os.path.expandvars does"),
    (re.compile(r"[*?]|\[[^\]/, ]+\]|\{[^/{}:]*,[^/{}:]*\}"), "a glob pattern", "Name each folder"),
    (re.compile(r"""["`“”]|^\s*'|(?<=/)'(?=[^/]*'(/|$))"""), "a quotation mark", "Leave the quotes out"),
    (re.compile(r"^~[^/]*"), "the home of an unknown user", "Write the path out"),
]


def refuse_unexpanded(
    location: str | os.PathLike[str], argument: str, storage_options: Mapping[str, object] | None = None
) -> None:
    """Unless a folder of just that name exists. Only for such a URL does this make a request."""
    text = os.path.expanduser(re.sub("(?i)^(file|local)://(localhost)?", "", os.fspath(location).strip()))
    if (NO_VALUE.fullmatch(text) or text == "none") and not os.path.exists(text):
        raise ConfigurationError(
            f"{argument} is the text {text!r}, and would become a folder of that name. Give a folder or a URL. For no "
            "value, a YAML file has null, without quotes."
        )
    for pattern, kind, fix in _KINDS:
        for match in pattern.finditer(text):
            folder = text[: match.end()] + text[match.end() :].partition("/")[0]
            if not (_holds_anything(folder, storage_options) if urls.scheme_of(text) else os.path.exists(folder)):
                raise ConfigurationError(
                    f"{argument} has {kind} in it ({printable(match[0])}), and nothing is expanded here. {fix}. "
                    "If the folder really has that name, create it first, in a bucket with any file in it."
                )


def open_as_typed(
    location: str | os.PathLike[str], argument: str, storage_options: Mapping[str, object] | None = None
) -> Store:
    url = urls.normalize(location, argument)
    refuse_unexpanded(location, argument, storage_options)
    return Store.open(url, storage_options)


def _holds_anything(url: str, storage_options: Mapping[str, object] | None) -> bool:
    return bool(Store.open(urls.normalize(url), storage_options).list())
