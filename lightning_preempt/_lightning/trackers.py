"""The loggers whose history lies on a server. Another tracker is one more subclass, and a row of `TRACKERS`."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._patches import Patches, SharedPatches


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
        """Makes the logger go on with that run once it starts. Tells whether that run is still there."""
        raise NotImplementedError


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
        self.logger._id = run
        self.logger._wandb_init.update(id=run, resume="allow")
        return True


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
        client.update_run(run, status="RUNNING")
        self.logger._run_id, patches = run, Patches()  # For the client's life, since `test` logs the parameters again.
        last_steps = {metric.key: metric.step for metric in stored.data.to_proto().metrics}

        def is_new(metric: Any) -> bool:
            """MLflow would show a repeated step twice."""
            if metric.step > last_steps.get(metric.key, -1):
                last_steps.pop(metric.key, None)
            return metric.key not in last_steps or not metric.step

        # A parameter cannot be changed, and one such as the output folder differs in every attempt.
        def log_batch(
            log: Callable[..., object],
            run_id: str,
            metrics: Iterable[Any] = (),
            params: Iterable[Any] = (),
            *args: object,
            **kwargs: object,
        ) -> object:
            if run_id == run:
                metrics, params = (
                    filter(is_new, metrics),
                    (each for each in params if each.key not in stored.data.params),
                )
            return log(run_id, list(metrics), list(params), *args, **kwargs)

        def log_param(
            log: Callable[..., object], run_id: str, key: str, value: object, *args: object, **kwargs: object
        ) -> object:
            return log(run_id, key, stored.data.params.get(key, value) if run_id == run else value, *args, **kwargs)

        patches.wrap(client, "log_batch", log_batch)
        patches.wrap(client, "log_param", log_param)
        return True


TRACKERS: dict[str, type[Tracker]] = {"WandbLogger": Wandb, "MLFlowLogger": Mlflow}


def trackers_of(trainer: Trainer) -> list[tuple[str, Tracker]]:
    loggers = import_from(trainer, "loggers")
    return [
        (name, tracker(logger))
        for logger in trainer.loggers
        for name, tracker in TRACKERS.items()
        if isinstance(logger, getattr(loggers, name))
    ]


def patch_before_loggers() -> SharedPatches:
    """Lightning starts the loggers before any hook. This calls each callback's `_before_loggers` ahead of that."""
    return SharedPatches.hold(_apply)


def _apply(patches: Patches) -> None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        calls = importlib.import_module(f"{package}.trainer.call")
        patches.set(calls, "_call_setup_hook", partial(_call_setup_hook, calls._call_setup_hook))


def _call_setup_hook(set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
    for callback in trainer.callbacks:
        getattr(callback, "_before_loggers", lambda _: None)(trainer)
    set_up(trainer)
