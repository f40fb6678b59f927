"""All the state of a training: what a save captures, and the one order in which a resume puts it back.

1. The driver loads the checkpoint as its framework would. The script's load hooks run there, and only there.
2. The start of training and of the epoch run again, so that what lives only in memory exists, such as an open file.
3. `restore` puts back by value whatever those have disturbed, and goes to the position in the data.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._log import counted
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import Hooks, Training
from lightning_preempt._state.attributes.backup import Backup
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.restore import Outcome
from lightning_preempt._state.attributes.rules import NEW_TEXT
from lightning_preempt._state.attributes.scope import spelled
from lightning_preempt._state.description import Edit
from lightning_preempt._state.hidden import HiddenState
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input, Record, repeatable
from lightning_preempt._state.weights import WeightState
from lightning_preempt._values.generators import GeneratorStates, capture_device, reseed, restore_device

_TIES = "the ties between weights"


class Report(NamedTuple):
    """What the user is to hear of a restore."""

    caveats: list[Caveat]
    attributes: Outcome
    missing: list[str]  # By name: all state that did not come back, within the search's reach or beyond it.
    edits: list[Edit]  # Those that have taken the place of a saved value.
    is_resized: bool  # Then the saved position no longer names the same samples.


class TrainingState:
    """Make it before anything is loaded. Every rank makes the same calls. docs/format.md lists what it stores."""

    def __init__(
        self, training: Training, ranks: Ranks, identity: object, splits: object, *, is_resuming: bool
    ) -> None:
        self.training = training
        self._ranks = ranks
        self._identity = identity
        self._splits = splits
        self._weights = WeightState(training.model)
        self._moments: dict[str, Record] = {}  # What the script could read at the start of "training" and the "epoch".
        self._cut_short: StateTree | None = None
        self._hidden: HiddenState  # From the start of training on.
        self._saved: StateTree | None = None  # From `expect` to `restore`.
        self._set_by_load_hooks: list[tuple[Place, Backup]] = []
        self._baseline = training.baseline
        if is_resuming:
            self._baseline.begin_resume()
        training.objects(with_self_saving=True)  # Marks how they begin.

    # A save.

    def capture(self, hooks: Hooks, *, is_final: bool) -> StateTree:
        """The result shares memory with the live state."""
        training = self.training
        training.model.prepare_save()
        checkpoint = training.checkpoint()  # First, since what a save hook does to its own attributes stands.
        restructured = self._weights.restructured()
        state_dict = checkpoint.get("state_dict", {})
        checkpoint[KEY] = {
            "identity": self._identity,
            "splits": self._splits,
            "ranks": self._ranks.size,
            "replicas": training.model.data_parallel_rank()[1],
            "restructured": restructured,
            "weights": self._weights.missing_from(state_dict, restructured) if hooks.may_edit_saved_weights else {},
            "optimizers": training.optimizers.capture(),
            **{key: part.capture() for key, part in training.parts.items() if key != "progress"},
            **self._place_in_training(),
            "hidden": self._hidden.capture(),
            "cut_short": self._cut_short if is_final else None,
        }
        return checkpoint

    def note_cut_short(self) -> None:
        """A limit ends the training within an epoch. With a higher limit, it will go on from here."""
        self._cut_short = copy.deepcopy(self._place_in_training())

    def _place_in_training(self) -> StateTree:
        return {
            "generators": self.training.objects().capture(is_momentary=True),
            "device_generator": self._capture_device(),
            "moments": dict(self._moments),
            "data": self.training.data.capture(),
            "progress": self.training.parts["progress"].capture(),
        }

    # The start of an attempt, in this order.

    def expect(self, checkpoint: StateTree) -> None:
        self._saved = checkpoint[KEY]
        self._weights.expect(checkpoint.get("state_dict", {}), checkpoint[KEY]["restructured"])

    def after_load(self) -> None:
        """The script's load hooks have run. What they made of the checkpoint is what must come back."""
        if self._saved is None:
            return
        objects = self.training.objects(with_self_saving=True)
        objects.accept(place for place in objects.changes() if place.is_structure)
        self._set_by_load_hooks = objects.hold(objects.note_changes(), math.inf)
        self._weights.after_load(self._saved["weights"], may_be_edited=self.training.hooks().may_edit_loaded_weights)

    def after_set_up(self) -> None:
        """Moving the model to its device and the like is not training's doing."""
        objects = self.training.objects()
        objects.accept(place for place in objects.changes() if not place.mark.has_changed and not place.is_data)

    @contextmanager
    def starting_training(self) -> Iterator[None]:
        """What the body changes belongs to the script. Repeated, it draws what it drew before."""
        objects = self.training.objects()
        before = {place.key for place in objects.changes()}
        with self._moment("training", generators=Input.one_way(objects.capture_generators, objects.restore_generators)):
            yield
        self._baseline.after_start = True
        objects = self.training.objects()
        objects.accept(place for place in objects.changes() if place.key not in before and not place.mark.has_changed)
        self._hidden = HiddenState(objects, lambda: {**self.training.variables(), _TIES: self._weights.ties()})

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Repeated, the body sees the layers, attributes and optimizers that it saw before."""
        training = self.training
        training.model.prepare_save()
        objects = training.objects()

        def show_objects(state: GeneratorStates) -> None:
            objects.restore(state, only=lambda place: not training.data.is_foreign(place))
            self._weights.fill_new_layers()

        self._cut_short = None
        with self._moment(
            "epoch",
            generators=Input.one_way(objects.capture, show_objects),
            optimizers=Input.one_way(training.optimizers.arrangement, training.optimizers.arrange),
            **training.epoch_inputs(),
        ):
            yield
        objects.note_changes()  # A repeated hook will change these again, even if they are back at their baseline.

    def restore(self, edited_numbers: Sequence[Edit], *, trains_on: bool) -> Report | None:
        """Layers, weights, optimizers, the position in the data, attributes, the other parts, edits, generators."""
        saved = self._saved
        self._saved = None
        if saved is None:
            return None
        training = self.training
        layers = training.objects().restore(saved["generators"], only=lambda place: place.is_structure)
        caveats = self._weights.restore(must_fit=trains_on)
        of_optimizers = training.optimizers.restore(saved["optimizers"])
        changes = self._changes_of_size(saved) if trains_on else []
        if trains_on:
            caveats += of_optimizers + self._restore_position(saved["data"], changes)
        attributes = self._restore_attributes(saved["generators"], layers)
        if trains_on and not changes:
            attributes.lost.extend(training.data.lost())
        for key, part in training.parts.items():
            caveats += part.restore(saved[key]) if key in saved else []
        edits = self._start_anew(edited_numbers) + training.apply_edits(is_resized=bool(changes)) if trains_on else []
        self._restore_generators(saved)
        self._baseline.end_resume()
        self._baseline.scope.restores_attributes = True
        lost = [*attributes.lost, *attributes.homeless, *(line for line in attributes.left if line.endswith(NEW_TEXT))]
        missing = [line.partition(" ")[0] for line in lost]
        missing += self._hidden.missing(saved.get("hidden", {})) if trains_on else []
        return Report(caveats, attributes, missing, edits, is_resized=bool(changes))

    def end_first_step(self) -> None:
        if self._baseline.is_in_first_step:
            self.training.objects().end_first_step()
            self._hidden.end_first_step()

    def _moment(self, name: str, **inputs: Input) -> AbstractContextManager[None]:
        self._moments[name] = dict(self._saved["moments"].get(name, {})) if self._saved else {}
        device_generator = Input.one_way(self._capture_device, self._restore_device)
        return repeatable(self._moments[name], **inputs, device_generator=device_generator)

    def _changes_of_size(self, saved: StateTree) -> list[str]:
        ranks = self._ranks
        replicas = self.training.model.data_parallel_rank()[1]
        changes = ranks.combine(self.training.data.changes(saved["data"]), lambda each: max(each, key=len))
        if saved["ranks"] != ranks.size:
            return [f"the job had {counted(saved['ranks'], 'rank')} and has {ranks.size}", *changes]
        if saved["replicas"] != replicas and not changes:
            return [f"the number of data-parallel ranks was {saved['replicas']} and is {replicas}"]
        return changes

    def _restore_position(self, saved: Any, changes: list[str]) -> list[Caveat]:
        data = self.training.data
        if changes:
            text = ", ".join(changes)
            if "rank" in text or "batch size" in text:
                text += ", so the effective batch size has changed unless these offset each other"
            return [text, *data.reshard(saved)]
        # The way back rewinds the loaders, and with them what the repeated hooks have just set up there.
        objects = self.training.objects()
        held = objects.hold([place for place in objects.changes() if place.is_data and not objects.is_of_stream(place)])
        caveats = data.restore(saved)
        for place, backup in held:
            place.set(backup.by_value(place.get()))
        return caveats

    def _restore_attributes(self, saved: GeneratorStates, layers: Outcome) -> Outcome:
        objects = self.training.objects()
        stored = {place.key for place in objects.places_in(saved)} if "attributes" in saved else None
        loaded = set()
        for place, backup in self._set_by_load_hooks:
            is_cleared = place.get() is None or place.mark.matches(place.get())
            if is_cleared and stored is not None and place.key not in stored:
                objects.accept([place])  # A start hook has used up what a load hook left for it.
            else:
                place.set(backup.by_value(place.get()))
                loaded.add(place.key)
        self._set_by_load_hooks = []

        def is_wanted(place: Place) -> bool:
            return not (place.is_structure or place.key in loaded or self.training.data.is_foreign(place))

        rest = objects.restore(saved, only=is_wanted)
        return Outcome(*(list(dict.fromkeys(first + second)) for first, second in zip(layers, rest, strict=True)))

    def _start_anew(self, edited_numbers: Sequence[Edit]) -> list[Edit]:
        """An attribute that training has changed, and whose starting value the user has edited, gets that value."""
        edits = {edit.name: edit for edit in edited_numbers}
        changed = self.training.objects(with_self_saving=True).changes() if edits else []
        places = [place for place in changed if spelled(place.path) in edits and type(place.began_as) in (int, float)]
        for place in places:
            place.set(place.began_as)
        return [edits[spelled(place.path)] for place in places]

    def _restore_generators(self, saved: StateTree) -> None:
        self.training.objects().restore_generators(saved["generators"])
        self._restore_device(saved["device_generator"])
        share, replicas = self.training.model.data_parallel_rank()
        if (saved["ranks"], saved["replicas"]) != (self._ranks.size, replicas):
            # Each rank has loaded an old one's state. Those that see the same data must draw alike, and no others.
            reseed(f"{self._ranks.gather(torch.initial_seed())[0]} {self.training.step} {share}")

    def _capture_device(self) -> dict[str, torch.Tensor | None]:
        return {self.training.device.type: capture_device(self.training.device)}

    def _restore_device(self, saved: dict[str, torch.Tensor | None]) -> None:
        state = saved.get(self.training.device.type)
        if state is not None:
            restore_device(self.training.device, state)
