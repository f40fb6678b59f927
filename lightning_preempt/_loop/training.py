"""A loop written by hand, as a session sees it."""

import copy
import fnmatch
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_preempt._errors import ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._loop.block import Block
from lightning_preempt._loop.contents import Contents
from lightning_preempt._loop.data import LoopData
from lightning_preempt._loop.optimizers import LoopModules, LoopOptimizers
from lightning_preempt._loop.steps import LoopRecorder, StepCounter
from lightning_preempt._loop.values import LoopValues
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import Outline, Resume, Training
from lightning_preempt._settings import Settings
from lightning_preempt._state import description, hyperparameters, optimizers, sharding, weights
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.restore import live_values
from lightning_preempt._state.attributes.scope import SavedElsewhere, Scope
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.code import describe_code, is_scripts, methods_of
from lightning_preempt._state.ddp import DdpState
from lightning_preempt._state.description import Description, Edit
from lightning_preempt._state.module import align_compiled_names
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._state.repeat import Input
from lightning_preempt._values.objects import ScriptClasses

_STATE_OF_OPTIMIZER = ("state", "param_groups", "defaults")


@dataclass
class Progress:
    """Where the loop stands."""

    has_epochs: bool = False
    has_passes: bool = True  # The last epoch has trained within one.
    epoch: int = 0  # The number of those that are done.
    step_at_epoch: int = 0
    passes: int = 0  # That are done, in this epoch.
    trained_passes: list[int] = field(default_factory=list)  # Those of this epoch in which an optimizer has stepped.
    batches: int = 0  # Trained on, over all epochs.
    batches_in_window: int = 0  # Since the last step.
    window: int = 1  # The length of the last one.
    is_at_limit: bool = False  # Where it was cut short: by `max_steps`, and not by the end of its range.
    has_ended: bool = False
    has_stopped: bool = False  # By `break`, so that no higher limit continues it.


