"""A fit, as a session sees it."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightning_preempt._artifacts.source import ArtifactSource
from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._lightning import choices, metrics, workarounds
from lightning_preempt._lightning.artifacts import find_sources
from lightning_preempt._lightning.data import DataState
from lightning_preempt._lightning.optimizers import Optimizers
from lightning_preempt._lightning.progress import LoopProgress
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.side_effects import has_save_hooks, without_side_effects
from lightning_preempt._lightning.steps import StepRecorder
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.tracker_runs import runs_in_use
from lightning_preempt._lightning.trainer_settings import TrainerSettings
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import Hooks, Outline, Training
from lightning_preempt._settings import Settings
from lightning_preempt._state import weights
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.ddp import DdpState
from lightning_preempt._state.description import describe_values
from lightning_preempt._state.module import ModuleState
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._values.objects import ScriptClasses
from lightning_preempt._values.types import Kind, kind_of

_PLAIN_SETTINGS = ("gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches", "precision")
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
        self.module = trainer.lightning_module
        self.device = trainer.strategy.root_device
        self.baseline = self._script.baseline
        self.model = strategy
        self.progress = LoopProgress(trainer, patches)
        self.data = DataState(trainer, self._script, self.progress, patches)
        self.optimizers = Optimizers(trainer, strategy, self._script, patches)
        self.trainer_settings = TrainerSettings(trainer)
        self.recorder = StepRecorder(trainer, strategy, settings.exclude_state, patches)
        parts: dict[str, StatePart[Any]] = {
            "trainer": self.trainer_settings,
            "ddp": DdpState(lambda: trainer.strategy.model, trainer.world_size),
            "model": ModuleState(self.module, self._has_gradients),
        }
        self.parts = {**parts, **strategy.parts(), "progress": self.progress}

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    def outline(self) -> Outline:
        trainer = self._trainer
        hyperparameters = dict(describe_values(trainer.lightning_module.hparams, ""))
        hyperparameters.update(describe_values(getattr(trainer.datamodule, "hparams", {}), "datamodule"))
        seconds = next((timer._duration for timer in workarounds.callbacks_of_kind(trainer, "Timer")), None)
        limits = (trainer.max_epochs, trainer.max_steps, seconds)
        return Outline(
            hyperparameters,
            settings=list(self._plain_settings()),
            data=self.data.describe_source(),
            limits=[math.inf if limit is None or limit == -1 else limit for limit in limits],
            is_strict=trainer.lightning_module.strict_loading,
        )

    def objects(self, *, with_self_saving: bool = False) -> ObjectState:
        return self._script.state(with_lightnings=True) if with_self_saving else self.data.objects()

    def classes(self) -> ScriptClasses:
        return self._script.classes()

    def checkpoint(self) -> StateTree:
        with without_side_effects(self._trainer, self.model, self._script):
            return self.model.local_state(self._ranks)

    def accept(self, checkpoint: StateTree, *, is_warm_start: bool) -> None:
        strategy = self.model
        strategy.accept_local_state(checkpoint, self._patches)
        if KEY not in checkpoint:
            return
        strategy.check_resizable(checkpoint, self._ranks.size)
        self.progress.expect(checkpoint, is_warm_start=is_warm_start)
        ours = checkpoint[KEY]
        self.data.expect(ours["data"])
        self.optimizers.expect(ours["optimizers"], has_other_layers=bool(ours["restructured"]))
        if ours["restructured"]:
            self.progress.until_arrival.wrap(self._trainer.strategy, "load_model_state_dict", self._load_what_fits)
        is_resized = (ours["ranks"], ours["replicas"]) != (self._ranks.size, strategy.data_parallel_rank()[1])
        if is_resized and strategy.shards_gradients:
            ours["model"]["gradients"] = {}
            self._caveats.append(_OF_OLD_SHARDS)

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
        return find_sources(self._trainer, self._patches)

    def tracker_runs(self) -> dict[str, str]:
        return runs_in_use(self._trainer, self.settings)

    def choices(self) -> dict[str, str]:
        return {**self._arguments, **choices.code_and_workers(self._trainer)}

    def edits(self) -> list[str]:
        return list(self.optimizers.start.edits)

    def caveats(self) -> list[Caveat]:
        by_clock = ["validation is due by the clock"] if workarounds.validates_by_clock(self._trainer) else []
        return self._caveats + by_clock

    def log_metrics(self, values: Mapping[str, float]) -> None:
        metrics.send_to_loggers(self._trainer, values)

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

    def _plain_settings(self) -> Iterator[tuple[str, str]]:
        trainer = self._trainer
        namespaces = [vars(each) for each in (*self.module.modules(), trainer.datamodule) if each is not None]
        namespaces.append({name: getattr(trainer, name) for name in _PLAIN_SETTINGS})
        with suppress(TypeError, ValueError):  # A script that builds a module for each fold often closes over its rate.
            closure = inspect.getclosurevars(trainer.lightning_module.configure_optimizers)
            namespaces += [dict(closure.nonlocals), dict(closure.globals)]
        for namespace in namespaces:
            for name, value in namespace.items():
                is_plain = kind_of(value) is Kind.ATOM or (type(value) is dict and len(value) < 64)
                if is_plain and name[0] != "_" and name != "training":
                    yield from describe_values(value, name)
