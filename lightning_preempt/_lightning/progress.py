"""Where Lightning's loop stands, and how a resume gets it there.

Lightning's restart logic differs from version to version and is wrong at our boundaries, so we go around it. `rewind`
makes the interrupted epoch look as if it had not begun, so that Lightning starts it in the ordinary way. `arrive` then
sets the counters, in place of the epoch's first batch.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, TypedDict

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._lightning import metrics, workarounds
from lightning_preempt._patches import Patches
from lightning_preempt._session.training import BoundaryKind
from lightning_preempt._state import devices
from lightning_preempt._state.part import Caveat


class SavedProgress(TypedDict, total=False):
    """What `LoopProgress` stores."""

    boundary: str
    loop: StateTree
    metrics: metrics.SavedMetrics
    should_stop: bool
    accumulate_grad_batches: int
    configured_accumulation: int
    last_saves: dict[str, tuple[int, str]]
    outputs: dict[str, tuple[list[Any], devices.Placement]]  # Only in formats 1 and 2: the module's lists of them.


class LoopProgress:
    """The loop's counters and running metrics. The fit loop keeps `boundary` up to date."""

    def __init__(self, trainer: Trainer, patches: Patches, is_expected: Callable[[str], bool]) -> None:
        """`is_expected` tells the files that are on their way back."""
        self._is_expected = is_expected
        self.boundary = BoundaryKind.BATCH
        self.until_arrival = patches.enter_context(Patches())
        self._trainer = trainer
        self._configured_accumulation = trainer.accumulate_grad_batches  # Callbacks may change it as they go.
        self._saved: SavedProgress | None = None  # From `expect` to `arrive`.
        self.has_other_accumulation = False
        self._has_moved = False  # To another batch of the epoch, after a resize.

    @property
    def is_resuming(self) -> bool:
        return self._saved is not None

    def capture(self) -> SavedProgress:
        trainer = self._trainer
        return {
            "boundary": self.boundary.value,
            "loop": {**trainer.fit_loop.state_dict(), "state_dict": {}},  # The loaders' own states are in "data".
            "metrics": metrics.capture(trainer),
            # A Timer stops the rerun by itself, unless `max_time` has been raised.
            "should_stop": trainer.should_stop and not workarounds.is_out_of_time(trainer),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "configured_accumulation": self._configured_accumulation,
            "last_saves": workarounds.last_saves(trainer),
        }

    # A resume, in this order.

    def expect(self, checkpoint: StateTree, *, is_warm_start: bool) -> None:
        """Lightning closes an epoch that a limit cuts short. With a higher limit, we go on within it instead."""
        ours = checkpoint[KEY]
        has_more_patience = workarounds.keep_patience(self._trainer, checkpoint)
        should_stop = ours["progress"]["should_stop"] and not (has_more_patience or is_warm_start)
        cut_short = ours["cut_short"]
        if cut_short and not should_stop and self._limits_allow_more(checkpoint["global_step"], cut_short["progress"]):
            ours.update(cut_short)
        ours["progress"]["should_stop"] = should_stop
        self._saved = ours["progress"]
        self.boundary = BoundaryKind(ours["progress"]["boundary"])
        checkpoint["loops"]["fit_loop"] = copy.deepcopy(ours["progress"]["loop"])

    def rewind(self) -> None:
        if self._saved is None:
            return
        trainer = self._trainer
        if self.boundary is BoundaryKind.END:
            trainer.should_stop |= self._saved["should_stop"]
        else:
            trainer.fit_loop.epoch_progress.reset_on_restart()
            workarounds.start_averaging(trainer)
        if self.boundary is BoundaryKind.VALIDATION:
            workarounds.suspend_max_steps(trainer, self.until_arrival)
        workarounds.cancel_restart_logic(trainer)

    def arrive(self) -> None:
        if self._saved is None:
            return
        self.until_arrival.close()
        self._trainer.fit_loop.load_state_dict(copy.deepcopy(self._saved["loop"]))
        workarounds.cancel_restart_logic(self._trainer)
        self._saved = None

    def move_to(self, done: int | None) -> list[Caveat]:
        """After a resize, this many of the epoch's batches count as done. With `None`, the epoch starts over."""
        trainer = self._trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        if self.boundary is BoundaryKind.END:
            return []
        if epoch_loop.batch_progress.is_last_batch and trainer.num_training_batches != math.inf:
            done = int(trainer.num_training_batches)
        epoch_loop.reset()
        self.boundary = BoundaryKind.BATCH
        if done is None:
            self._has_moved = True
            return [f"the position cannot be carried over, so epoch {trainer.current_epoch} starts over"]
        vars(epoch_loop.batch_progress.current).update(ready=done, started=done, processed=done, completed=done)
        self._has_moved = done < trainer.num_training_batches
        if not self._has_moved:
            epoch_loop.batch_progress.is_last_batch = True
            self.boundary = BoundaryKind.VALIDATION
        return ["the epoch goes on with the samples not yet trained on"]

    def restore(self, saved: SavedProgress) -> list[Caveat]:
        trainer = self._trainer
        module = trainer.lightning_module
        caveats = []
        before = saved["configured_accumulation"]
        if before == self._configured_accumulation:
            trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]
        else:
            self.has_other_accumulation = True
            caveats.append(f"accumulate_grad_batches was {before} and is {self._configured_accumulation}")
        caveats += metrics.restore(trainer, saved["metrics"], running_sums=not self._has_moved)
        for name, (held, placement) in saved.get("outputs", {}).items():
            if not self._has_moved:
                setattr(module, name, devices.placed(held, placement, module.device))
        workarounds.move_progress_bar(trainer)
        workarounds.recall_last_saves(trainer, saved.get("last_saves", {}), self._is_expected)
        trainer.should_stop |= saved["should_stop"]
        return caveats

    def _limits_allow_more(self, step: int, progress: SavedProgress) -> bool:
        trainer = self._trainer
        epoch = progress["loop"]["epoch_progress"]["current"]["processed"]
        has_steps = trainer.max_steps == -1 or step < trainer.max_steps
        has_epochs = trainer.max_epochs is None or trainer.max_epochs == -1 or epoch < trainer.max_epochs
        return has_steps and has_epochs
