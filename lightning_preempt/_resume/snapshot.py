"""Everything about a fit at one boundary: Lightning's own checkpoint, and under our key what that leaves out."""

import copy
import enum
from collections.abc import Mapping
from typing import Any

import torch

from lightning_preempt._resume import metrics, model, quirks, strategies
from lightning_preempt._resume.data import Data
from lightning_preempt._resume.ddp import Buckets
from lightning_preempt._resume.generators import Generators, capture_device, restore_device
from lightning_preempt._resume.keys import KEY, OUTPUTS_KEY


class Boundary(str, enum.Enum):
    """The points at which a fit can be saved. Every public hook lies in the middle of something."""

    BATCH = "batch"  # Just before a batch is fetched.
    VALIDATION = "validation"  # After a batch, just before the validation that it makes due.
    END = "end"


class Snapshots:
    """Takes snapshots, and puts back the part of one that Lightning does not."""

    def __init__(self, trainer: Any, data: Data) -> None:
        self._trainer, self._data = trainer, data
        self._buckets = Buckets(trainer)
        self._layout_before_epoch: model.Layout = []
        self._cut_short: dict[str, Any] | None = None
        self._starts: dict[str, Any] = {}
        self._constant_lists: set[str] = set()
        self._configured_accumulation = trainer.accumulate_grad_batches  # Callbacks may change it as they go.

    def note_start(self, of: str, saved: Mapping[str, Any] | None) -> None:
        """Before the hooks at the start of the "training" or an "epoch". Repeated hooks draw what they drew before."""
        if saved:
            self._restore_generators(saved["starts"][of])
        self._starts[of] = self._capture_generators()
        if of == "training":
            self._constant_lists = set(model.filled_lists(self._trainer.lightning_module))
        else:
            self._layout_before_epoch = self._optimizer_layout()

    def note_epoch_end(self) -> None:
        """Lightning closes an epoch that a limit cut short. With a higher limit, we go on within it instead."""
        trainer = self._trainer
        stopping = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
        if stopping and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._cut_short = copy.deepcopy(self._progress(Boundary.BATCH))
        else:
            self._cut_short = None

    def take(self, boundary: Boundary) -> dict[str, Any]:
        """Every rank must call this. The result shares memory with the live state."""
        trainer, module = self._trainer, self._trainer.lightning_module
        strategies.reshard(trainer)
        ours = {
            "progress": self._progress(boundary),
            "cut_short": self._cut_short if boundary is Boundary.END else None,
            "ddp": self._buckets.capture(),
            "model": model.capture(module, gradients=self.has_gradients_pending() or not module.automatic_optimization),
            "optimizer_layout": self._optimizer_layout(),
            # A Timer stops the rerun by itself, unless `max_time` has been raised.
            "should_stop": trainer.should_stop and not quirks.is_out_of_time(trainer),
            "ranks": trainer.world_size,
            "replicas": strategies.data_parallel_place(trainer)[1],
            "configured_accumulation": self._configured_accumulation,
        }
        with strategies.saving_plainly(trainer):
            checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
        self._restore_generators(ours["progress"])  # A user's `state_dict` may draw, and saving must change nothing.
        checkpoint[KEY] = ours
        checkpoint[OUTPUTS_KEY] = model.capture_outputs(module, self._constant_lists)
        return checkpoint

    def has_gradients_pending(self) -> bool:
        trainer = self._trainer
        in_window = trainer.fit_loop.epoch_loop.batch_progress.current.ready % trainer.accumulate_grad_batches != 0
        return bool(in_window and not trainer.fit_loop.epoch_loop._num_ready_batches_reached())

    def restore(self, saved: Mapping[str, Any], progress: Mapping[str, Any], *, same_place: bool) -> list[str]:
        """Returns the reasons why what follows may differ from the interrupted job."""
        trainer = self._trainer
        doubts = self._buckets.restore(saved["ddp"])
        model.restore(trainer.lightning_module, saved["model"])
        if (before := saved["configured_accumulation"]) == self._configured_accumulation:
            trainer.accumulate_grad_batches = progress["accumulate_grad_batches"]
        else:
            doubts.append(f"accumulate_grad_batches was {before} and is {self._configured_accumulation}")
        self._layout_before_epoch = progress["layout_before_epoch"]
        doubts += metrics.restore(trainer, progress["metrics"], running_sums=same_place)
        self._restore_generators(progress)
        return doubts

    def _progress(self, boundary: Boundary) -> dict[str, Any]:
        trainer, generators = self._trainer, self._capture_generators()
        data = self._data.capture(within_epoch=boundary is not Boundary.END)
        return {
            "boundary": boundary.value,
            **generators,
            "starts": dict(self._starts),
            "data": data,
            "loop": _progress_counters(trainer.fit_loop.state_dict()),
            "metrics": metrics.capture(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "layout_before_epoch": self._layout_before_epoch,
        }

    def _generators(self) -> Generators:
        trainer = self._trainer
        return Generators(loaders=self._data.loaders(), module=trainer.lightning_module, datamodule=trainer.datamodule)

    def _capture_generators(self) -> dict[str, Any]:
        device = self._trainer.strategy.root_device
        return {"generators": self._generators().capture(), "device_generator": {device.type: capture_device(device)}}

    def _restore_generators(self, progress: Mapping[str, Any]) -> None:
        self._generators().restore(progress["generators"])
        device: torch.device = self._trainer.strategy.root_device
        if (state := progress["device_generator"].get(device.type)) is not None:
            restore_device(device, state)

    def _optimizer_layout(self) -> model.Layout:
        return model.optimizer_layout(self._trainer.lightning_module, self._trainer.optimizers)


def _progress_counters(loop_state: dict[str, Any]) -> dict[str, Any]:
    return {**loop_state, "state_dict": {}}  # Without the loaders' own states, which `Data` sees to.
