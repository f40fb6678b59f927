"""One resume, from a loaded checkpoint to the first new batch.

Lightning's restart logic differs from version to version and is wrong at our boundaries, so we go around it:

1. Lightning restores the checkpoint as it would any other.
2. `rewind` makes the interrupted epoch look as if it had not begun. Lightning starts it in the ordinary way, so the
   start-of-epoch hooks set up what lives only in memory, such as a progress bar or an attribute of the module.
3. `finish`, in place of the epoch's first batch, loads everything once more. That undoes whatever the hooks did to
   saved state, and what DDP and the precision plugin did to the weights. It then seeks in the data.
"""

import copy
import math

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_preempt._io.keys import KEY, OUTPUTS_KEY, StateTree, without_our_keys
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import workarounds
from lightning_preempt._lightning.snapshot import Boundary, Progress, Snapshot, TrainerState
from lightning_preempt._log import counted
from lightning_preempt._patches import Patches
from lightning_preempt._state.generators import reseed
from lightning_preempt._state.module import StepOutputs, restore_outputs
from lightning_preempt._state.optimizers import OptimizerLayout, apply_layout
from lightning_preempt._state.part import Caveat

_LARGE = ("state_dict", "optimizer_states")


class Restore:
    """Holds a checkpoint until all of it is in place."""

    def __init__(self, state: TrainerState, checkpoint: StateTree, patches: Patches) -> None:
        self._state, self._trainer, self._data = state, state.trainer, state.data
        self._until_finished = patches.enter_context(Patches())
        self._saved: Snapshot = checkpoint[KEY]
        self._outputs: StepOutputs = checkpoint.get(OUTPUTS_KEY, {})
        self._checkpoint = without_our_keys(checkpoint)
        self.progress = self._saved["progress"]
        if self._saved["cut_short"] and self._limits_allow_more(self._saved["cut_short"]):
            self.progress = self._saved["cut_short"]
        self.boundary = Boundary(self.progress["boundary"])
        self.expect_data(True)

    def expect_data(self, expected: bool) -> None:
        self._data.expect(self.progress["data"] if expected else None)

    def for_lightning(self) -> StateTree:
        """A copy that hooks may change or keep, sharing only the large tensors."""
        shared: dict[int, object] = {}
        large = [self._checkpoint.get(key) for key in _LARGE]
        apply_to_collection(large, torch.Tensor, lambda tensor: shared.setdefault(id(tensor), tensor))
        checkpoint = copy.deepcopy(self._checkpoint, shared)
        checkpoint["loops"]["fit_loop"] = copy.deepcopy(self.progress["loop"])
        return checkpoint

    def arrange_optimizers(self) -> None:
        self._arrange(self._saved["optimizer_layout"])

    def rewind(self) -> None:
        trainer = self._trainer
        trainer.should_stop |= self._saved["should_stop"] and self.boundary is Boundary.END
        if self.boundary is not Boundary.END:
            trainer.fit_loop.epoch_progress.reset_on_restart()
            self._arrange(self.progress["layout_before_epoch"])
            workarounds.start_averaging(trainer)
        if self.boundary is Boundary.VALIDATION:
            workarounds.suspend_max_steps(trainer, self._until_finished)
        workarounds.cancel_restart_logic(trainer)

    def finish(self, ranks: Ranks, *, with_data: bool = True) -> list[Caveat]:
        """Every rank must call this."""
        trainer, saved_data = self._trainer, self.progress["data"]
        self._until_finished.close()
        self._reload()
        changes, (share, replicas) = [], self._state.strategy.data_parallel_rank()
        is_resized = (self._saved["ranks"], self._saved["replicas"]) != (ranks.size, replicas)
        if with_data:
            changes = max(ranks.gather(self._data.changes(saved_data)), key=len)
            if self._saved["ranks"] != ranks.size:
                changes.insert(0, f"the job had {counted(self._saved['ranks'], 'rank')} and has {ranks.size}")
            elif is_resized and not changes:
                changes.append(f"the number of data-parallel ranks was {self._saved['replicas']} and is {replicas}")
        caveats = self._resume_resized(changes) if changes else self._data.resume(saved_data) if with_data else []
        same_place = not changes or self.boundary is not Boundary.BATCH
        if same_place:
            restore_outputs(trainer.lightning_module, self._outputs, trainer.lightning_module.device)
        caveats += self._state.restore(self._saved, self.progress, same_place=same_place)
        if is_resized:
            # Each rank has loaded an old one's state. Those that see the same data must draw alike, and no others.
            reseed(f"{ranks.gather(torch.initial_seed())[0]} {trainer.global_step} {share}")
        if changes:
            caveats += workarounds.schedules_too_short(trainer)
        workarounds.move_progress_bar(trainer)
        trainer.should_stop |= self._saved["should_stop"]
        return caveats

    def _resume_resized(self, changes: list[str]) -> list[Caveat]:
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        was_last_batch = epoch_loop.batch_progress.is_last_batch
        done = self._data.reshard(self.progress["data"])
        text = ", ".join(changes)
        if "rank" in text or "batch size" in text:
            text += ", so the effective batch size has changed unless these offset each other"
        if self.boundary is Boundary.END:
            return [text]
        if was_last_batch and trainer.num_training_batches != math.inf:
            done = int(trainer.num_training_batches)
        epoch_loop.reset()
        self.boundary = Boundary.BATCH
        if done is None:
            return [text, f"the position cannot be carried over, so epoch {trainer.current_epoch} starts over"]
        vars(epoch_loop.batch_progress.current).update(ready=done, started=done, processed=done, completed=done)
        if done >= trainer.num_training_batches:
            epoch_loop.batch_progress.is_last_batch, self.boundary = True, Boundary.VALIDATION
        return [text, "the epoch goes on with the samples not yet trained on"]

    def _reload(self) -> None:
        connector, fit_loop = self._trainer._checkpoint_connector, self._trainer.fit_loop
        self.arrange_optimizers()
        checkpoint = connector._loaded_checkpoint = self.for_lightning()
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_optimizers()
        connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}
        fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
        workarounds.cancel_restart_logic(self._trainer)

    def _arrange(self, layout: OptimizerLayout) -> None:
        apply_layout(self._trainer.lightning_module, self._trainer.optimizers, layout)

    def _limits_allow_more(self, progress: Progress) -> bool:
        trainer, epoch = self._trainer, progress["loop"]["epoch_progress"]["current"]["processed"]
        has_steps = trainer.max_steps == -1 or self._checkpoint["global_step"] < trainer.max_steps
        has_epochs = trainer.max_epochs in (None, -1) or epoch < trainer.max_epochs
        return has_steps and has_epochs and not self._saved["should_stop"]
