"""The callback."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

from lightning_preempt._bases import Callback
from lightning_preempt._durations import parse_duration
from lightning_preempt._errors import ConfigurationError
from lightning_preempt._fit import settings as check
from lightning_preempt._fit.evaluation import accept_our_checkpoints
from lightning_preempt._fit.session import Session
from lightning_preempt._resume.compat import is_trial_run
from lightning_preempt._resume.patches import Patches
from lightning_preempt._store import urls
from lightning_preempt._store.clients import require_driver

__all__ = ["PreemptCheckpoint"]


class PreemptCheckpoint(Callback):
    """Streams checkpoints to a store, and resumes from the newest valid one when the same job runs again.

    Your `ModelCheckpoint` works beside it as before, and keeps writing ordinary `.ckpt` files.

    Args:
        dirpath: A folder, a mount, or a URL such as `az://container/runs`, `gs://bucket/runs` or `s3://bucket/runs`.
        job_id: The key that stays the same across retries. By default `LIGHTNING_PREEMPT_JOB_ID`, else the
            platform's ID, else `default` for a folder and an error for a URL.
        name: Separates several trainings in one job, such as folds or stages.
        auto_resume: `False` starts a fresh line of checkpoints, and does so again on every retry.
        every_n_train_steps: Save after this many optimizer steps.
        train_time_interval: Save after this much time, such as `"10m"`. With neither, the cadence is automatic.
        keep_last: How many checkpoints to keep.
        on_corrupt: Whether to fail or start over when there are checkpoints and none is usable.
        max_rollback_steps: A fallback further than this behind the newest checkpoint counts as not usable.
        exit_code: The exit status after a save on SIGTERM.
        notices: Whose eviction notices to poll: `auto`, `off`, `azure`, `gcp` or `aws`. By default
            `LIGHTNING_PREEMPT_NOTICES`, else `auto`, which polls only on local evidence of a cloud.
        max_outage: Fail once saves have been failing for this long. `None` never does.
        sync_artifacts: Keep the local files of `ModelCheckpoint`, `CSVLogger` and `TensorBoardLogger` in the store,
            and bring them back on a resume.
        sync_dirs: Local folders to treat likewise, of up to 10 GiB and 10,000 files each.
        weights_only: `False` lets a resume run pickled code from the store, as in `torch.load`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """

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
        on_corrupt: Literal["error", "restart"] = "error",
        max_rollback_steps: int | None = None,
        exit_code: int = 143,
        notices: Literal["auto", "off", "azure", "gcp", "aws", False] | None = None,
        max_outage: str | float | timedelta | None = "1h",
        sync_artifacts: bool = True,
        sync_dirs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
        weights_only: bool = True,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        url = urls.normalize(dirpath, "dirpath")
        require_driver(url)
        self._settings = check.Settings(
            dirpath=url,
            job_id=check.resolve_job_id(job_id, url),
            name=check.key(name, "name"),
            auto_resume=check.flag(auto_resume, "auto_resume"),
            every_n_train_steps=_optional(check.whole_number, every_n_train_steps, "every_n_train_steps", 1),
            interval_seconds=_optional(parse_duration, train_time_interval, "train_time_interval"),
            keep_last=check.whole_number(keep_last, "keep_last", 1),
            on_corrupt=check.choice(on_corrupt, "on_corrupt", ("error", "restart")),
            max_rollback_steps=_optional(check.whole_number, max_rollback_steps, "max_rollback_steps", 0),
            exit_code=check.whole_number(exit_code, "exit_code", 0, 255),
            notices=check.resolve_notices(notices),
            max_outage_seconds=_optional(parse_duration, max_outage, "max_outage"),
            sync_artifacts=check.flag(sync_artifacts, "sync_artifacts"),
            sync_dirs=check.folders(sync_dirs),
            weights_only=check.flag(weights_only, "weights_only"),
            storage_options=check.options(storage_options),
        )
        self._session: Session | None = None
        self._patches = Patches()

    @property
    def job_url(self) -> str:
        """The job's folder, as `list_checkpoints` and `load_checkpoint` take it."""
        return self._settings.job_url

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)  # Lightning skips our `on_exception` if an earlier callback's raises.
        if stage != "fit":
            accept_our_checkpoints(trainer, self._settings, self._patches)
        elif not is_trial_run(trainer):
            if sum(isinstance(callback, PreemptCheckpoint) for callback in trainer.callbacks) > 1:
                raise ConfigurationError("The Trainer has two PreemptCheckpoint callbacks. Remove one.")
            self._session = Session(trainer, self, self._settings)
            self._settings = self._session.settings

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.between_boundaries()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_patches": Patches()}

    def _close(self, exception: BaseException | None) -> None:
        session, self._session = self._session, None
        self._patches.undo()
        if session:
            session.close(exception)


def _optional(parse: Any, value: object, *args: object) -> Any:
    return None if value is None else parse(value, *args)
