"""Tells which of a script's texts are secrets. Those are neither shown nor stored."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

PLACEHOLDER = "<a secret, not loaded>"

_NAME = re.compile(
    r"secret|passw|passphrase|credential|connection_?string|(^|[_.-])(auth|authorization|pwd|sas)$"
    r"|(api|access|account|private|licen[cs]e|signing|ssh|wandb|comet|openai)[_.-]?key|token$",
    re.IGNORECASE,
)
_TOKEN_OF_VOCABULARY = re.compile(
    r"(^|[_.-])(pad|bos|eos|eot|sos|unk|sep|cls|mask|start|end|stop|special|blank|image|placeholder|class)_?token$",
    re.IGNORECASE,
)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[A-Za-z0-9+/=-]{16,}")  # Under a name such as `target_key`, most text is a word.
_VALUE = re.compile(
    r"://[^/@\s]*:[^/@\s]+@|[?&;](sig|[\w-]*signature|accountkey|[\w-]*token|password)=|^Bearer "
    r"|^(hf_|sk-|gh[pousr]_|github_pat_|xox[a-z]-)[\w-]{16,}$|^A[KS]IA[A-Z0-9]{16}$|-----BEGIN [A-Z ]*PRIVATE KEY",
    re.IGNORECASE,
)
# Within longer text, only what no path, class or sentence looks like: a long run, and seven capitals or digits.
_VALUE_WITHIN = re.compile(
    r"(?:(?:(?<![\w/-])|(?<=//))(?:hf_|sk-|gh[pousr]_|github_pat_|xox[a-z]-)|\bBearer )"
    r"(?=[\w.+/-]{0,200}[A-Za-z0-9]{20})(?=(?:[a-z_.+/-]{0,40}[A-Z0-9]){7})[\w.+/=-]+|\bA[KS]IA[A-Z0-9]{16}\b"
)
_OPTION_WITHIN = re.compile(r"(?<![^\s,;])(--[\w.-]{1,80} |[\w.-]{1,80}=)([^\s$,;-][^\s,;]{5,})")
_NAME_OF_PASSWORD = re.compile(r"(password|passwd|pwd|passphrase|api_?key)[ =]$", re.IGNORECASE)
_SHORTEST_IN_ENVIRONMENT = 8
_SHORTEST_WITHIN = 16
_SHORTEST_REDACTED = 6
_NAME_OF_OPTION = re.compile("key|secret|token|passw|credential|connection_string|sig", re.IGNORECASE)
_OF_CLOUDS = ("AZURE_", "AWS_", "FSSPEC_")
_IN_TEXT = re.compile(
    r"((?:sig|signature|accountkey|credential|(?<!_)token|token(?=%)|password)(?:=|%3D)"
    r"|Bearer |Basic (?=\S{16}))[^&;\s'\"]+"
    r"|(://[^/@\s:]*:)[^/@\s]+(?=@)"
    r"|\b(?:(?:hf_|sk-|gh[pousr]_|github_pat_|xox[a-z]-)[\w-]{16,}|A[KS]IA[A-Z0-9]{16})"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$))",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""([\w.-]{1,80})(['"]?\s?[:=]\s?['"]?)([^\s'",;)}]{4,})""")


def is_secret(name: str, text: str) -> bool:
    """By its name, by its form, or because a variable with such a name holds it."""
    if not text or text == PLACEHOLDER:
        return False
    if _is_named_so(name, text) or _VALUE.search(text):
        return True
    variables = os.environ.items() if len(text) >= _SHORTEST_IN_ENVIRONMENT else ()
    return any(value == text and _is_named_so(variable, text) for variable, value in variables)


def holds_secret(name: str, text: str) -> bool:
    return is_secret(name, text) or masked(text) != text


def masked(text: str) -> str:
    """Without the secrets within it, as in a header, a command line or a connection string."""

    def mask_option(found: re.Match[str]) -> str:
        option, value = found.groups()
        is_likely = _NAME_OF_PASSWORD.search(option) or _RANDOM_TEXT.fullmatch(value)
        return f"{option}***" if is_likely and _is_named_so(option[:-1], value) else found[0]

    for variable, value in os.environ.items() if len(text) > _SHORTEST_WITHIN else ():
        if len(value) >= _SHORTEST_WITHIN and value in text and _is_named_so(variable, value):
            text = text.replace(value, "***")
    return _OPTION_WITHIN.sub(mask_option, _VALUE_WITHIN.sub("***", text))


def redacted(text: str, storage_options: Mapping[str, object], known: Iterable[str] = ()) -> str:
    """Without the secrets of the options, the environment and the command, and whatever has the form of one."""
    clouds = {name: value for name, value in os.environ.items() if name.startswith(_OF_CLOUDS)}
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    named = [*os.environ.items(), *itertools.pairwise(words)]
    secrets = {*known, *_of_options(storage_options), *_of_options(clouds)}
    secrets.update(value for name, value in named if len(value) >= _SHORTEST_REDACTED and _is_named_so(name, value))
    for secret in sorted(secrets - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _IN_TEXT.sub(lambda found: f"{found[1] or found[2] or ''}***", text)
    return _ASSIGNMENT.sub(
        lambda found: f"{found[1]}{found[2]}***" if _is_named_so(*found.group(1, 3)) else found[0], text
    )


def _of_options(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _of_options(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_REDACTED and _NAME_OF_OPTION.search(str(name)):
            yield value


def _is_named_so(name: str, text: str) -> bool:
    name = re.sub(r"\[\d+\]$", "", name)
    if name == "PWD" or _TOKEN_OF_VOCABULARY.search(name) or (text[0], text[-1]) in (("<", ">"), ("[", "]")):
        return False
    return bool(_NAME.search(name) or (name.lower().endswith("key") and _RANDOM_TEXT.fullmatch(text)))
