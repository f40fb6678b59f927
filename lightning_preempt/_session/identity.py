"""Tells whether a checkpoint is this training's. One job ID often covers several: folds, stages, trials."""

import os
from typing import TypedDict

import torch

from lightning_preempt._errors import ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._io.fragments import whole_shape
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._log import listed, printable
from lightning_preempt._session.training import Outline, Training
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import (
    Description,
    describe_numbers,
    differences,
)
from lightning_preempt._state.weights import Model
from lightning_preempt._values.arrays import is_array

_FIX = "If this is another training, give it its own name=."
_MAX_WEIGHTS_SAMPLED = 64


class RunConditions(TypedDict):
    """What should stay the same for a resume to be exact."""

    seed: int
    threads: int


class IdentityRecord(RunConditions, total=False):
    """What every checkpoint stores of its training. Format 1 has nothing from `is_seeded` on."""

    parameters: dict[str, str]
    hyperparameters: dict[str, str]
    is_seeded: bool
    starting_weights: list[float]
    optimizers: dict[str, str]
    ranks: int


def run_conditions() -> RunConditions:
    """Call before a restore changes the seed."""
    return {"seed": torch.initial_seed(), "threads": torch.get_num_threads()}


def is_seeded() -> bool:
    """Torch seeds itself with 64 random bits, and people choose small numbers."""
    return "PL_GLOBAL_SEED" in os.environ or torch.initial_seed() < 1 << 32


def describe_weights(model: Model) -> list[float]:
    parameters = [each for each in model.parameters().values() if is_array(each)]
    return describe_numbers(parameters[:: 1 + len(parameters) // _MAX_WEIGHTS_SAMPLED])


class TrainingIdentity:
    """Taken before anything is restored, so that every attempt describes the model at the same moment."""

    def __init__(
        self, training: Training, outline: Outline, settings: Settings, conditions: RunConditions, ranks: int
    ) -> None:
        self._training = training
        self._is_strict = outline.is_strict
        self._settings = settings
        self._stored_data: Description = {}  # As the loaders of the resumed checkpoint were last made.
        self.stored: IdentityRecord | None = None  # Of that checkpoint.
        self.record: IdentityRecord = {
            "parameters": {name: _shape(each) for name, each in training.model.parameters().items()},
            "hyperparameters": outline.hyperparameters,
            "seed": conditions["seed"],
            "threads": conditions["threads"],
            "is_seeded": is_seeded(),
            "starting_weights": describe_weights(training.model),
            "ranks": ranks,
        }

    def check_is_job(self, checkpoint: Checkpoint) -> None:
        if not (isinstance(checkpoint.state, dict) and KEY in checkpoint.state):
            raise ConfigurationError(
                f"{printable(self._settings.job_url)} was written by ShardedCheckpointIO and is not a job. Choose "
                "another dirpath or job_id, and pass this one as ckpt_path."
            )

    def check_model(self, checkpoint: Checkpoint) -> None:
        ours = checkpoint.state[KEY]
        self.stored = ours["identity"]
        self._stored_data = self._training.data.description_in(ours["data"])
        changes = differences(ours["identity"]["parameters"], self.record["parameters"])
        if changes and self._is_strict:
            raise IncompatibleCheckpointError(
                f"The checkpoint of {self._settings.label} is of a different model: {listed(changes)}. {_FIX}"
            )

    @property
    def is_seeded(self) -> bool:
        """A large seed looks like none, until a second launch has it too."""
        return self.record["is_seeded"] or bool(self.stored and self.stored["seed"] == self.record["seed"])

    def note_optimizers(self) -> None:
        self.record["optimizers"] = self._training.optimizers.description

    def changed_hyperparameters(self) -> list[str]:
        return differences(self.stored["hyperparameters"], self.record["hyperparameters"]) if self.stored else []

    def edited_hyperparameters(self) -> list[str]:
        """Only their names."""
        now = self.record["hyperparameters"]
        before = self.stored["hyperparameters"] if self.stored else now
        return [name for name in {**before, **now} if before.get(name) != now.get(name)]

    def other_changes(self) -> list[str]:
        """In the optimizers' settings, the data, and the seed of a script that seeds itself."""
        stored = self.stored
        now = self.record
        if not stored or "ranks" not in stored:
            return []
        seeded = stored["is_seeded"] and now["is_seeded"]
        other_seed = [f"the seed was {stored['seed']} and is {now['seed']}"] * (
            seeded and stored["seed"] != now["seed"]
        )
        if stored["ranks"] != now["ranks"]:
            return other_seed  # Scripts scale their rate, and shard their data and weights, by the number of ranks.
        # What a load hook has set, `configure_optimizers` may have read.
        loaded = {str(place.get()) for place in self._training.objects().changes() if type(place.get()) is float}
        settings = {name: text for name, text in now["optimizers"].items() if text not in loaded}
        changes = differences(stored["optimizers"], settings, in_both=True)
        data = self._training.data.description
        lengths = {name: text for name, text in data.items() if name.startswith("the length")}
        changes += differences(self._stored_data, data if seeded else lengths, in_both=True)
        return other_seed + changes

    def refusal(self, changes: list[str]) -> IncompatibleCheckpointError:
        return IncompatibleCheckpointError(
            f"Nothing would be trained: {self._settings.label} has finished, and was another training: "
            f"{listed(changes)}. To train this one, give it its own name=. To use the finished one, run "
            "`lightning-preempt export`."
        )


def _shape(parameter: torch.Tensor) -> str:
    return "lazy" if torch.nn.parameter.is_lazy(parameter) else str(list(whole_shape(parameter)))
