"""Everything about a fit at one boundary: Lightning's own checkpoint, and under our key what that leaves out."""

import copy
import enum
from typing import Any, TypedDict, cast

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import KEY, OUTPUTS_KEY, StateTree
from lightning_preempt._lightning import metrics, workarounds
from lightning_preempt._lightning.data import DataState, SavedData
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._state.ddp import DdpState
from lightning_preempt._state.generators import Generators, GeneratorStates, capture_device, restore_device
from lightning_preempt._state.module import ModuleState, capture_outputs, filled_lists
from lightning_preempt._state.optimizers import OptimizerLayout, layout_of
from lightning_preempt._state.part import Caveat, StatePart


class Boundary(str, enum.Enum):
    """The points at which a fit can be saved. Every public hook lies in the middle of something."""

    BATCH = "batch"  # Just before a batch is fetched.
    VALIDATION = "validation"  # After a batch, just before the validation that it makes due.
    END = "end"


class SavedGenerators(TypedDict):
    """All generators of one rank's main process."""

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


class Snapshot(TypedDict):
    """What lies under our key in a checkpoint, beside the training's identity and a key for each `StatePart`."""

    progress: Progress
    cut_short: Progress | None  # Within the last epoch, if a limit ended the training there.
    optimizer_layout: OptimizerLayout
    should_stop: bool
    ranks: int
    replicas: int
    configured_accumulation: int


class TrainerState:
    """Captures a fit, and puts back the part of it that Lightning does not. Every rank makes the same calls."""

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, data: DataState) -> None:
        self.trainer, self.strategy, self.data = trainer, strategy, data
        self._parts: dict[str, StatePart[Any]] = {
            "ddp": DdpState(lambda: trainer.strategy.model, trainer.world_size),
            "model": ModuleState(trainer.lightning_module, self._has_gradients),
        }
        self._layout_before_epoch: OptimizerLayout = []
        self._cut_short: Progress | None = None
        self._starts: dict[str, SavedGenerators] = {}
        self._constant_lists: set[str] = set()
        self._configured_accumulation = trainer.accumulate_grad_batches  # Callbacks may change it as they go.

    def capture(self, boundary: Boundary) -> StateTree:
        """The result shares memory with the live state."""
        trainer = self.trainer
        self.strategy.prepare_save()
        progress = self._progress(boundary)
        parts = {key: part.capture() for key, part in self._parts.items()}
        ours: Snapshot = {
            "progress": progress,
            "cut_short": self._cut_short if boundary is Boundary.END else None,
            **parts,  # type: ignore[typeddict-item]  # Each declares its own shape.
            "optimizer_layout": layout_of(trainer.lightning_module, trainer.optimizers),
            # A Timer stops the rerun by itself, unless `max_time` has been raised.
            "should_stop": trainer.should_stop and not workarounds.is_out_of_time(trainer),
            "ranks": trainer.world_size,
            "replicas": self.strategy.data_parallel_rank()[1],
            "configured_accumulation": self._configured_accumulation,
        }
        checkpoint = self.strategy.local_state()
        self._restore_generators(progress)  # A user's `state_dict` may draw, and saving must change nothing.
        checkpoint[KEY] = ours
        checkpoint[OUTPUTS_KEY] = capture_outputs(trainer.lightning_module, self._constant_lists)
        return checkpoint

    def restore(self, saved: Snapshot, progress: Progress, *, same_place: bool) -> list[Caveat]:
        trainer, stored = self.trainer, cast(StateTree, saved)
        caveats = [caveat for key, part in self._parts.items() if key in stored for caveat in part.restore(stored[key])]
        if (before := saved["configured_accumulation"]) == self._configured_accumulation:
            trainer.accumulate_grad_batches = progress["accumulate_grad_batches"]
        else:
            caveats.append(f"accumulate_grad_batches was {before} and is {self._configured_accumulation}")
        self._layout_before_epoch = progress["layout_before_epoch"]
        caveats += metrics.restore(trainer, progress["metrics"], running_sums=same_place)
        self._restore_generators(progress)
        return caveats

    def note_start(self, of: str, saved: Progress | None) -> None:
        """Before the hooks at the start of the "training" or an "epoch". Repeated hooks draw what they drew before."""
        if saved:
            self._restore_generators(saved["starts"][of])
        self._starts[of] = self._capture_generators()
        if of == "training":
            self._constant_lists = set(filled_lists(self.trainer.lightning_module))
        else:
            self._layout_before_epoch = layout_of(self.trainer.lightning_module, self.trainer.optimizers)
            self._cut_short = None

    def note_batch_end(self) -> None:
        """Lightning closes an epoch that a limit cut short. With a higher limit, we go on within it instead."""
        trainer, epoch_loop = self.trainer, self.trainer.fit_loop.epoch_loop
        stopping = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
        if stopping and not epoch_loop._num_ready_batches_reached() and epoch_loop.done:
            self._cut_short = copy.deepcopy(self._progress(Boundary.BATCH))

    def is_accumulating(self) -> bool:
        epoch_loop = self.trainer.fit_loop.epoch_loop
        in_window = epoch_loop.batch_progress.current.ready % self.trainer.accumulate_grad_batches != 0
        return in_window and not epoch_loop._num_ready_batches_reached()

    def _has_gradients(self) -> bool:
        return self.is_accumulating() or not self.trainer.lightning_module.automatic_optimization

    def _progress(self, boundary: Boundary) -> Progress:
        trainer, generators = self.trainer, self._capture_generators()
        return {
            "boundary": boundary.value,
            **generators,
            "starts": dict(self._starts),
            "data": self.data.capture(within_epoch=boundary is not Boundary.END),
            "loop": {**trainer.fit_loop.state_dict(), "state_dict": {}},  # The loaders' own states are in "data".
            "metrics": metrics.capture(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "layout_before_epoch": self._layout_before_epoch,
        }

    def _generators(self) -> Generators:
        trainer = self.trainer
        return Generators(loaders=self.data.loaders(), module=trainer.lightning_module, datamodule=trainer.datamodule)

    def _capture_generators(self) -> SavedGenerators:
        device = self.trainer.strategy.root_device
        return {"generators": self._generators().capture(), "device_generator": {device.type: capture_device(device)}}

    def _restore_generators(self, saved: SavedGenerators) -> None:
        self._generators().restore(saved["generators"])
        device = self.trainer.strategy.root_device
        if (state := saved["device_generator"].get(device.type)) is not None:
            restore_device(device, state)
