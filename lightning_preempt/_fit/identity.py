"""Tells whether a checkpoint is this training's. One job ID often covers several: folds, stages, trials."""

import hashlib
import os
import re
import weakref
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, TypedDict

import numpy as np
import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._lightning.launchers import is_child_of_script
from lightning_preempt._log import printable
from lightning_preempt._settings import Settings
from lightning_preempt._state.module import named_parameters

_PATH_NAME = re.compile(r"(^|[_.])(dir|path|root|folder|file|url|uri)s?$|(dir|path)$", re.IGNORECASE)
_PATH_VALUE = re.compile(r"(\.{0,2}/|~|[A-Za-z]:\\|\w+://)")
_SECRET_NAME = re.compile(r"secret|passw|credential|(^|[_.])(token|key)$", re.IGNORECASE)
_FIX = "If this is another training, give it its own name=."
_MAX_SHOWN = 5

_models_by_key: dict[tuple[str, int], "weakref.ref[torch.nn.Module]"] = {}
_fits_completed: "weakref.WeakKeyDictionary[Trainer, dict[str, int]]" = weakref.WeakKeyDictionary()


class RunConditions(TypedDict):
    """What should stay the same for a resume to be exact."""

    seed: int
    threads: int


class IdentityRecord(RunConditions):
    """What every checkpoint stores of its training. The values are text, for comparing and for messages."""

    parameters: dict[str, str]
    hyperparameters: dict[str, str]
    origin: str


def training_number(trainer: Trainer, settings: Settings) -> int:
    """Each call of `fit` on one Trainer has checkpoints of its own."""
    return 1 + _fits_completed.get(trainer, {}).get(settings.job_url, 0)


class TrainingIdentity:
    """Taken before anything is restored, so that every attempt describes the model at the same moment."""

    def __init__(self, trainer: Trainer, settings: Settings, fit: int, conditions: RunConditions) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._label, self._key = settings.label, (settings.job_url, fit)
        hyperparameters = dict(_as_text(self._module.hparams, ""))
        hyperparameters.update(_as_text(getattr(trainer.datamodule, "hparams", {}), "datamodule"))
        self.stored: IdentityRecord | None = None  # Of the checkpoint that this fit resumes.
        self.record: IdentityRecord = {
            "parameters": {name: _shape(p) for name, p in named_parameters(self._module).items()},
            "hyperparameters": hyperparameters,
            "origin": settings.origin,
            **conditions,
        }

    def check_model(self, checkpoint: Checkpoint) -> None:
        if not (isinstance(checkpoint.state, dict) and KEY in checkpoint.state):
            raise ConfigurationError(
                f"{printable(self._key[0])} was written by ShardedCheckpointIO and is not a job. Choose another "
                "dirpath or job_id, and pass this one as ckpt_path."
            )
        stored = self.stored = checkpoint.state[KEY]["identity"]
        changes = _differences(stored["parameters"], self.record["parameters"])
        if changes and self._module.strict_loading:
            raise IncompatibleCheckpointError(
                f"The checkpoint of {self._label} is of a different model: {changes}. {_FIX}"
            )

    def changed_hyperparameters(self) -> str:
        return _differences(self.stored["hyperparameters"], self.record["hyperparameters"]) if self.stored else ""

    def check_finished(self) -> None:
        """For a fit that found nothing left to do."""
        if not self.stored:
            return
        if changes := self.changed_hyperparameters():
            reason = f"with other hyperparameters: {changes}"
        elif self._key in _models_by_key and _models_by_key[self._key]() is not self._module:
            reason = "for another model object in this process"
        elif is_child_of_script(self._trainer) and self.stored["origin"] == self.record["origin"]:
            reason = "in an earlier fit of this process"  # What the ranks of that fit knew has gone with them.
        else:
            return
        raise IncompatibleCheckpointError(f"Nothing would be trained: {self._label} has finished, {reason}. {_FIX}")

    def note_finished(self) -> None:
        _models_by_key[self._key] = weakref.ref(self._module)
        _fits_completed.setdefault(self._trainer, {})[self._key[0]] = self._key[1]


def _shape(parameter: torch.Tensor) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(parameter) else str(list(parameter.shape))


def _as_text(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Hyperparameters as text, without paths, which change with the mount, and without secrets."""
    if type(value).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        value = OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace) or (hasattr(value, "__dataclass_fields__") and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and np.prod(value.shape) <= 100:
        value = value.tolist()
    if depth > 10 or isinstance(value, os.PathLike):
        return
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _as_text(each, f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, str):
        if _SECRET_NAME.search(name):
            return
        if not (_PATH_NAME.search(name) or _PATH_VALUE.match(value)):
            yield (
                name,
                repr(value) if len(value) < 80 else f"text {hashlib.sha256(ascii(value).encode()).hexdigest()[:8]}",
            )
    elif isinstance(value, Sequence) and not isinstance(value, bytes | range):
        for index, each in enumerate(value[:1000]):
            yield from _as_text(each, f"{name}[{index}]", depth + 1)
    elif value is None or isinstance(value, int | float | Enum):
        yield name, str(value)
    else:
        yield name, f"a {getattr(value, '__name__', type(value).__name__)}"


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    shown = [f"{name} was {before.get(name, 'absent')} and is {now.get(name, 'absent')}" for name in names[:_MAX_SHOWN]]
    return printable("; ".join(shown) + (f"; and {len(names) - _MAX_SHOWN} more" if names[_MAX_SHOWN:] else ""))
