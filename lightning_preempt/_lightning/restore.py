"""One resume, from a loaded checkpoint to the first new batch.

Lightning's restart logic differs from version to version and is wrong at our boundaries, so we go around it:

1. Lightning restores the checkpoint as it would any other. The script's load hooks run there, and only there.
2. `rewind` makes the interrupted epoch look as if it had not begun. Lightning starts it in the ordinary way, so the
   start hooks set up what lives only in memory, such as a progress bar or an open file.
3. `finish`, in place of the epoch's first batch, puts back by value whatever those hooks disturbed, and what DDP and
   the precision plugin did to the weights. It then seeks in the data.
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io import dtensors
from lightning_preempt._io.keys import KEY, OUTPUTS_KEY, StateTree, without_our_keys
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import workarounds
from lightning_preempt._lightning.snapshot import Boundary, Progress, Snapshot, TrainerState
from lightning_preempt._log import counted, listed
from lightning_preempt._patches import Patches
from lightning_preempt._state import weights
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.changes import Place
from lightning_preempt._state.attributes.state import Outcome
from lightning_preempt._state.generators import GeneratorStates, reseed
from lightning_preempt._state.module import StepOutputs, restore_outputs
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.settings import Effects

_OF_OLD_SHARDS = (
    "gradients that waited for a step are lost, and any copy of the weights that the script keeps, such as an average, "
    "holds an old rank's shards unless you name it in exclude_state="
)


class Report(NamedTuple):
    """What the user is to hear of a restore."""

    caveats: list[Caveat]
    attributes: Outcome
    kept_settings: Effects  # What a changed `on_train_start` has set.
    is_resized: bool  # Then the saved position no longer names the same samples.


class Restore:
    """Holds a checkpoint until all of it is in place. The fit loop calls the methods in their order."""

    def __init__(self, state: TrainerState, checkpoint: StateTree, patches: Patches) -> None:
        self._state, self._trainer, self._data, self._strategy = state, state.trainer, state.data, state.strategy
        self._until_finished = patches.enter_context(Patches())
        self._saved: Snapshot = checkpoint[KEY]
        self._outputs: StepOutputs = checkpoint.get(OUTPUTS_KEY, {})
        self.checkpoint = without_our_keys(checkpoint)  # For Lightning, and for the script's hooks to change.
        self._weights = weights.by_plain_name(checkpoint.get("state_dict", {}))
        self._loaded: list[tuple[Place, Backup]] = []  # What the script's load hooks have set.
        self._restructured = self._saved.get("restructured", {})
        self.start_effects = self._saved.get("start_effects", {})
        self.progress = self._saved["progress"]
        if self._saved["cut_short"] and self._limits_allow_more(self._saved["cut_short"]):
            self.progress = self._saved["cut_short"]
        self.boundary = Boundary(self.progress["boundary"])
        self.checkpoint["loops"]["fit_loop"] = copy.deepcopy(self.progress["loop"])
        self.expect_data(True)
        if self._restructured:
            self._until_finished.wrap(self._trainer.strategy, "load_model_state_dict", self._load_what_fits)

    def expect_data(self, expected: bool) -> None:
        self._data.expect(self.progress["data"] if expected else None)

    def note_loaded(self) -> None:
        """The script's load hooks have run. What they made of the checkpoint is what must come back."""
        script = self._state.script
        objects = script.state(with_lightnings=True)
        changes = objects.changes()
        objects.accept([place for place in changes if place.is_structure])
        self._loaded = objects.hold([place for place in changes if not place.is_structure], math.inf)
        for place, _ in self._loaded:
            place.slot.is_sticky = True
        has_hooks = script.has_hook(
            "on_load_checkpoint", "load_state_dict", "_load_from_state_dict", with_lightnings=True
        )
        edited = weights.differing(self._strategy.weights(), self._weights) if has_hooks else {}
        self._weights.update(self._saved.get("weights", {}))
        for name, tensor in edited.items():
            if name not in self._restructured:  # Such a weight has yet to get its place.
                self._weights[name] = tensor.clone() if dtensors.is_distributed(tensor) else tensor.to("cpu", copy=True)

    def prepare_optimizers(self) -> None:
        """Just before Lightning loads them."""
        layout = None if self._restructured else self._saved["optimizer_layout"]
        self._state.optimizers.hand_to_lightning(self.checkpoint, self._saved.get("optimizers"), layout)

    def rewind(self) -> None:
        trainer = self._trainer
        trainer.should_stop |= self._saved["should_stop"] and self.boundary is Boundary.END
        if self.boundary is not Boundary.END:
            trainer.fit_loop.epoch_progress.reset_on_restart()
            workarounds.start_averaging(trainer)
        if self.boundary is Boundary.VALIDATION:
            workarounds.suspend_max_steps(trainer, self._until_finished)
        workarounds.cancel_restart_logic(trainer)

    def prepare_epoch(self) -> None:
        """Shows the repeated `on_train_epoch_start` the layers, attributes and optimizers that it saw before."""
        self._data.objects().restore(self.progress["starts"]["epoch"]["generators"], self._is_of_other_data)
        if self._restructured:
            self._strategy.put_back_weights(self._weights)
        if optimizers := self.progress.get("optimizers_before_epoch"):
            self._state.optimizers.set_up_as(optimizers)
        self._strategy.arrange_optimizers(self.progress["layout_before_epoch"])

    def finish(self, ranks: Ranks, *, with_data: bool = True) -> Report:
        """Every rank must call this."""
        trainer, state, saved_data = self._trainer, self._state, self.progress["data"]
        self._until_finished.close()
        trainer.fit_loop.load_state_dict(copy.deepcopy(self.progress["loop"]))
        workarounds.cancel_restart_logic(trainer)
        if with_data:
            self._data.unpause(saved_data)
        attributes, caveats = self._put_back_objects(), self._put_back_weights(must_fit=with_data)
        about_optimizers = state.optimizers.finish(
            self._saved.get("optimizers"), self._saved["optimizer_layout"], self._saved.get("dtypes")
        )
        kept_settings = state.optimizers.start.deliberate(self.start_effects) if "start_effects" in self._saved else {}
        state.optimizers.keep_changes(kept_settings)
        changes, (share, replicas) = [], state.strategy.data_parallel_rank()
        is_resized = (self._saved["ranks"], self._saved["replicas"]) != (ranks.size, replicas)
        if with_data:
            changes = ranks.combine(self._data.changes(saved_data), lambda each: max(each, key=len))
            if self._saved["ranks"] != ranks.size:
                changes.insert(0, f"the job had {counted(self._saved['ranks'], 'rank')} and has {ranks.size}")
            elif is_resized and not changes:
                changes.append(f"the number of data-parallel ranks was {self._saved['replicas']} and is {replicas}")
            caveats += about_optimizers + self._seek(changes)
        same_place = not changes or self.boundary is not Boundary.BATCH
        if same_place:
            restore_outputs(trainer.lightning_module, self._outputs, trainer.lightning_module.device)
        if not changes and with_data:  # Once more, as what could not be kept may have come back by now.
            attributes = self._put_back_objects()
            attributes.lost.extend(self._data.lost())
        if is_resized and self._strategy.shards_gradients:
            cast(StateTree, self._saved)["model"]["gradients"] = {}
            caveats += [_OF_OLD_SHARDS] * with_data
        caveats += state.restore(self._saved, self.progress, same_place=same_place)
        if is_resized:
            # Each rank has loaded an old one's state. Those that see the same data must draw alike, and no others.
            reseed(f"{ranks.gather(torch.initial_seed())[0]} {trainer.global_step} {share}")
        if changes:
            caveats += workarounds.schedules_too_short(trainer)
        workarounds.move_progress_bar(trainer)
        trainer.should_stop |= self._saved["should_stop"]
        return Report(caveats, attributes, kept_settings, bool(changes))

    def _load_what_fits(
        self, load: Callable[..., None], checkpoint: StateTree, *args: object, **kwargs: object
    ) -> None:
        """The model still has the layers that it began with. The others get their weights in `finish`."""
        fitted = weights.fitted_to(self._strategy.state_dict(), checkpoint["state_dict"])
        load({**checkpoint, "state_dict": fitted}, *args, **kwargs)

    def _put_back_objects(self) -> Outcome:
        saved: GeneratorStates = self.progress["generators"]
        objects = self._data.objects()
        stored = {place.key for place in objects.places_in(saved)} if "attributes" in saved else None
        held, self._loaded = self._loaded, []
        for place, backup in held:
            is_cleared = place.get() is None or place.slot.initial.matches(place.get())
            if is_cleared and stored is not None and place.key not in stored:
                objects.accept([place])  # A start hook has used up what a load hook left for it.
            else:
                place.set(backup.by_value(place.get()))
                self._loaded.append((place, backup))
        loaded = {place.key for place, _ in self._loaded}
        return objects.restore(saved, lambda place: place.key in loaded or self._is_of_other_data(place))

    def _is_of_other_data(self, place: Place) -> bool:
        """What training did to one dataset means nothing for another."""
        inputs, name = self.progress["data"]["train_recipe"], f"the length of {place.path[0]}.dataset"
        return inputs is not None and inputs.get("made", {}).get(name) != self._data.description.get(name)

    def _put_back_weights(self, *, must_fit: bool) -> list[Caveat]:
        self._strategy.put_back_weights(self._weights)
        shapes = weights.shapes_of(self._strategy.weights()) if self._restructured else {}
        if not (left_over := [name for name, shape in self._restructured.items() if shapes.get(name) != shape]):
            return []
        problem = (
            f"training added or changed {listed(left_over, separator=', ')}, which the resume could not make again"
        )
        if must_fit:
            raise IncompatibleCheckpointError(f"Cannot resume: {problem}. Build those layers in on_load_checkpoint.")
        return [problem]

    def _seek(self, changes: list[str]) -> list[Caveat]:
        """Going back to a position rewinds the loaders' attributes on the way."""
        objects = self._data.objects()
        held = objects.hold([place for place in objects.changes() if place.is_data])
        caveats = self._resume_resized(changes) if changes else self._data.resume(self.progress["data"])
        for place, backup in held:
            if not objects.is_of_stream(place) and not changes:
                place.set(backup.by_value(place.get()))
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

    def _limits_allow_more(self, progress: Progress) -> bool:
        trainer, epoch = self._trainer, progress["loop"]["epoch_progress"]["current"]["processed"]
        has_steps = trainer.max_steps == -1 or self.checkpoint["global_step"] < trainer.max_steps
        has_epochs = trainer.max_epochs in (None, -1) or epoch < trainer.max_epochs
        return has_steps and has_epochs and not self._saved["should_stop"]
