"""Tells which of a script's texts are secrets. Those are neither shown nor stored."""

import os
import re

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
_SHORTEST_IN_ENVIRONMENT = 8


def is_secret(name: str, text: str) -> bool:
    """By its name, by its form, or because a variable with such a name holds it."""
    if not text or text == PLACEHOLDER:
        return False
    if _is_named_so(name, text) or _VALUE.search(text):
        return True
    variables = os.environ.items() if len(text) >= _SHORTEST_IN_ENVIRONMENT else ()
    return any(value == text and _is_named_so(variable, text) for variable, value in variables)


def _is_named_so(name: str, text: str) -> bool:
    name = re.sub(r"\[\d+\]$", "", name)
    if _TOKEN_OF_VOCABULARY.search(name) or (text[0], text[-1]) in (("<", ">"), ("[", "]")):
        return False
    return bool(_NAME.search(name) or (name.lower().endswith("key") and _RANDOM_TEXT.fullmatch(text)))
