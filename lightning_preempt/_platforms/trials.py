"""What a scheduler of trials has told this process. It imports none of them."""

import inspect
import sys
from contextlib import suppress
from typing import Any


def ray_trial() -> tuple[str, str] | None:
    """Its ID, and for the log where that came from."""
    if session := _ray_session():
        return f"{session.experiment_name}-{session.trial_id}", "the Ray trial"
    with suppress(KeyError, AttributeError, RuntimeError):
        context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        return context.get_experiment_name(), "the Ray Train run's name"
    return None


def checkpoint_of_other_trial() -> str | None:
    """The path of one that Ray has handed to this trial, as population-based training does."""
    with suppress(AttributeError):
        session = _ray_session()
        path = str(session.loaded_checkpoint.path)
        return None if session.storage.trial_dir_name in path.split("/") else path
    return None


def optuna_parameters() -> dict[str, object] | None:
    """Of the trial that a caller is working on. Optuna keeps no note of which that is."""
    trial_class = getattr(sys.modules.get("optuna.trial"), "Trial", None)
    frame = inspect.currentframe() if trial_class else None
    while frame and trial_class:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), trial_class):
                return dict(value.params)
        frame = frame.f_back
    return None


def _ray_session() -> Any:
    # Ray's public functions warn or raise outside a trial, differently in each version.
    with suppress(KeyError, AttributeError):
        return sys.modules["ray.train._internal.session"].get_session()
    return None
