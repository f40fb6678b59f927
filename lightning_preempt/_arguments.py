"""The arguments that the callback and the loop share. `PreemptCheckpoint` says what each means."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

from lightning_preempt import _settings as check
from lightning_preempt._checks.plan import Plan, current_plan
from lightning_preempt._durations import parse_duration
from lightning_preempt._store import urls

T = TypeVar("T")


class WithSettings:
    """Its constructor checks the arguments."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        *,
        job_id: str | int | None = None,
        name: str | int | None = None,
        auto_resume: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: str | float | timedelta | None = None,
        keep_last: int = 3,
        keep_every_n_steps: int | None = None,
        on_corrupt: Literal["error", "restart"] = "error",
        max_rollback_steps: int | None = None,
        exit_code: int = 143,
        grace_period: str | float | timedelta | None = None,
        notices: Literal["auto", "off", "azure", "gcp", "aws", False] | None = None,
        max_outage: str | float | timedelta | None = "1h",
        hang_timeout: str | float | timedelta | None = None,
        sync_artifacts: bool | Literal["logs", "models"] = True,
        sync_dirs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        weights_only: bool = True,
        exclude_state: str | Sequence[str] = (),
        include_state: str | Sequence[str] = (),
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        url = check.store_url(dirpath)
        self._settings = check.Settings(
            dirpath=url,
            job_id=check.resolve_job_id(job_id, url),
            name=check.key(name, "name"),
            auto_resume=check.flag(auto_resume, "auto_resume"),
            every_n_train_steps=_optional(check.whole_number, every_n_train_steps, "every_n_train_steps", 1),
            interval_seconds=_optional(parse_duration, train_time_interval, "train_time_interval"),
            keep_last=check.whole_number(keep_last, "keep_last", 1),
            keep_every_n_steps=_optional(check.whole_number, keep_every_n_steps, "keep_every_n_steps", 1),
            on_corrupt=check.choice(on_corrupt, "on_corrupt", ("error", "restart")),
            max_rollback_steps=_optional(check.whole_number, max_rollback_steps, "max_rollback_steps", 0),
            exit_code=check.whole_number(exit_code, "exit_code", 0, 255),
            grace_seconds=_optional(parse_duration, grace_period, "grace_period"),
            notices=check.resolve_notices(notices),
            max_outage_seconds=_optional(parse_duration, max_outage, "max_outage"),
            hang_seconds=_optional(parse_duration, hang_timeout, "hang_timeout"),
            sync_artifacts=check.kinds_of_artifact(sync_artifacts),
            sync_dirs=check.folders(sync_dirs),
            weights_only=check.flag(weights_only, "weights_only"),
            exclude_state=check.patterns(exclude_state, "exclude_state"),
            include_state=check.patterns(include_state, "include_state"),
            storage_options=check.options(storage_options),
        )
        if plan := current_plan():
            self._settings = _for_rehearsal(self._settings, plan)
        self._after_init()

    def _after_init(self) -> None:
        """For a subclass that keeps this constructor, whose signature LightningCLI reads."""


def _optional(parse: Callable[..., T], value: object, *args: object) -> T | None:
    return None if value is None else parse(value, *args)


def _for_rehearsal(settings: check.Settings, plan: Plan) -> check.Settings:
    """No save but those that the plan asks for, and no `sync_dirs`, since a restore would write to the real ones."""
    return replace(
        settings,
        dirpath=plan.store,
        storage_options=settings.storage_options if urls.is_same_kind(plan.store, settings.dirpath) else {},
        every_n_train_steps=sys.maxsize,
        interval_seconds=None,
        notices="off",
        sync_dirs={},
    )
