"""All of a fit's data: how its loaders were made, and where they stand."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypedDict

from torch.utils.data import DataLoader

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree
from lightning_preempt._lightning.combined_loader import EpochPosition, TrackedLoaders, named_loaders
from lightning_preempt._lightning.progress import LoopProgress
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.workarounds import counters_of, given_loaders
from lightning_preempt._patches import Patches
from lightning_preempt._session.training import BoundaryKind
from lightning_preempt._state import format_1, splits
from lightning_preempt._state.attributes.places import Place
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.description import Description, describe_data
from lightning_preempt._state.loaders.positions import IdleLoader, LoaderPosition, LoaderShape
from lightning_preempt._state.loaders.streams import ReplayedPosition, StatefulPosition
from lightning_preempt._state.loaders.tracker import LoaderTracker
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input, repeatable
from lightning_preempt._values.generators import GeneratorStates
from lightning_preempt._values.types import Kind, kind_of

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop


class LoaderInputs(TypedDict, total=False):
    """What `train_dataloader()` or `val_dataloader()` could read when it was last called."""

    epoch: int
    step: int
    generators: GeneratorStates
    datamodule: StateTree | None  # Only in format 1.
    last_made: float  # The epoch that Lightning counts reloads from.
    made: Description  # Of the data that the call gave.
    rows: dict[str, list[int]]  # Digests of a few of its samples.


class SavedData(TypedDict):
    """What `DataState` stores."""

    train_recipe: LoaderInputs | None
    val_recipe: LoaderInputs | None
    shape: LoaderShape
    position: EpochPosition | None  # `None` between two epochs.
    parked: list[IdleLoader]  # The loaders that are between two passes.
    val_batches_seen: dict[int, int]


class _LoaderSetup:
    """Watches a loop make its loaders, so that a resume can have them made from the same inputs."""

    def __init__(self, trainer: Trainer, script: Script, loop: "_FitLoop | _EvaluationLoop", stage: str) -> None:
        self.inputs: LoaderInputs | None = None
        self.awaiting_resume = False  # Then the loaders are made from `inputs`, once.
        self._trainer = trainer
        self._loop = loop
        self._stage = stage
        self._script = script
        self.made: Description = {}  # In this attempt.
        self.lost: list[str] = []  # The attributes that a resume had to make them without.
        self.split_otherwise: list[str] = []  # Than for the checkpoint.
        self._rows: dict[str, list[int]] = {}
        self._repeated: object = None

    def set_up(self, set_up: Callable[[], None]) -> bool:
        """Stands in for the loop's `setup_data`, and tells whether it made new loaders."""
        loop = self._loop
        last_made = f"_last_{self._stage}_dl_reload_epoch"
        if self._stage == "val" and not (self._trainer.limit_val_batches and loop._data_source.is_defined()):
            if not self.awaiting_resume:
                set_up()  # There is nothing to make, however often Lightning asks.
            return False
        if self.awaiting_resume:
            if not self.inputs or (loop._combined_loader is not None and loop._combined_loader is self._repeated):
                return False
            with self._repeatable(self.inputs):
                self._make(set_up)
            setattr(loop, last_made, self.inputs["last_made"])
            self._repeated = loop._combined_loader
            return True
        inputs: LoaderInputs = {}
        if loop._combined_loader is not None:
            if self.inputs is None:
                # A hook before ours has made the loaders, by asking for `estimated_stepping_batches`. To make them
                # a second time is a repeat, and must leave no trace.
                with self._repeatable(inputs):
                    pass
            elif not getattr(loop, f"_should_reload_{self._stage}_dl"):
                return False
        with self._repeatable(inputs):
            self._make(set_up)
        self.inputs = {**inputs, "last_made": getattr(loop, last_made), "made": self.made, "rows": self._rows}
        return True

    def describe(self) -> None:
        """Call once the loaders are made, and before anything is read from them."""
        loaders = named_loaders(self._stage, self._loop._combined_loader)
        self.made = describe_data(
            loaders, self._script.scope, by_content=self._trainer.current_epoch == 0 or not self._is_reloaded
        )
        datasets = (
            {} if self._is_reloaded else {f"{n}.dataset": getattr(each, "dataset", None) for n, each in loaders.items()}
        )
        self._rows = splits.sample_rows(datasets, self._script.scope)
        if self.awaiting_resume and self.inputs:
            self.split_otherwise = splits.split_otherwise(self.inputs.get("rows", {}), datasets, self._script.scope)
            self.inputs = {**self.inputs, "made": self.made, "rows": self._rows}  # An edit is told once.

    @property
    def _is_reloaded(self) -> bool:
        return bool(self._trainer.reload_dataloaders_every_n_epochs)

    def _repeatable(self, inputs: LoaderInputs) -> AbstractContextManager[None]:
        objects = self._script.state()
        rewound = partial(objects.rewound, lost=self.lost)
        return repeatable(
            inputs,
            datamodule=Input(lambda: None, partial(format_1.datamodule_rewound, self._trainer.datamodule)),
            **counters_of(self._trainer),
            generators=Input(objects.capture if self._is_reloaded else objects.capture_generators, rewound),
        )

    def _make(self, set_up: Callable[[], None]) -> None:
        """A resume makes the loaders again, and with them the datasets and constants that the call leaves behind."""
        objects = self._script.state()
        before = {place.key: id(place.get()) for place in objects.changes()}
        self._loop._combined_loader = None
        set_up()
        loaders = named_loaders(self._stage, self._loop._combined_loader)
        for place in self._script.state(loaders).changes():
            if place.path[0] in loaders or place.is_structure or before.get(place.key) == id(place.get()):
                continue
            is_constant = not self._is_reloaded and place.key not in before
            if is_constant or kind_of(place.get()) in (Kind.OBJECT, Kind.HANDLE):
                objects.accept([place])
            else:
                place.mark.has_changed = True


