"""The Trainer's optimizers and schedulers through a resume, also where training has set them up anew."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypedDict

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.objects import build, class_name
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.workarounds import in_epoch
from lightning_preempt._patches import Patches
from lightning_preempt._state import optimizers, settings
from lightning_preempt._state.generators import GeneratorStates
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat


class SetupInputs(TypedDict):
    """What `configure_optimizers()` could read when training last had it called."""

    number: int  # Counts those calls.
    epoch: int
    step: int
    generators: GeneratorStates
    model: SavedModule


class SavedScheduler(TypedDict):
    """One scheduler, without its state."""

    cls: str
    optimizer: int | None
    config: dict[str, Any]


class SavedOptimizers(TypedDict):
    """Which optimizers and schedulers the Trainer has. Their states are in Lightning's own checkpoint."""

    classes: list[str]
    schedulers: list[SavedScheduler]
    setup: SetupInputs | None


class Optimizers:
    """Follows what the Trainer's optimizers are, and makes a relaunched Trainer's the same."""

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, script: Script, patches: Patches) -> None:
        self._trainer, self._strategy, self._script = trainer, strategy, script
        self.description: dict[str, str] = {}  # As the script configured them.
        self.start = settings.StartEffects()
        self._setup: SetupInputs | None = None
        self._loaded: list[Optimizer] = []
        self._states: tuple[list[StateTree], list[StateTree]] = [], []
        patches.wrap(trainer.strategy, "setup_optimizers", self._set_up)

    def capture(self) -> SavedOptimizers:
        live = self._strategy.optimizers()
        schedulers: list[SavedScheduler] = [
            {
                "cls": class_name(type(config.scheduler)),
                "optimizer": next(
                    (at for at, each in enumerate(live) if each is getattr(config.scheduler, "optimizer", None)), None
                ),
                "config": {field.name: getattr(config, field.name) for field in dataclasses.fields(config)[1:]},
            }
            for config in self._trainer.lr_scheduler_configs
        ]
        return {"classes": [class_name(type(each)) for each in live], "schedulers": schedulers, "setup": self._setup}

    def describe(self) -> None:
        """Call before anything is loaded into them."""
        self.description = self.description or settings.describe(self._strategy.optimizers())

    def watching_start(self, earlier: settings.Effects) -> AbstractContextManager[None]:
        return self.start.watching(self._trainer.optimizers, self._schedulers(), earlier)

    def hand_to_lightning(
        self, checkpoint: StateTree, saved: SavedOptimizers | None, layout: OptimizerLayout | None
    ) -> None:
        """Keeps the states for `finish`. Lightning gets them too if they fit, which needs a `layout`."""
        self._states = checkpoint["optimizer_states"], copy.deepcopy(checkpoint["lr_schedulers"])
        has_same_optimizers = not saved or (not saved["setup"] and saved["classes"] == self.capture()["classes"])
        if layout is None or not has_same_optimizers:
            checkpoint["optimizer_states"] = checkpoint["lr_schedulers"] = []
            return
        self._strategy.arrange_optimizers(layout)
        self._loaded = list(self._trainer.optimizers)
        if saved and not self._has_schedulers(saved):
            checkpoint["lr_schedulers"] = []
        if not self._trainer.strategy.lightning_restore_optimizer:
            for index, state in enumerate(self._states[0]):
                self._strategy.put_back_optimizer(index, state, is_loaded=False)
            return
        # On the CPU an optimizer takes the very tensors that it is given, and a repeated hook may change those.
        is_exposed = self._trainer.strategy.root_device.type == "cpu" and self._script.has_hook(
            "on_train_start", "on_train_epoch_start"
        )
        checkpoint["optimizer_states"] = apply_to_collection(
            self._states[0], torch.Tensor, torch.clone if is_exposed else lambda tensor: tensor
        )

    def set_up_as(self, saved: SavedOptimizers) -> None:
        """Calls `configure_optimizers()` as training last did, unless a repeated hook just has."""
        inputs, trainer = saved["setup"], self._trainer
        if inputs and inputs["number"] != (self._setup["number"] if self._setup else 0):
            modes = ModuleState(trainer.lightning_module, lambda: False)
            now = modes.capture()
            with in_epoch(trainer, inputs["epoch"], inputs["step"]), self._script.state().rewound(inputs["generators"]):
                modes.restore(inputs["model"])
                trainer.strategy.setup_optimizers(trainer)
            modes.restore(now)
        self._setup = inputs

    def finish(
        self, saved: SavedOptimizers | None, layout: OptimizerLayout, dtypes: Mapping[str, torch.dtype] | None
    ) -> list[Caveat]:
        (optimizer_states, scheduler_states), self._states = self._states, ([], [])
        if saved and not self._match_optimizers(saved):
            return [f"the optimizers were {', '.join(saved['classes'])}, which we cannot make, so all start again"]
        self._strategy.arrange_optimizers(layout)
        caveats = []
        for index, (optimizer, state) in enumerate(zip(self._trainer.optimizers, optimizer_states, strict=False)):
            if dtypes is not None:
                optimizers.recast(state, layout[index], dtypes, self._strategy.parameters())
            is_loaded = any(optimizer is each for each in self._loaded)
            if not self._strategy.put_back_optimizer(index, state, is_loaded=is_loaded):
                caveats.append(f"{type(optimizer).__name__} has other parameters than it had, so it starts again")
        if saved and not self._match_schedulers(saved):
            return [*caveats, "the checkpoint has other schedulers, which we cannot make, so these start again"]
        for scheduler, state in zip(self._schedulers(), scheduler_states, strict=False):
            scheduler.load_state_dict(state)
        return caveats

    def keep_changes(self, changes: settings.Effects) -> None:
        self.start.apply(changes, self._trainer.optimizers, self._schedulers())

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _has_schedulers(self, saved: SavedOptimizers) -> bool:
        return [each["cls"] for each in saved["schedulers"]] == [class_name(type(each)) for each in self._schedulers()]

    def _set_up(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        if self._script.search.after_start:
            self._setup = {
                "number": 1 + (self._setup["number"] if self._setup else 0),
                "epoch": trainer.current_epoch,
                "step": trainer.global_step,
                "generators": self._script.state().capture(),
                "model": ModuleState(trainer.lightning_module, lambda: False).capture(),
            }
        set_up(trainer)
        if trainer.optimizers:  # DeepSpeed makes its own later.
            self._script.state()  # Marks the new optimizers.
        self.describe()

    def _match_optimizers(self, saved: SavedOptimizers) -> bool:
        """A hook may have put in an optimizer by itself. One of torch's own can be made without that hook."""
        self.set_up_as(saved)
        if saved["classes"] == self.capture()["classes"]:
            return True
        kinds: list[Any] = list(map(self._script.classes().find, saved["classes"]))
        live = dict(enumerate(self._trainer.optimizers))
        kept = [live[index] if type(live.get(index)) is kind else None for index, kind in enumerate(kinds)]
        if not all(
            each or (kind and kind.__module__.startswith("torch.optim."))
            for each, kind in zip(kept, kinds, strict=True)
        ):
            return False
        self._trainer.optimizers = [each or kind([torch.empty(0)]) for each, kind in zip(kept, kinds, strict=True)]
        return True

    def _match_schedulers(self, saved: SavedOptimizers) -> bool:
        """Likewise, for a scheduler whose state_dict holds all that it is."""
        trainer, live = self._trainer, self._strategy.optimizers()
        if not self._has_schedulers(saved):
            kinds: list[Any] = [self._script.classes().find(each["cls"]) for each in saved["schedulers"]]
            if not all(getattr(kind, "state_dict", None) is LRScheduler.state_dict for kind in kinds):
                return False
            config = import_from(trainer, "utilities.types").LRSchedulerConfig
            trainer.strategy.lr_scheduler_configs = [
                config(build(kind, None, {}), **each["config"])
                for kind, each in zip(kinds, saved["schedulers"], strict=True)
            ]
        for scheduler, each in zip(self._schedulers(), saved["schedulers"], strict=True):
            if each["optimizer"] is not None:
                scheduler.optimizer = live[each["optimizer"]]
            elif any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in live):
                # Its own optimizer was replaced, so it no longer has any effect.
                groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
                scheduler.optimizer = build(Optimizer, None, {"param_groups": groups})
        return True