class LoopTraining(Training):
    """Its patches last until `patches` closes."""

    model: Contents
    optimizers: LoopOptimizers
    data: LoopData

    def __init__(
        self,
        contents: Contents,
        block: Block,
        settings: Settings,
        max_steps: int | None,
        ranks: Ranks,
        patches: Patches,
    ) -> None:
        self.model = contents
        self.module = next(contents.module.children(), contents.module)
        self.device = contents.device
        self.counter = StepCounter(contents, patches)
        self.progress = Progress()
        self.saved: StateTree | None = None  # Our part of the checkpoint, until the restore.
        self.max_steps = max_steps
        self.max_epochs: int | None = None  # Known only once the script asks for its epochs.
        self.shown_step: int | None = None  # While a part of the script runs again.
        self._block = block
        self._settings = settings
        self._ranks = ranks
        self._checkpoint: StateTree = {}
        self._resume = Resume()
        self._attributes = Namespace()  # Shows the keys of `state` to the search as attributes.
        self._attributes.__dict__ = contents.state
        self._values = LoopValues(contents)
        self._modules = LoopModules(contents, self.counter)
        self._modules.note_setup()
        self.optimizers = LoopOptimizers(contents, self.counter)
        scope = Scope(
            settings.exclude_state,
            ("state", *settings.include_state),
            device=contents.device,
            find_weights=lambda: contents.weights().values(),
            find_saved_elsewhere=self._saved_elsewhere,
            fence={id(self._attributes), id(contents.state), *map(id, contents.module.children())},
        )
        self.baseline = Baseline(scope)
        self.data = LoopData(block, contents.loaders, self.baseline, Input(lambda: self.step, self._at_step), patches)
        self.data.follow()
        self.recorder = self.new_recorder(patches)
        parts: dict[str, StatePart[Any]] = {"values": self._values}
        for key, wrapper in contents.ddp_wrappers(block.objects.values()).items():
            parts[f"ddp of {key}"] = DdpState(lambda wrapper=wrapper: wrapper, ranks.size)  # type: ignore[misc]
        self.parts = {**parts, "model": self._modules, "progress": self}

    @property
    def step(self) -> int:
        return self.counter.step if self.shown_step is None else self.shown_step

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def new_recorder(self, patches: Patches) -> LoopRecorder:
        def counters() -> dict[str, float]:
            return {"global_step": self.step, "current_epoch": self.epoch}

        return LoopRecorder(self.model, counters, self.data.peek, self._settings.exclude_state, patches)

    def outline(self) -> Outline:
        module = self.model.module
        method = dict(self._block.method)
        for cls, layer in {type(each): each for each in module.modules()}.items():
            if any(map(is_scripts, forward := methods_of(layer, "forward"))):
                method[description.name_of_code(cls.__name__.removeprefix("FSDP"))] = describe_code(
                    forward, layer
                ).digest
        of_state = description.describe_attributes(self._attributes, "state")
        configured = self.optimizers.setup.description.items()
        settings: Description = {
            **description.describe_layers(module),
            **{name: text for name, text in of_state.items() if name.rpartition(".")[2] not in self._block.iterated},
            **{name: text for name, text in configured if name.startswith("optimizers")},
        }
        values = self.model.state.items()
        numbers = {
            f"state.{key}": str(each)
            for key, each in values
            if type(each) in (int, float) and of_state.get(f"state.{key}")
        }
        named = [pattern for pattern in self._settings.exclude_state if pattern != "*"]
        method, settings = (
            {
                name: None if any(fnmatch.fnmatchcase(name, each) for each in named) else text
                for name, text in found.items()
            }
            for found in (method, settings)
        )
        return Outline({}, settings, method, self.data.description, {"max_steps": self.max_steps}, numbers)

    def objects(self, *, with_self_saving: bool = False) -> ObjectState:
        return ObjectState(self.baseline, {**self.data.loaders(), **self._roots()}, streams=self.data.streams())

    def classes(self) -> ScriptClasses:
        return ScriptClasses(live_values(self.baseline.scope, self._roots()))

    def templates(self) -> Templates | None:
        contents = self.model
        return sharding.templates(contents.module, contents.optimizers()) if contents.is_sharded else None

    def epoch_inputs(self) -> dict[str, Input]:
        max_bytes = self.baseline.scope.bounds.kept_bytes
        return {
            "values": Input.one_way(lambda: self._values.copy_of_smallest(max_bytes), self._values.rewind),
            "schedules": Input.one_way(lambda: copy.deepcopy(self.optimizers.schedules()), self.optimizers.rewind),
        }

    def variables(self) -> dict[str, object]:
        return self._block.variables.read()

    def secrets(self) -> list[str]:
        return list(hyperparameters.secrets_in({hyperparameters.KEYS[0]: self._plain_values()}).values())

    def checkpoint(self) -> StateTree:
        contents = self.model
        contents.check_unchanged()
        return {
            "global_step": self.step,
            "epoch": self.epoch,
            "state_dict": contents.module.state_dict(),
            "optimizer_states": list(map(optimizers.local_state, contents.optimizers())),
            "lr_schedulers": self.optimizers.schedules()[1],
            "state": {key: each for key, each in contents.state.items() if type(each) in (bool, int, float)},
        }

    def overshoot(self, *, knows_limits: bool) -> list[Edit]:
        is_beyond = self.max_epochs is not None and self.epoch > self.max_epochs
        return [Edit("the number of epochs", str(self.epoch), str(self.max_epochs))] * is_beyond

    def apply_edits(self, *, is_resized: bool) -> list[Edit]:
        return self.optimizers.apply_edits() + [Edit(*each) for each in self._modules.edits]

    # The part "progress". Where a limit cuts an epoch short, it also keeps what the epoch's end does to the schedules.

    def capture(self) -> StateTree:
        counts = list(self.counter.counts)
        return {"loop": asdict(self.progress), "counts": counts, "schedules": self.optimizers.schedules()}

    def restore(self, saved: StateTree) -> list[Caveat]:
        self.saved = None
        self._checkpoint = {}
        self.progress = Progress(**{**copy.deepcopy(saved["loop"]), "has_ended": False, "is_at_limit": False})
        self.counter.restore(saved["counts"])
        self.shown_step = None
        return []

    # A resume, in this order.

    def accept(self, checkpoint: StateTree, resume: Resume) -> None:
        ours = checkpoint[KEY]
        if "values" not in ours:
            raise ConfigurationError(
                "This job is a Trainer's, and no PreemptLoop's. Give the loop its own job_id= or name=."
            )
        if ours["ranks"] != self._ranks.size and optimizers.has_zero_partitions(checkpoint):
            raise IncompatibleCheckpointError(
                f"The checkpoint holds an optimizer whose state is split over {ours['ranks']} ranks. Run it on as many."
            )
        module = self.model.module
        align_compiled_names(checkpoint, module)
        fitted = weights.fitted_to(module.state_dict(), checkpoint["state_dict"])
        module.load_state_dict(fitted, strict=False)  # A name such as "models.0" would count as unexpected.
        self.saved = ours
        self._checkpoint = checkpoint
        self._resume = resume
        self.counter.restore(ours["progress"]["counts"])
        self.optimizers.expect(checkpoint, ours["optimizers"], resume)

    def show_saved_values(self) -> None:
        """To the code at the start of the block. The whole restore follows when the loop has come to its place."""
        if self.saved:
            self._values.restore(self.saved["values"])
            self.objects().restore(self.saved["generators"], only=lambda place: not place.is_data)

    def go_on_where_cut(self) -> None:
        """A limit ended the training within a pass, and has been raised."""
        assert self.saved is not None
        self.saved.update(self.saved["cut_short"])
        groups, self._checkpoint["lr_schedulers"] = self.saved["progress"]["schedules"]
        for state, earlier in zip(self._checkpoint["optimizer_states"], groups, strict=True):
            for group, settings in zip(state["param_groups"], earlier, strict=False):
                group.update({**settings, "params": group["params"]})
        self.optimizers.expect(self._checkpoint, self.saved["optimizers"], self._resume)

    @contextmanager
    def _at_step(self, step: int) -> Iterator[None]:
        before = self.shown_step
        self.shown_step = step
        yield
        self.shown_step = before

    def _roots(self) -> dict[str, object]:
        modules = {f"state.{key}": each for key, each in self.model.module._modules.items()}
        return {
            **modules,
            **{f"optimizers.{at}": each for at, each in enumerate(self.model.optimizers())},
            "state": self._attributes,
        }

    def _plain_values(self) -> dict[str, object]:
        return {key: each for key, each in self.model.state.items() if key not in self.model.given}

    def _saved_elsewhere(self) -> SavedElsewhere:
        contents = self.model
        found: dict[int, Any] = {id(each): None for each in (*contents.schedulers.values(), *self._values.live())}
        for optimizer in contents.optimizers():
            found[id(optimizer)] = _STATE_OF_OPTIMIZER
            within = [optimizers.zero_partition(optimizer), *map(vars(optimizer).get, _STATE_OF_OPTIMIZER)]
            found.update({id(each): None for each in within if each is not None})
        found[id(self._attributes)] = {key.partition(".")[0] for key in contents.given}
        return found