class DataState:
    """Follows the training and validation loaders of one fit, captures where they stand, and takes them back there."""

    def __init__(self, trainer: Trainer, script: Script, progress: LoopProgress, patches: Patches) -> None:
        self._progress = progress
        self._shape: LoaderShape = {}  # Of the training loaders, as they were made.
        self._saved: SavedData | None = None  # From `expect` to `unpause`.
        self._description_then: Description = {}
        self._trainer = trainer
        self._script = script
        self._fit_loop = trainer.fit_loop
        self._val_loop = trainer.fit_loop.epoch_loop.val_loop
        self._train = _LoaderSetup(trainer, script, self._fit_loop, "train")
        self._val = _LoaderSetup(trainer, script, self._val_loop, "val")
        self._tracked: TrackedLoaders | None = None
        self._val_trackers: list[LoaderTracker] = []
        self._train_patches = patches.enter_context(Patches())
        self._val_patches = patches.enter_context(Patches())
        patches.wrap(self._fit_loop, "setup_data", self._set_up_training)
        patches.wrap(self._val_loop, "setup_data", self._set_up_validation)

    def objects(self) -> ObjectState:
        """The state of the loaders, and of the script's other objects."""
        training = named_loaders("train", self._fit_loop._combined_loader)
        positions = zip(training, self._tracked.positions if self._tracked is not None else (), strict=False)
        streams = {
            name: isinstance(each, StatefulPosition) for name, each in positions if isinstance(each, ReplayedPosition)
        }
        return self._script.state({**training, **named_loaders("val", self._val_loop._combined_loader)}, streams)

    @property
    def description(self) -> Description:
        """Of the training data, as this attempt made it."""
        return self._train.made

    def describe_source(self) -> Description:
        """Of the loaders that were passed to `fit`, if any were. They are known before the checkpoint is chosen."""
        loaders = {name: each for name, each in given_loaders(self._trainer).items() if name.startswith("train")}
        return describe_data(loaders, self._script.scope, by_content=True)

    def roots(self) -> dict[str, object]:
        trainer = self._trainer
        return {**given_loaders(trainer), "datamodule": trainer.datamodule, "module": trainer.lightning_module}

    def split_otherwise(self) -> list[str]:
        return self._train.split_otherwise

    def description_in(self, saved: SavedData) -> Description:
        return (saved["train_recipe"] or {}).get("made", {})

    def capture(self) -> SavedData:
        within_epoch = self._progress.boundary is not BoundaryKind.END
        return {
            "train_recipe": self._train.inputs,
            "val_recipe": self._val.inputs,
            "shape": self._shape,
            "position": self._training().position() if within_epoch else None,
            "parked": [idle.capture_idle() for idle in self._idle(within_epoch)],
            "val_batches_seen": dict(self._val_loop._seen_batches_per_dataloader),
        }

    # A resume, in this order.

    def expect(self, saved: SavedData) -> None:
        """From here to `unpause`, loaders are made as they were, and load nothing."""
        self._saved = saved
        self._description_then = self.description_in(saved)
        self._train.inputs = saved["train_recipe"]
        self._val.inputs = saved["val_recipe"]
        self._set_awaiting(True)

    @contextmanager
    def lent_to_finder(self) -> Iterator[None]:
        """A finder trains on loaders of its own."""
        if self._saved:
            self._set_awaiting(False)
            self._fit_loop._combined_loader = None
        yield
        if self._saved:
            self.expect(self._saved)

    def unpause(self) -> None:
        if self._saved:
            self._val_loop.setup_data()
            self._set_awaiting(False)
            self._val_loop._seen_batches_per_dataloader.update(self._saved["val_batches_seen"])
            self._saved = None

    def is_foreign(self, place: Place) -> bool:
        name = f"the length of {place.path[0]}.dataset"
        return place.is_data and self._description_then.get(name) != self.description.get(name)

    def changes(self, saved: SavedData) -> list[str]:
        before = saved["shape"]
        changed = [name for name, now in self._shape.items() if before.get(name, now) != now]
        return [f"the {name} was {before[name]} and is {self._shape[name]}" for name in changed]

    def restore(self, saved: SavedData) -> list[Caveat]:
        for idle, state in zip(self._idle(saved["position"] is not None), saved["parked"], strict=False):
            idle.restore_idle(state)  # type: ignore[arg-type]  # Each gets what it captured.
        if saved["position"]:
            starts = (each["start"].get("datamodule") for each in saved["position"]["leaves"])
            with format_1.datamodule_rewound(self._trainer.datamodule, next(filter(None, starts), None)):
                self._training().resume(saved["position"])
        return [caveat for position in self._training().positions for caveat in position.caveats]

    def reshard(self, saved: SavedData) -> list[Caveat]:
        return self._progress.move_to(self._training().reshard(saved["position"]) if saved["position"] else None)

    def lost(self) -> list[str]:
        return (
            [name for position in self._training().positions for name in position.lost]
            + self._train.lost
            + self._val.lost
        )

    def _set_awaiting(self, is_awaiting: bool) -> None:
        self._train.awaiting_resume = is_awaiting
        self._val.awaiting_resume = is_awaiting
        if self._tracked is not None and not is_awaiting:
            self._tracked.set_paused(False)

    def _training(self) -> TrackedLoaders:
        assert self._tracked is not None
        return self._tracked

    def _idle(self, within_epoch: bool) -> list[LoaderPosition | LoaderTracker]:
        return [*([] if within_epoch else self._training().positions), *self._val_trackers]

    def _set_up_training(self, set_up: Callable[[], None]) -> None:
        """Lightning makes the loaders and starts on them in one call. We step in at the one method in between."""
        before = self._tracked
        patches = Patches()

        def track(load_states: Callable[[], None]) -> None:
            load_states()
            self._train_patches.close()
            self._train.describe()
            assert self._fit_loop._combined_loader is not None
            self._tracked = TrackedLoaders(
                self._fit_loop._combined_loader,
                self._script.baseline,
                counters_of(self._trainer)["step"],
                self._train_patches,
            )
            self._shape = self._tracked.shape()
            self._tracked.set_paused(self._train.awaiting_resume)
            self._tracked.replace_loaders(patches)

        def set_up_tracked() -> None:
            with patches:
                patches.wrap(self._fit_loop, "_load_combined_loader_states", track)
                set_up()

        self._train.set_up(set_up_tracked)
        if self._tracked is not before:
            self._training().feed(self._fit_loop._data_fetcher)

    def _set_up_validation(self, set_up: Callable[[], None]) -> None:
        if not self._val.set_up(set_up) or self._val_loop._combined_loader is None:
            return
        loaders = named_loaders("val", self._val_loop._combined_loader)
        with_workers = {
            name: each for name, each in loaders.items() if isinstance(each, DataLoader) and each.num_workers
        }
        if list(map(id, with_workers.values())) != [id(tracker.loader) for tracker in self._val_trackers]:
            self._val_patches.close()
            self._val_trackers = [
                LoaderTracker(loader, name, self._script.baseline, self._val_patches, always=True)
                for name, loader in with_workers.items()
            ]
