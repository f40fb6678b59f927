"""Keeps a rehearsal away from the real run's logs, trackers and checkpoints.

Loggers write before any callback's hook, so this patches Lightning's classes, for the life of the rehearsal's process.
It runs while Lightning is being imported, and must not import it.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

from lightning_preempt._checks.plan import Plan

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

# The functions that are given a place to write to, and those arguments. All but the first may be absolute too.
_WRITERS = {
    "loggers.CSVLogger.__init__": ("save_dir", "name", "version"),
    "loggers.TensorBoardLogger.__init__": ("save_dir", "name", "version"),
    "callbacks.ModelCheckpoint.__init__": ("dirpath", "filename"),
    "callbacks.OnExceptionCheckpoint.__init__": ("dirpath",),
    "profilers.Profiler.__init__": ("dirpath",),
    "Trainer.save_checkpoint": ("filepath",),
    "strategies.Strategy.remove_checkpoint": ("filepath",),  # A `ckpt_path` brings back the paths of the real files.
}
# The last is how CometLogger joins its run, in its constructor.
_LOGGER_METHODS = (
    "log_metrics",
    "log_hyperparams",
    "log_graph",
    "save",
    "finalize",
    "after_save_checkpoint",
    "_create_experiment",
)
_isolated: set[str] = set()


def isolate(plan: Plan) -> None:
    """Patches whichever of Lightning's two packages are imported, once each."""
    for name in PACKAGES:
        if name not in _isolated and hasattr(package := sys.modules.get(name), "Trainer"):
            _isolated.add(name)
            _isolate(package, plan)  # type: ignore[arg-type]


def _isolate(package: ModuleType, plan: Plan) -> None:
    for path, arguments in _WRITERS.items():
        owner, _, method = path.rpartition(".")
        _redirect(attrgetter(owner)(package), method, arguments, plan)
    root = package.Trainer.default_root_dir.fget
    package.Trainer.default_root_dir = property(lambda trainer: _in_scratch(root(trainer), plan))
    loggers = package.loggers
    for kind in (getattr(loggers, name) for name in loggers.__all__):
        if kind not in (loggers.Logger, loggers.CSVLogger, loggers.TensorBoardLogger):
            _silence(kind, plan)
    calls: Any = importlib.import_module(f"{package.__name__}.trainer.call")
    calls._call_setup_hook = functools.partial(_before_setup, calls._call_setup_hook, package, plan)
    # Or a kill would leave the folder of the loader workers' sockets behind.
    sys.modules["multiprocessing"].current_process()._config.setdefault("tempdir", str(plan.scratch))


def _before_setup(set_up: Callable[[Any], None], package: ModuleType, plan: Plan, trainer: Any) -> None:
    from lightning_preempt._lightning.workarounds import is_trial_run

    has_ours = any(base.__name__ == "PreemptCheckpoint" for each in trainer.callbacks for base in type(each).__mro__)
    if trainer.state.fn == "fit" and not has_ours and not is_trial_run(trainer):
        plan.report({"kind": "no callback"})
        plan.hold()
    # Those of other libraries, and whatever was made before this module could act.
    for logger in trainer.loggers:
        is_file = isinstance(logger, package.loggers.CSVLogger | package.loggers.TensorBoardLogger)
        if not (is_file and _in_scratch(logger.save_dir, plan) == os.path.abspath(logger.save_dir)):
            _silence(type(logger), plan)
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None):
            callback.dirpath = _in_scratch(callback.dirpath, plan)
    set_up(trainer)


def _in_scratch(path: str | os.PathLike[str], plan: Plan) -> str:
    text = os.fspath(path)
    full = os.path.abspath("/" + text.replace("://", "/") if "://" in text else os.path.expanduser(text))
    return full if full.startswith(str(plan.scratch) + os.sep) else f"{plan.machine}{full}"


def _redirect(owner: type, method: str, arguments: tuple[str, ...], plan: Plan) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def redirected(*args: object, **kwargs: object) -> object:
        call = inspect.signature(original).bind(*args, **kwargs)
        for name in arguments:
            value = call.arguments.get(name)
            if isinstance(value, str | os.PathLike) and (name == arguments[0] or os.path.isabs(value)):
                call.arguments[name] = _in_scratch(value, plan)
        return original(*call.args, **call.kwargs)

    setattr(owner, method, redirected)


def _silence(kind: Any, plan: Plan) -> None:
    """Its loggers then take any call, such as `experiment.config.update`, and do nothing."""
    for name in _LOGGER_METHODS:
        setattr(kind, name, lambda *args, **kwargs: None)
    kind.experiment = MagicMock(dir=str(plan.machine), id="rehearsal")
    kind.name = "rehearsal"
    kind.version = 0
    kind.save_dir = kind.log_dir = str(plan.machine)
