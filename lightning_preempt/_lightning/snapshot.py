"""Everything about a fit at one boundary: Lightning's own checkpoint, and under our key what that leaves out."""

import copy
import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict, cast

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import KEY, OUTPUTS_KEY, StateTree
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import metrics, workarounds
from lightning_preempt._lightning.data import DataState, SavedData
from lightning_preempt._lightning.optimizers import Optimizers, SavedOptimizers
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.side_effects import without_side_effects
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.trainer_settings import TrainerSettings
from lightning_preempt._patches import Patches
from lightning_preempt._state import weights
from lightning_preempt._state.ddp import DdpState
from lightning_preempt._state.generators import GeneratorStates, capture_device, restore_device
from lightning_preempt._state.module import ModuleState, StepOutputs, capture_outputs, filled_lists
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._state.settings import Effects


class Boundary(str, enum.Enum):
    """The points at which a fit can be saved. Every public hook lies in the middle of something."""

    BATCH = "batch"  # Just before a batch is fetched.
    VALIDATION = "validation"  # After a batch, just before the validation that it makes due.
    END = "end"


class SavedGenerators(TypedDict):
    """The generators and attributes of one rank's main process."""

    generators: GeneratorStates
    device_generator: dict[str, torch.Tensor | None]  # By type of device.


class Progress(SavedGenerators):
    """Where the loop stands."""

    boundary: str
    starts: dict[str, SavedGenerators]  # Before the hooks at the start of the "training" and of this "epoch".
    data: SavedData
    loop: StateTree
    metrics: metrics.SavedMetrics
    accumulate_grad_batches: int
    layout_before_epoch: OptimizerLayout
    optimizers_before_epoch: SavedOptimizers | None  # Not in format 1.


class Snapshot(TypedDict):
    """What lies under our key in a checkpoint, beside the training's identity and a key for each `StatePart`."""

    progress: Progress
    cut_short: Progress | None  # Within the last epoch, if a limit ended the training there.
    optimizer_layout: OptimizerLayout
    should_stop: bool
    ranks: int
    replicas: int
    configured_accumulation: int
    # Not in format 1:
    optimizers: SavedOptimizers
    start_effects: Effects
    dtypes: dict[str, torch.dtype]  # Of the parameters that are not in float32.
    restructured: weights.Shapes
    weights: weights.Weights  # Those that a hook has changed in the state_dict, or new ones that it has left out.


