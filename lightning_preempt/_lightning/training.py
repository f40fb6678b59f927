"""A fit, as a session sees it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from lightning_preempt._artifacts.source import ArtifactSource
from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._lightning import choices, metrics, outline, workarounds
from lightning_preempt._lightning.artifacts import (
    find_sources,
    hyperparameters_of,
    refuse_syncing_secrets,
    warn_of_unsynced_models,
)
from lightning_preempt._lightning.data import DataState
from lightning_preempt._lightning.optimizers import Optimizers
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.progress import LoopProgress
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.side_effects import has_save_hooks, without_side_effects
from lightning_preempt._lightning.steps import FitRecorder
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.tracker_runs import runs_in_use
from lightning_preempt._lightning.trackers import trackers_of
from lightning_preempt._lightning.trainer_settings import TrainerSettings
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import BoundaryKind, Hooks, Outline, Resume, Training
from lightning_preempt._settings import Settings
from lightning_preempt._state import hyperparameters, weights
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.ddp import DdpState
from lightning_preempt._state.description import Edit
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._values.objects import ScriptClasses

_OF_OLD_SHARDS = (
    "gradients that waited for a step are lost, and any copy of the weights that the script keeps, such as an average, "
    "holds an old rank's shards unless you name it in exclude_state="
)


class Fit(Training):
    """Its patches on the Trainer last until `patches` closes."""

    model: StrategyAdapter
    optimizers: Optimizers
    data: DataState

    def __init__(
        self, trainer: Trainer, strategy: StrategyAdapter, settings: Settings, ranks: Ranks, patches: Patches
    ) -> None:
        self.settings = settings
        self._trainer = trainer
        self._ranks = ranks
        self._patches = patches
        self._script = Script(trainer, strategy, settings.exclude_state, settings.include_state)
        self._arguments = choices.trainer_arguments(trainer)
        self._caveats: list[Caveat] = []
        self._sources: dict[str, ArtifactSource] = {}
        self._earlier_modes: SavedModule | None = None
        self.module = trainer.lightning_module
        self.device = trainer.strategy.root_device
        self.baseline = self._script.baseline
        self.model = strategy
        self.progress = LoopProgress(trainer, patches, self._is_expected)
        self.data = DataState(trainer, self._script, self.progress, patches)
        self.optimizers = Optimizers(trainer, strategy, self._script, patches)
        self.trainer_settings = TrainerSettings(trainer)
        self.recorder = FitRecorder(trainer, strategy, settings.exclude_state, patches)
        self.modes = ModuleState(self.module, self._has_gradients)
        parts: dict[str, StatePart[Any]] = {
            "trainer": self.trainer_settings,
            "ddp": DdpState(lambda: trainer.strategy.model, trainer.world_size),
            "model": self.modes,
        }
        self.parts = {**parts, **strategy.parts(), "progress": self.progress}

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    def outline(self) -> Outline:
        numbers = outline.starting_numbers(self._script.roots())
        return outline.outline_of(self._trainer, self.data.describe_source(), numbers, self.settings.exclude_state)

    def objects(self, *, with_self_saving: bool = False) -> ObjectState:
        return self._script.state(with_lightnings=True) if with_self_saving else self.data.objects()

    def classes(self) -> ScriptClasses:
        return self._script.classes()

    def checkpoint(self) -> StateTree:
        with without_side_effects(self._trainer, self.model, self._script):
            checkpoint = self.model.local_state(self._ranks)
        hyperparameters.hide_secrets(checkpoint)
        workarounds.drop_annealing_functions(checkpoint)
        return checkpoint

    def accept(self, checkpoint: StateTree, resume: Resume) -> None:
        strategy = self.model
        strategy.accept_local_state(checkpoint, self._patches)
        if KEY not in checkpoint:
            return
        strategy.check_resizable(checkpoint, self._ranks.size)
        self.progress.expect(checkpoint, is_warm_start=resume.is_warm_start)
        hyperparameters.fill_in_secrets(checkpoint, hyperparameters_of(self._trainer))
        if self._ranks.rank == 0 and not resume.is_warm_start:
            warn_of_unsynced_models(self._trainer, checkpoint, self._sources)
        ours = checkpoint[KEY]
        self.data.expect(ours["data"])
        self.optimizers.expect(ours["optimizers"], resume, has_other_layers=bool(ours["restructured"]))
        self._earlier_modes = ours["model"] if resume.is_same_module else None
        if ours["restructured"]:
            self.progress.until_arrival.wrap(self._trainer.strategy, "load_model_state_dict", self._load_what_fits)
        is_resized = (ours["ranks"], ours["replicas"]) != (self._ranks.size, strategy.data_parallel_rank()[1])
        if is_resized and strategy.shards_gradients:
            ours["model"]["gradients"] = {}
            self._caveats.append(_OF_OLD_SHARDS)

    def note_setup(self) -> None:
        """The script has set the module up, and has yet to start training."""
        if self._earlier_modes:
            self.modes.adopt_setup(self._earlier_modes)
        else:
            self.modes.note_setup()

    def has_end_hook(self) -> bool:
        return self._script.has_hook("on_train_end")

    def hooks(self) -> Hooks:
        script = self._script
        loading = ("on_load_checkpoint", "load_state_dict", "_load_from_state_dict")
        return Hooks(
            may_disturb_training=has_save_hooks(script),
            may_edit_saved_weights=script.has_hook("on_save_checkpoint", "state_dict", with_lightnings=True),
            may_edit_loaded_weights=self.progress.is_resuming and script.has_hook(*loading, with_lightnings=True),
        )

    def templates(self) -> Templates | None:
        return self.model.templates()

    def artifact_sources(self) -> dict[str, ArtifactSource]:
        self._sources = find_sources(self._trainer, self.settings.sync_artifacts, self._patches)
        refuse_syncing_secrets(self._trainer, self.settings, self._sources)
        return self._sources

    def secrets(self) -> list[str]:
        return list(hyperparameters.secrets_in(hyperparameters_of(self._trainer)).values())

    def tracker_runs(self) -> dict[str, str]:
        return runs_in_use(self._trainer)

    def choices(self) -> dict[str, str]:
        return {**self._arguments, **choices.code_and_workers(self._trainer)}

    def apply_edits(self, *, is_resized: bool) -> list[Edit]:
        is_within_epoch = self.progress.boundary is not BoundaryKind.END
        is_resized |= self.progress.has_other_accumulation
        found = self.optimizers.apply_edits(is_within_epoch=is_within_epoch, is_resized=is_resized)
        return found + [Edit(*each) for each in self.modes.edits]

    def overshoot(self, *, knows_limits: bool) -> list[Edit]:
        return [] if knows_limits else outline.overshoot(self._trainer)

    def step_in(self, path: object) -> int | None:
        with suppress(Exception):  # Lightning will say what is wrong with it.
            # The user has handed this file to `fit`, for Lightning to load in the same way.
            return int(import_from(self._trainer, "core.saving").pl_load(path, map_location="cpu")["global_step"])
        return None

    def caveats(self) -> list[Caveat]:
        by_clock = ["validation is due by the clock"] if workarounds.validates_by_clock(self._trainer) else []
        return self._caveats + by_clock

    def log_metrics(self, values: Mapping[str, float]) -> None:
        metrics.send_to_loggers(self._trainer, values)

    def note_preemption(self) -> None:
        for _, tracker in trackers_of(self._trainer) if self._ranks.rank == 0 else ():
            tracker.note_preemption()

    def _is_expected(self, path: str) -> bool:
        return any(source.is_expected(path) for source in self._sources.values())

    def _has_gradients(self) -> bool:
        if self.model.is_accumulating():
            return self.model.saves_within_accumulation
        return not self._trainer.lightning_module.automatic_optimization

    def _load_what_fits(
        self, load: Callable[..., None], checkpoint: StateTree, *args: object, **kwargs: object
    ) -> None:
        """The model still has the layers that it began with. The others get their weights once they are made."""
        fitted = weights.fitted_to(self.model.state_dict(), checkpoint["state_dict"])
        load({**checkpoint, "state_dict": fitted}, *args, **kwargs)
