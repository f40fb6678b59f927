"""All of a fit's data: how its loaders were made, and where they stand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, TypedDict

from torch.utils.data import DataLoader

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree
from lightning_preempt._lightning.combined_loader import EpochPosition, TrackedLoaders
from lightning_preempt._lightning.workarounds import in_epoch
from lightning_preempt._patches import Patches
from lightning_preempt._state.generators import Generators, GeneratorStates
from lightning_preempt._state.loaders.datamodule import DataModuleState
from lightning_preempt._state.loaders.positions import IdleLoader, LoaderPosition, LoaderShape
from lightning_preempt._state.loaders.tracker import LoaderTracker
from lightning_preempt._state.part import Caveat

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop


class LoaderInputs(TypedDict, total=False):
    """What `train_dataloader()` or `val_dataloader()` could read when it was last called."""

    epoch: int
    generators: GeneratorStates
    datamodule: StateTree | None
    last_made: float  # The epoch that Lightning counts reloads from.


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

    def __init__(self, trainer: Trainer, loop: "_FitLoop | _EvaluationLoop", stage: str) -> None:
        self.inputs: LoaderInputs | None = None
        self.awaiting_resume = False  # Then the loaders are made from `inputs`, once.
        self._trainer, self._loop, self._stage = trainer, loop, stage
        self._datamodule = DataModuleState(trainer.datamodule)
        self._repeated: object = None

    def set_up(self, set_up: Callable[[], None]) -> bool:
        """Stands in for the loop's `setup_data`, and tells whether it made new loaders."""
        loop, last_made = self._loop, f"_last_{self._stage}_dl_reload_epoch"
        if not self.awaiting_resume:
            # A hook that ran before ours may have made the loaders, by asking for `estimated_stepping_batches`.
            is_unseen = self.inputs is None and loop._combined_loader is not None
            if is_unseen or loop._combined_loader is None or getattr(loop, f"_should_reload_{self._stage}_dl"):
                inputs, loop._combined_loader = self._capture_inputs(), None
                with self._rewound(inputs) if is_unseen else nullcontext():
                    set_up()
                self.inputs = {**inputs, "last_made": getattr(loop, last_made)}
                return True
        elif self.inputs and (loop._combined_loader is None or loop._combined_loader is not self._repeated):
            loop._combined_loader = None
            with self._rewound(self.inputs):
                set_up()
            setattr(loop, last_made, self.inputs["last_made"])
            self._repeated = loop._combined_loader
            return True
        return False

    def _capture_inputs(self) -> LoaderInputs:
        epoch = self._trainer.current_epoch
        return {"epoch": epoch, "generators": self._generators().capture(), "datamodule": self._datamodule.capture()}

    def _generators(self) -> Generators:
        return Generators(module=self._trainer.lightning_module, datamodule=self._trainer.datamodule)

    @contextmanager
    def _rewound(self, inputs: LoaderInputs) -> Iterator[None]:
        generators = self._generators()
        now = generators.capture()
        with self._datamodule.rewound(inputs["datamodule"]), in_epoch(self._trainer, inputs["epoch"]):
            generators.restore(inputs["generators"])
            yield
            generators.restore(now)


class DataState:
    """Follows the training and validation loaders of one fit, captures where they stand, and takes them back there."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._fit_loop, self._val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._train = _LoaderSetup(trainer, self._fit_loop, "train")
        self._val = _LoaderSetup(trainer, self._val_loop, "val")
        self._datamodule = DataModuleState(trainer.datamodule)
        self._tracked: TrackedLoaders | None = None
        self._val_trackers: list[LoaderTracker] = []
        self._train_patches, self._val_patches = patches.enter_context(Patches()), patches.enter_context(Patches())
        patches.wrap(self._fit_loop, "setup_data", self._set_up_training)
        patches.wrap(self._val_loop, "setup_data", self._set_up_validation)

    def loaders(self) -> list[object]:
        combined = (loop._combined_loader for loop in (self._fit_loop, self._val_loop))
        return [loader for each in combined if each is not None for loader in each.flattened]

    def capture(self, *, within_epoch: bool) -> SavedData:
        return {
            "train_recipe": self._train.inputs,
            "val_recipe": self._val.inputs,
            "shape": self._training().shape(),
            "position": self._training().position() if within_epoch else None,
            "parked": [idle.capture_idle() for idle in self._idle(within_epoch)],
            "val_batches_seen": dict(self._val_loop._seen_batches_per_dataloader),
        }

    def expect(self, saved: SavedData | None) -> None:
        """From here to `resume`, loaders are made as they were, and load nothing. `None` calls that off."""
        self._train.awaiting_resume = self._val.awaiting_resume = saved is not None
        if saved:
            self._train.inputs, self._val.inputs = saved["train_recipe"], saved["val_recipe"]
        elif self._tracked is not None:
            self._tracked.set_paused(False)

    def changes(self, saved: SavedData) -> list[str]:
        """What has changed so that the saved position no longer names the same samples."""
        before, now = saved["shape"], self._training().shape()
        changed = [name for name in now if before.get(name, now[name]) != now[name]]
        return [f"the {name} was {before[name]} and is {now[name]}" for name in changed]

    def resume(self, saved: SavedData) -> list[Caveat]:
        """Disturbs the generators."""
        self._unpause(saved)
        for idle, state in zip(self._idle(saved["position"] is not None), saved["parked"], strict=False):
            idle.restore_idle(state)  # type: ignore[arg-type]  # Each gets what it captured.
        if saved["position"]:
            self._training().resume(saved["position"])
        return [caveat for position in self._training().positions for caveat in position.caveats]

    def reshard(self, saved: SavedData) -> int | None:
        """In place of `resume`, where there are `changes`. See `TrackedLoaders.reshard`."""
        self._unpause(saved)
        return self._training().reshard(saved["position"]) if saved["position"] else None

    def _training(self) -> TrackedLoaders:
        assert self._tracked is not None
        return self._tracked

    def _unpause(self, saved: SavedData) -> None:
        self._val_loop.setup_data()
        self.expect(None)
        self._val_loop._seen_batches_per_dataloader.update(saved["val_batches_seen"])

    def _idle(self, within_epoch: bool) -> list[LoaderPosition | LoaderTracker]:
        return [*([] if within_epoch else self._training().positions), *self._val_trackers]

    def _set_up_training(self, set_up: Callable[[], None]) -> None:
        """Lightning makes the loaders and starts on them in one call. We step in at the one method in between."""
        before = self._tracked

        def track(load_states: Callable[[], None]) -> None:
            load_states()
            self._train_patches.close()
            assert self._fit_loop._combined_loader is not None
            self._tracked = TrackedLoaders(self._fit_loop._combined_loader, self._datamodule, self._train_patches)
            self._tracked.set_paused(self._train.awaiting_resume)
            self._tracked.replace_loaders(patches)

        with Patches() as patches:
            patches.wrap(self._fit_loop, "_load_combined_loader_states", track)
            self._train.set_up(set_up)
        if self._tracked is not before:
            self._training().feed(self._fit_loop._data_fetcher)

    def _set_up_validation(self, set_up: Callable[[], None]) -> None:
        if not self._val.set_up(set_up) or self._val_loop._combined_loader is None:
            return
        loaders = self._val_loop._combined_loader.flattened
        with_workers = [loader for loader in loaders if isinstance(loader, DataLoader) and loader.num_workers]
        if list(map(id, with_workers)) != [id(tracker.loader) for tracker in self._val_trackers]:
            self._val_patches.close()
            self._val_trackers = [LoaderTracker(loader, self._val_patches, always=True) for loader in with_workers]
