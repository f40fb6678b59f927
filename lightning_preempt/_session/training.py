"""What a driver tells a session about its training. The session knows no Trainer and no loop."""

import abc
import enum
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from lightning_preempt._artifacts.source import ArtifactSource
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._session.recorder import StepRecorder
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.description import Description, Edit
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._state.repeat import Input
from lightning_preempt._state.weights import Model
from lightning_preempt._values.objects import ScriptClasses

Limits = dict[str, float | None]  # `None` is no limit.


class BoundaryKind(str, enum.Enum):
    """The points at which a training can be saved."""

    BATCH = "batch"  # Just before a batch is fetched.
    VALIDATION = "validation"  # After a batch, just before the validation that it makes due.
    LAST = "last"  # Before the script's own hooks at the end of training.
    END = "end"


class Boundary(NamedTuple):
    """One such point, on this rank."""

    kind: BoundaryKind
    batch: int  # Any number that changes with each batch that is trained on.
    is_accumulating: bool = False  # Gradients wait for their optimizer step.
    can_save: bool = True
    batches_to_step: int = 1  # That are left of the accumulation window, if it is known.
    is_after_last_step: bool = False  # As far as the limits tell.


class Outline(NamedTuple):
    """What is known of a training before anything is loaded."""

    hyperparameters: Description
    settings: Description  # The other numbers and texts that its layers, optimizers and data are made from.
    method: Description  # Its code, and what else a user may correct without meaning another training.
    data: Description  # Of what is made already.
    limits: Limits
    numbers: dict[str, str]  # The starting values of attributes that training may change.
    is_strict: bool = True  # Whether a checkpoint must have just this model's parameters.


class Resume(NamedTuple):
    """How this script stands to the checkpoint that it is about to load."""

    is_warm_start: bool = False
    is_edited: bool = False  # As far as its outline shows.
    is_same_module: bool = False  # The very object that was trained, in a `fit` that is called again.
    added_parameters: Collection[str] = ()


class Hooks(NamedTuple):
    """What the script's own code may do during a save or a load."""

    may_disturb_training: bool = False
    may_edit_saved_weights: bool = False
    may_edit_loaded_weights: bool = False


class OptimizersPart(StatePart[Any], Protocol):
    """An arrangement says which optimizers there are and which parameters they hold, without their states."""

    @property
    def edits(self) -> list[Edit]:
        """In how the script configures them."""

    def arrangement(self) -> Any: ...

    def arrange(self, arrangement: Any) -> None: ...


class DataPart(StatePart[Any], Protocol):
    """The position in the data. A restore disturbs the generators, and the loaders' attributes."""

    @property
    def description(self) -> Description: ...

    def description_in(self, saved: Any) -> Description: ...

    def roots(self) -> Mapping[str, object]:
        """The objects that may hold a split of the data, before any loader is made."""

    def split_otherwise(self) -> list[str]:
        """The parts of the training data that hold other rows of the same whole than for the checkpoint."""

    def changes(self, saved: Any) -> list[str]:
        """What has changed so that the saved position no longer names the same samples."""

    def reshard(self, saved: Any) -> list[Caveat]:
        """In place of `restore`, after such a change."""

    def is_foreign(self, place: Place) -> bool:
        """Whether the place is in another dataset than the checkpoint was made with."""

    def lost(self) -> list[str]:
        """The attributes that the way back had to do without."""


class Training(abc.ABC):
    """One rank's live training. Every rank makes the same calls."""

    module: torch.nn.Module
    device: torch.device
    baseline: Baseline
    model: Model
    optimizers: OptimizersPart
    data: DataPart
    parts: Mapping[str, StatePart[Any]]  # All other state, by its key in a checkpoint. One must be "progress".
    recorder: StepRecorder

    @property
    @abc.abstractmethod
    def step(self) -> int: ...

    @property
    @abc.abstractmethod
    def epoch(self) -> int: ...

    @abc.abstractmethod
    def outline(self) -> Outline: ...

    @abc.abstractmethod
    def objects(self, *, with_self_saving: bool = False) -> ObjectState:
        """The script's objects. A framework's own helpers save themselves, and are not searched otherwise."""

    @abc.abstractmethod
    def classes(self) -> ScriptClasses: ...

    @abc.abstractmethod
    def checkpoint(self) -> StateTree:
        """What the framework itself would store. The weights lie under "state_dict"."""

    @abc.abstractmethod
    def accept(self, checkpoint: StateTree, resume: Resume) -> None:
        """The driver is about to load `checkpoint`. This may change it."""

    # The rest has defaults.

    def hooks(self) -> Hooks:
        return Hooks()

    def templates(self) -> Templates | None:
        """Which part of each stored tensor this rank needs. `None` loads them whole."""
        return None

    def frozen_weights(self) -> dict[str, torch.Tensor]:
        """By the names that a save gives them."""
        parameters = self.model.parameters().items()
        return {f"state_dict/{name}": each for name, each in parameters if not each.requires_grad}

    def epoch_inputs(self) -> dict[str, Input]:
        """What else the start of an epoch is to see again, beside attributes, generators and the optimizers' layout."""
        return {}

    def variables(self) -> dict[str, object]:
        """Those of a loop written by hand, as they stand. They do not come back, so the check compares them."""
        return {}

    def artifact_sources(self) -> dict[str, ArtifactSource]:
        return {}

    def secrets(self) -> list[str]:
        """Those among its hyperparameters."""
        return []

    def tracker_runs(self) -> dict[str, str]:
        return {}

    def choices(self) -> dict[str, str]:
        """What a user may edit between two attempts, beside the hyperparameters."""
        return {}

    def apply_edits(self, *, is_resized: bool) -> list[Edit]:
        """The checkpoint's values are back. This puts the script's in their place, where the user has changed those."""
        return []

    def overshoot(self, *, knows_limits: bool) -> list[Edit]:
        """What the finished training that was restored has done, and this script would not.

        If it `knows_limits`, those of the outline have been compared already.
        """
        return []

    def step_in(self, path: object) -> int | None:
        """Of a checkpoint in the framework's own format."""
        return None

    def caveats(self) -> list[Caveat]:
        """Why no resume of this training may be exact."""
        return []

    def log_metrics(self, values: Mapping[str, float]) -> None:
        return None

    def note_preemption(self) -> None:
        """Called once, on any thread, when the platform has announced one."""
        return


class Launcher:
    """What has started the ranks. By default, something that needs no help."""

    is_first_on_machine = True

    def __init__(self, strategy: object = None) -> None:
        """`strategy` is Lightning's or Fabric's, if there is one."""
        self._strategy = strategy

    def before_exit(self) -> None:
        """This rank is about to exit with an error. Their subprocess launcher would then kill all the others."""
        getattr(getattr(self._strategy, "launcher", None), "procs", []).clear()

    def after_farewell(self) -> None:
        """All ranks are ready to exit."""
