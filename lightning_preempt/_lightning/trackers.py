"""The loggers whose history lies on a server. Another tracker is one more subclass, and a row of `TRACKERS`."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import tenacity

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._patches import Patches

JOINING_SECONDS = 120.0  # A server that is away for longer fails the launch. A new run would split the history.


class Tracker:
    """One logger's run."""

    fix: str  # For a logger that has started before `fit`.

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def started_run(self) -> str | None:
        """Its ID, without starting one."""
        raise NotImplementedError

    def has_users_id(self) -> bool:
        raise NotImplementedError

    def join(self, run: str) -> bool:
        """Makes the logger go on with that run. Tells whether it could."""
        raise NotImplementedError

    def note_preemption(self) -> None:
        return None


class Wandb(Tracker):
    """Weights & Biases."""

    fix = "Pass WandbLogger(id=lightning_preempt.job_id())."

    def started_run(self) -> str | None:
        run = self.logger._experiment or getattr(sys.modules.get("wandb"), "run", None)
        return str(run.id) if run else None

    def has_users_id(self) -> bool:
        options = self.logger._wandb_init
        return any(map(options.get, ("id", "resume_from", "fork_from"))) or "WANDB_RUN_ID" in os.environ

    def join(self, run: str) -> bool:
        options = self.logger._wandb_init
        before = dict(options)
        self.logger._id = run
        options.update(id=run, resume="allow")
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: type(error).__name__ == "CommError" and not _is_gone(error)
            ),
            stop=tenacity.stop_after_delay(JOINING_SECONDS),
            wait=tenacity.wait_exponential(0.5, max=10),
            reraise=True,
        )
        try:
            retrying(lambda: self.logger.experiment)  # It starts the run.
        except sys.modules["wandb"].Error as error:
            if not _is_gone(error):
                raise
            self.logger._id = None
            options.update(before)
            return False
        return True

    def note_preemption(self) -> None:
        """A sweep requeues only a run that has said so."""
        with suppress(Exception):  # The save matters more.
            self.logger._experiment.mark_preempting()


def _is_gone(error: BaseException) -> bool:
    """W&B refuses the ID of a deleted run, which would block every retry."""
    return "deleted" in str(error).lower()


class Mlflow(Tracker):
    """MLflow."""

    fix = "Move what starts it, such as log_hyperparams, into the hook on_fit_start."

    def started_run(self) -> str | None:
        return str(self.logger._run_id) if self.logger._initialized else None

    def has_users_id(self) -> bool:
        return self.logger._run_id is not None and not self.logger._initialized

    def join(self, run: str) -> bool:
        client = self.logger._mlflow_client
        try:
            stored = client.get_run(run)
        except sys.modules["mlflow"].MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        if stored.info.lifecycle_stage != "active":
            return False
        self.logger._run_id = run
        _JoinedMlflowRun(client, stored)
        return True


class _JoinedMlflowRun:
    """Keeps a client from logging again what the run has. For the client's life, since `test` logs parameters too."""

    def __init__(self, client: Any, stored: Any) -> None:
        self._client = client
        self._id = stored.info.run_id
        self._parameters = stored.data.params
        self._last_steps = {metric.key: metric.step for metric in stored.data.to_proto().metrics}
        self._histories: dict[str, set[tuple[int, float]]] = {}
        self._is_finished = stored.info.status == "FINISHED"  # Until something is added: the launch may be refused.
        if not self._is_finished:
            client.update_run(self._id, status="RUNNING")
        patches = Patches()
        patches.wrap(client, "log_batch", self._log_batch)
        patches.wrap(client, "log_param", self._log_param)
        patches.wrap(client, "set_terminated", self._set_terminated)

    def _is_new(self, metric: Any) -> bool:
        """MLflow would show a repeated point twice. Another value at the same step is news, as after a rollback."""
        if metric.step > self._last_steps.get(metric.key, -1):
            return True
        if metric.key not in self._histories:
            history = self._client.get_metric_history(self._id, metric.key)
            self._histories[metric.key] = {(each.step, each.value) for each in history}
        return (metric.step, metric.value) not in self._histories[metric.key]

    # A parameter cannot be changed, and one such as the output folder differs in every attempt.
    def _log_batch(
        self,
        log: Callable[..., object],
        run_id: str,
        metrics: Iterable[Any] = (),
        params: Iterable[Any] = (),
        *args: object,
        **kwargs: object,
    ) -> object:
        if run_id == self._id:
            metrics = list(filter(self._is_new, metrics))
            params = [each for each in params if each.key not in self._parameters]
            if metrics and self._is_finished:
                self._is_finished = False
                self._client.update_run(run_id, status="RUNNING")
        return log(run_id, metrics, params, *args, **kwargs)

    def _log_param(
        self, log: Callable[..., object], run_id: str, key: str, value: object, *args: object, **kwargs: object
    ) -> object:
        return log(run_id, key, self._parameters.get(key, value) if run_id == self._id else value, *args, **kwargs)

    def _set_terminated(self, terminate: Callable[..., object], run_id: str, *args: object, **kwargs: object) -> None:
        if not (run_id == self._id and self._is_finished):
            terminate(run_id, *args, **kwargs)


TRACKERS: dict[str, type[Tracker]] = {"WandbLogger": Wandb, "MLFlowLogger": Mlflow}


def trackers_of(trainer: Trainer) -> list[tuple[str, Tracker]]:
    loggers = import_from(trainer, "loggers")
    return [
        (name, tracker(logger))
        for logger in trainer.loggers
        for name, tracker in TRACKERS.items()
        if isinstance(logger, getattr(loggers, name))
    ]