class TrainerState:
    """Captures a fit, and puts back the part of it that Lightning does not. Every rank makes the same calls."""

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, exclude: tuple[str, ...], patches: Patches) -> None:
        self.trainer, self.strategy, self.script = trainer, strategy, Script(trainer, strategy, exclude)
        self.data = DataState(trainer, self.script, patches)
        self.optimizers = Optimizers(trainer, strategy, self.script, patches)
        self._settings = TrainerSettings(trainer)
        self._parts: dict[str, StatePart[Any]] = {
            "trainer": self._settings,
            "ddp": DdpState(lambda: trainer.strategy.model, trainer.world_size),
            "model": ModuleState(trainer.lightning_module, self._has_gradients),
            **strategy.parts(),
        }
        self._layout_before_epoch: OptimizerLayout = []
        self._optimizers_before_epoch: SavedOptimizers | None = None
        self._first_shapes: weights.Shapes = {}
        self._cut_short: Progress | None = None
        self._starts: dict[str, SavedGenerators] = {}
        self._constant_lists: set[str] = set()
        self._configured_accumulation = trainer.accumulate_grad_batches  # Callbacks may change it as they go.

    def capture(self, boundary: Boundary, ranks: Ranks) -> StateTree:
        """The result shares memory with the live state."""
        trainer = self.trainer
        self.strategy.prepare_save()
        progress = self._progress(boundary)
        parts = {key: part.capture() for key, part in self._parts.items()}
        ours: Snapshot = {
            "progress": progress,
            "cut_short": self._cut_short if boundary is Boundary.END else None,
            **parts,  # type: ignore[typeddict-item]  # Each declares its own shape.
            "optimizer_layout": self.strategy.optimizer_layout(),
            # A Timer stops the rerun by itself, unless `max_time` has been raised.
            "should_stop": trainer.should_stop and not workarounds.is_out_of_time(trainer),
            "ranks": trainer.world_size,
            "replicas": self.strategy.data_parallel_rank()[1],
            "configured_accumulation": self._configured_accumulation,
            "optimizers": self.optimizers.capture(),
            "start_effects": self.optimizers.start.effects,
            "dtypes": {name: p.dtype for name, p in self.strategy.parameters().items() if p.dtype != torch.float32},
            "restructured": weights.restructured(self._first_shapes, weights.shapes_of(self.strategy.weights())),
            "weights": {},
        }
        with without_side_effects(trainer, self.strategy, self.script):
            checkpoint = self.strategy.local_state(ranks)
        self.restore_generators(progress)  # A user's `state_dict` may draw, and saving must change nothing.
        if self.script.has_hook("on_save_checkpoint", "state_dict", with_lightnings=True):
            stored, live = weights.by_plain_name(checkpoint.get("state_dict", {})), self.strategy.weights()
            left_out = {
                name: weights.detached(live[name])
                for name in ours["restructured"]
                if name in live and name not in stored
            }
            ours["weights"] = {**weights.differing(live, stored), **left_out}
        checkpoint[KEY], checkpoint[OUTPUTS_KEY] = ours, self._capture_outputs(progress)
        return checkpoint

    def restore(self, saved: Snapshot, progress: Progress, *, same_place: bool) -> list[Caveat]:
        trainer, stored = self.trainer, cast(StateTree, saved)
        caveats = [caveat for key, part in self._parts.items() if key in stored for caveat in part.restore(stored[key])]
        if (before := saved["configured_accumulation"]) == self._configured_accumulation:
            trainer.accumulate_grad_batches = progress["accumulate_grad_batches"]
        else:
            caveats.append(f"accumulate_grad_batches was {before} and is {self._configured_accumulation}")
        self._layout_before_epoch = progress["layout_before_epoch"]
        self._optimizers_before_epoch = progress.get("optimizers_before_epoch")
        caveats += metrics.restore(trainer, progress["metrics"], running_sums=same_place)
        self.restore_generators(progress)
        return caveats

    # What the fit loop tells us, in this order.

    def note_model(self) -> None:
        """The model is configured, and nothing has been loaded."""
        self.strategy.check_model()
        self.optimizers.describe()
        self._first_shapes = weights.shapes_of(self.strategy.weights())
        self.script.state(with_lightnings=True)

    def note_set_up(self) -> None:
        """Moving the model to its device and the like is not training's doing."""
        objects = self.data.objects()
        objects.accept([place for place in objects.changes() if not place.slot.is_sticky and not place.is_data])

    @contextmanager
    def starting_training(self, saved: Progress | None, earlier: Effects) -> Iterator[None]:
        """Around `on_train_start`, whose changes belong to the script. Repeated, it draws what it drew before."""
        if saved:
            self.restore_generators(saved["starts"]["training"])
        objects = self.data.objects()
        self._starts["training"] = self._with_device(objects.capture_generators())
        self._constant_lists = set(filled_lists(self.trainer.lightning_module))
        before = {place.path for place in objects.changes()}
        with self.optimizers.watching_start(earlier):
            yield
        self._settings.note_start()
        self.script.search.after_start, objects = True, self.data.objects()
        objects.accept([place for place in objects.changes() if place.path not in before and not place.slot.is_sticky])

    @contextmanager
    def starting_epoch(self, saved: Progress | None) -> Iterator[None]:
        """Around `on_train_epoch_start`. A resume repeats it, so we keep what it saw."""
        has_hooks = self.script.has_hook("on_train_epoch_start", with_lightnings=True)
        if saved:
            self.restore_generators(saved["starts"]["epoch"])
        if has_hooks:
            self.strategy.prepare_save()
        objects = self.data.objects()
        self._starts["epoch"] = self._with_device(objects.capture() if has_hooks else objects.capture_generators())
        self._layout_before_epoch, self._optimizers_before_epoch = (
            self.strategy.optimizer_layout(),
            self.optimizers.capture(),
        )
        self._cut_short = None
        yield
        for place in objects.changes() if has_hooks else ():
            place.slot.is_sticky = True  # The repeated hook will change it again, even if it is back at its baseline.

    def note_batch_end(self) -> None:
        """Lightning closes an epoch that a limit cut short. With a higher limit, we go on within it instead."""
        trainer, epoch_loop = self.trainer, self.trainer.fit_loop.epoch_loop
        stopping = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
        if stopping and not epoch_loop._num_ready_batches_reached() and epoch_loop.done:
            self._cut_short = copy.deepcopy(self._progress(Boundary.BATCH))

    def max_seconds(self) -> float | None:
        return next((timer._duration for timer in workarounds.callbacks_of_kind(self.trainer, "Timer")), None)

    def _has_gradients(self) -> bool:
        if self.strategy.is_accumulating():
            return self.strategy.saves_within_accumulation
        return not self.trainer.lightning_module.automatic_optimization

    def _progress(self, boundary: Boundary) -> Progress:
        trainer, generators = self.trainer, self._with_device(self.data.objects().capture(is_momentary=True))
        return {
            "boundary": boundary.value,
            **generators,
            "starts": dict(self._starts),
            "data": self.data.capture(within_epoch=boundary is not Boundary.END),
            "loop": {**trainer.fit_loop.state_dict(), "state_dict": {}},  # The loaders' own states are in "data".
            "metrics": metrics.capture(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "layout_before_epoch": self._layout_before_epoch,
            "optimizers_before_epoch": self._optimizers_before_epoch,
        }

    def _capture_outputs(self, progress: Progress) -> StepOutputs:
        """A list of step outputs is kept beyond the bounds of other attributes, as the epoch's end needs it all."""
        lost = progress["generators"]["attributes"]["lost"]
        too_large = {each["path"][-1] for each in lost if each["path"][:-1] == ["module"]}
        module = self.trainer.lightning_module
        return capture_outputs(module, self._constant_lists | (filled_lists(module).keys() - too_large))

    def _with_device(self, generators: GeneratorStates) -> SavedGenerators:
        device = self.trainer.strategy.root_device
        return {"generators": generators, "device_generator": {device.type: capture_device(device)}}

    def restore_generators(self, saved: SavedGenerators) -> None:
        self.data.objects().restore_generators(saved["generators"])
        device = self.trainer.strategy.root_device
        if (state := saved["device_generator"].get(device.type)) is not None:
            restore_device(device, state)
