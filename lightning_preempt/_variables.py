"""The callback's arguments as `LIGHTNING_PREEMPT_<ARGUMENT>`."""

import difflib
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lightning_preempt._checks import plan
from lightning_preempt._errors import ConfigurationError
from lightning_preempt._log import printable

PREFIX = "LIGHTNING_PREEMPT_"
_READ_ELSEWHERE = ("job_id", "notices")  # Every callback reads these, and adds the task of an array to the first.
_OF_KUBERNETES = re.compile(r"SERVICE_|PORT($|_)")  # It sets these for a service that has our name.
_FLAGS = ("auto_resume", "sync_artifacts", "weights_only")
_NUMBERS = ("every_n_train_steps", "keep_last", "keep_every_n_steps", "max_rollback_steps", "exit_code")
_OPTIONAL = (*_NUMBERS, "name", "train_time_interval", "grace_period", "max_outage", "hang_timeout", "storage_options")
_LISTS = ("sync_dirs", "include_state", "exclude_state")
_TRUTH = {**dict.fromkeys(("true", "1", "yes", "on"), True), **dict.fromkeys(("false", "0", "no", "off"), False)}


def arguments_from_variables(arguments: Collection[str]) -> dict[str, Any]:
    """An empty variable is not set. What cannot be converted stays text, for the callback's own error."""
    by_variable = {variable_of(each): each for each in arguments}
    found = {}
    for variable, text in os.environ.items():
        if not variable.startswith(PREFIX) or variable == plan.VARIABLE or _OF_KUBERNETES.match(variable, len(PREFIX)):
            continue
        if variable not in by_variable:
            (closest,) = difflib.get_close_matches(variable.upper(), by_variable, 1, 0)
            raise ConfigurationError(f"{printable(variable)} is no argument of the callback. Did you mean {closest}?")
        if text.strip() and by_variable[variable] not in _READ_ELSEWHERE:
            found[by_variable[variable]] = _converted(by_variable[variable], text.strip())
    return found


def variable_of(argument: str) -> str:
    return PREFIX + argument.upper()


def _converted(argument: str, text: str) -> object:
    if argument in _OPTIONAL and text.lower() in ("none", "null"):
        return None
    if argument in _LISTS and text.lower() in ("none", "null"):
        return []
    if argument in _FLAGS:
        return _TRUTH.get(text.lower(), text)
    if argument == "sync_dirs":
        return [each.strip() for each in re.split(f"[,{os.pathsep}]", text) if each.strip()]
    with suppress(ValueError):
        if argument in _NUMBERS:
            return float(text)
        return json.loads(text) if argument == "storage_options" else text
    if argument == "storage_options":  # It may hold a secret, so it is not shown.
        raise ConfigurationError(f'{variable_of(argument)} must be JSON, such as {{"anon": false}}.')
    return text
