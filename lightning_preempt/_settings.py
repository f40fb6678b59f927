"""The callback's arguments, and the checks that turn what users type into them."""

import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from lightning_preempt._errors import ConfigurationError
from lightning_preempt._log import printable
from lightning_preempt._platforms import job_ids
from lightning_preempt._platforms.notices import CLOUDS
from lightning_preempt._store.clients import require_driver
from lightning_preempt._store.unexpanded import refuse_unexpanded
from lightning_preempt._store.urls import normalize, scheme_of
from lightning_preempt._visits import this_origin

NOTICES_VARIABLE = "LIGHTNING_PREEMPT_NOTICES"


@dataclass(frozen=True)
class Settings:
    """The callback's arguments after checking. `PreemptCheckpoint` says what each means."""

    dirpath: str
    job_id: job_ids.JobId
    name: str | None
    auto_resume: bool
    every_n_train_steps: int | None
    interval_seconds: float | None
    keep_last: int
    keep_every_n_steps: int | None
    on_corrupt: str
    max_rollback_steps: int | None
    exit_code: int
    grace_seconds: float | None
    notices: str
    max_outage_seconds: float | None
    hang_seconds: float | None
    sync_artifacts: frozenset[str]
    sync_dirs: Mapping[str, str]  # As typed, and in full.
    weights_only: bool
    exclude_state: tuple[str, ...]
    include_state: tuple[str, ...]
    storage_options: Mapping[str, object] = field(repr=False)
    trial: Mapping[str, object] | None = field(default=None, repr=False)  # Its parameters, in a study of Optuna's.
    origin: str = field(default_factory=this_origin)
    callback: str = field(default_factory=lambda: secrets.token_hex(8))  # Its copies have the same.

    def __post_init__(self) -> None:
        if self.every_n_train_steps and self.interval_seconds:
            raise ConfigurationError("Set every_n_train_steps or train_time_interval, not both.")

    @property
    def job_url(self) -> str:
        keys = [self.job_id.value, *([self.name] if self.name else [])]
        root = self.dirpath if self.dirpath.endswith("/") else f"{self.dirpath}/"
        return root + "/".join(map(job_ids.folder_name, keys))

    @property
    def label(self) -> str:
        return printable(f"job {self.job_id.value}" + (f", name {self.name}" if self.name else ""))


def store_url(given: str | os.PathLike[str]) -> str:
    url = normalize(given, "dirpath")
    require_driver(url)
    if not scheme_of(url):  # A bucket is not asked before `setup`.
        refuse_unexpanded(given, "dirpath")
    return url


def resolve_job_id(given: object, dirpath: str) -> job_ids.JobId:
    if (value := key(given, "job_id")) is not None:
        return job_ids.JobId(value, "the job_id argument", job_ids.Source.USER)
    found = job_ids.detect()
    if found.named_by is not job_ids.Source.COMMAND or not scheme_of(dirpath):
        return found
    raise ConfigurationError(
        f"No job ID was found, and {printable(dirpath)} may be shared with other jobs. Pass job_id=, or set "
        f"{job_ids.VARIABLE} to a value that stays the same when this job is retried."
    )


def resolve_notices(given: object) -> str:
    allowed = ("auto", "off", *CLOUDS)
    if given is None:
        return choice(os.environ.get(NOTICES_VARIABLE) or "auto", NOTICES_VARIABLE, allowed)
    return choice("off" if given is False else given, "notices", allowed)  # YAML reads a bare `off` as False.


def key(value: object, argument: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | Integral) or not str(value).strip():
        raise ConfigurationError(f"{argument} must be a whole number or text that is not empty, not {value!r}.")
    return str(value)


def whole_number(value: object, argument: str, least: int, most: int | None = None) -> int:
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    if isinstance(number, Integral) and not isinstance(number, bool) and least <= int(number) <= (most or int(number)):
        return int(number)
    bounds = f"from {least} to {most}" if most else f"of at least {least}"
    raise ConfigurationError(f"{argument} must be a whole number {bounds}, not {value!r}.")


def choice(value: object, argument: str, options: tuple[str, ...]) -> str:
    if isinstance(value, str) and value.strip().lower() in options:
        return value.strip().lower()
    raise ConfigurationError(f"{argument} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def flag(value: object, argument: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigurationError(f"{argument} must be True or False, not {value!r}.")
    return value


def kinds_of_artifact(value: object) -> frozenset[str]:
    kinds = ("logs", "models")
    if isinstance(value, bool):
        return frozenset(kinds if value else ())
    if value not in kinds:
        raise ConfigurationError(f'sync_artifacts must be True, False, "logs" or "models", not {value!r}.')
    return frozenset([str(value)])


def folders(value: Any) -> dict[str, str]:
    typed = [value] if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable) else value
    resolved = [(each, normalize(each, "sync_dirs")) for each in typed if each is not None]
    if any(scheme_of(folder) or os.path.isfile(folder) for _, folder in resolved):
        raise ConfigurationError("sync_dirs takes local folders. Name a file's folder, and leave out URLs.")
    for each, _ in resolved:
        refuse_unexpanded(each, "sync_dirs")
    return {os.path.normpath(each): folder for each, folder in resolved}


def patterns(value: object, argument: str) -> tuple[str, ...]:
    if value is None:
        return ()
    typed = value.split(",") if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if all(isinstance(each, str) and each.strip() for each in typed):
        return tuple(str(each).strip() for each in typed)
    raise ConfigurationError(f'{argument} must be a pattern such as "*.cache", or a list of them, not {value!r}.')


def options(value: object) -> dict[str, object]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigurationError(f"storage_options must be a dict, not a {type(value).__name__}.")
    return {name: options(each) if isinstance(each, Mapping) else each for name, each in (value or {}).items()}
