"""The Trainer's optimizers and schedulers through a resume, also where training has set them up anew."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypedDict

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.workarounds import counters_of
from lightning_preempt._log import listed, log
from lightning_preempt._patches import Patches
from lightning_preempt._state import optimizers, settings
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input, repeatable
from lightning_preempt._values.arrays import is_array
from lightning_preempt._values.generators import GeneratorStates
from lightning_preempt._values.objects import build, class_name


class SetupInputs(TypedDict, total=False):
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


class SavedOptimizers(TypedDict, total=False):
    """Which optimizers and schedulers the Trainer has. Their states are in Lightning's own checkpoint."""

    layout: OptimizerLayout  # Format 1 has nothing else.
    classes: list[str]
    schedulers: list[SavedScheduler]
    setup: SetupInputs | None
    # No part of an arrangement:
    dtypes: dict[str, torch.dtype]  # Of the parameters that are not in float32.
    start_effects: settings.Effects


class Optimizers:
    """Follows what the Trainer's optimizers are, and makes a relaunched Trainer's the same."""

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, script: Script, patches: Patches) -> None:
        self.description: dict[str, str] = {}
        self.start = settings.StartEffects()
        self._trainer = trainer
        self._strategy = strategy
        self._script = script
        self._setup: SetupInputs | None = None
        # During a resume:
        self._saved: SavedOptimizers = {}
        self._has_other_layers = False
        self._loaded: list[Optimizer] = []  # By Lightning.
        self._optimizer_states: list[StateTree] = []
        self._scheduler_states: list[StateTree] = []
        patches.wrap(trainer.strategy, "setup_optimizers", self._set_up)

    def describe(self) -> None:
        """The first description counts, since a load changes them."""
        self.description = self.description or settings.describe(self._strategy.optimizers())

    def arrangement(self) -> SavedOptimizers:
        return {
            "layout": self._strategy.optimizer_layout(),
            "classes": self._classes(),
            "schedulers": list(map(self._describe_scheduler, self._trainer.lr_scheduler_configs)),
            "setup": self._setup,
        }

    def capture(self) -> SavedOptimizers:
        parameters = self._strategy.parameters().items()
        dtypes = {name: each.dtype for name, each in parameters if each.dtype != torch.float32}
        return {**self.arrangement(), "dtypes": dtypes, "start_effects": self.start.effects}

    # A resume, in this order.

    def expect(self, saved: SavedOptimizers, *, has_other_layers: bool) -> None:
        self._saved = saved
        self._has_other_layers = has_other_layers

    def hand_to_lightning(self, checkpoint: StateTree) -> None:
        """Keeps the states for `restore`. Lightning gets them too if they fit."""
        saved = self._saved
        self._optimizer_states = checkpoint["optimizer_states"]
        self._scheduler_states = copy.deepcopy(checkpoint["lr_schedulers"])
        if self._has_other_layers or saved.get("setup") or saved.get("classes", self._classes()) != self._classes():
            checkpoint["optimizer_states"] = []
            checkpoint["lr_schedulers"] = []
            return
        self._strategy.arrange_optimizers(saved["layout"])
        self._loaded = list(self._trainer.optimizers)
        if not self._has_schedulers(saved):
            checkpoint["lr_schedulers"] = []
        if not self._trainer.strategy.lightning_restore_optimizer:
            for index, state in enumerate(self._optimizer_states):
                self._strategy.put_back_optimizer(index, state, is_loaded=False)
            return
        # On the CPU an optimizer takes the very tensors that it is given, and a repeated hook may change those.
        is_on_cpu = self._trainer.strategy.root_device.type == "cpu"
        is_exposed = is_on_cpu and self._script.has_hook("on_train_start", "on_train_epoch_start")
        checkpoint["optimizer_states"] = apply_to_collection(
            self._optimizer_states, torch.Tensor, lambda each: each.clone() if is_exposed and is_array(each) else each
        )

    def watching_start(self) -> AbstractContextManager[None]:
        return self.start.watching(self._trainer.optimizers, self._schedulers(), self._saved.get("start_effects", {}))

    def arrange(self, arrangement: SavedOptimizers) -> None:
        self._set_up_as(arrangement)
        self._strategy.arrange_optimizers(arrangement["layout"])

    def restore(self, saved: SavedOptimizers) -> list[Caveat]:
        caveats = self._restore_states(saved)
        self._saved = {}
        self._optimizer_states = []
        self._scheduler_states = []
        if "start_effects" not in saved:  # Then no edit can be told.
            self.start.edits = {}
        self.start.keep_edits(self._trainer.optimizers, self._schedulers())
        if self.start.edits and self._trainer.is_global_zero:
            edits = [f"{name} from {old} to {new}" for name, (old, new) in self.start.edits.items()]
            log.warning(f"on_train_start now changes {listed(edits)}, which it did not do before. That stands.")
        return caveats

    def _restore_states(self, saved: SavedOptimizers) -> list[Caveat]:
        if not self._match_optimizers(saved):
            return [f"the optimizers were {', '.join(saved['classes'])}, which we cannot make, so all start again"]
        self._strategy.arrange_optimizers(saved["layout"])
        caveats = []
        for index, (optimizer, state) in enumerate(zip(self._trainer.optimizers, self._optimizer_states, strict=False)):
            if "dtypes" in saved:
                optimizers.recast(state, saved["layout"][index], saved["dtypes"], self._strategy.parameters())
            is_loaded = any(optimizer is each for each in self._loaded)
            if not self._strategy.put_back_optimizer(index, state, is_loaded=is_loaded):
                caveats.append(f"{type(optimizer).__name__} has other parameters than it had, so it starts again")
        if "schedulers" in saved and not self._match_schedulers(saved):
            return [*caveats, "the checkpoint has other schedulers, which we cannot make, so these start again"]
        for scheduler, state in zip(self._schedulers(), self._scheduler_states, strict=False):
            scheduler.load_state_dict(state)
        return caveats

    def _classes(self) -> list[str]:
        return [class_name(type(each)) for each in self._strategy.optimizers()]

    def _describe_scheduler(self, config: Any) -> SavedScheduler:
        own = getattr(config.scheduler, "optimizer", None)
        return {
            "cls": class_name(type(config.scheduler)),
            "optimizer": next((at for at, each in enumerate(self._strategy.optimizers()) if each is own), None),
            "config": {field.name: getattr(config, field.name) for field in dataclasses.fields(config)[1:]},
        }

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _has_schedulers(self, saved: SavedOptimizers) -> bool:
        live = [class_name(type(each)) for each in self._schedulers()]
        return "schedulers" not in saved or [each["cls"] for each in saved["schedulers"]] == live

    def _set_up(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        if self._script.baseline.after_start:
            self._setup = {"number": self._count_of_setups() + 1}
            with self._repeatable(self._setup):
                set_up(trainer)
        else:
            set_up(trainer)
        if trainer.optimizers:  # DeepSpeed makes its own later.
            self._script.state()  # Marks the new optimizers.
        self.describe()

    def _set_up_as(self, saved: SavedOptimizers) -> None:
        """Calls `configure_optimizers()` as training last did, unless a repeated hook just has."""
        inputs = saved.get("setup")
        if inputs and inputs["number"] != self._count_of_setups():
            with self._repeatable(inputs):
                self._trainer.strategy.setup_optimizers(self._trainer)
        self._setup = inputs

    def _count_of_setups(self) -> int:
        return self._setup["number"] if self._setup else 0

    def _repeatable(self, inputs: SetupInputs) -> AbstractContextManager[None]:
        objects = self._script.state()
        modes = ModuleState(self._trainer.lightning_module, lambda: False)

        @contextmanager
        def in_modes(earlier: SavedModule) -> Iterator[None]:
            now = modes.capture()
            modes.restore(earlier)
            yield
            modes.restore(now)

        return repeatable(
            inputs,
            **counters_of(self._trainer),
            generators=Input(objects.capture, objects.rewound),
            model=Input(modes.capture, in_modes),
        )

    def _match_optimizers(self, saved: SavedOptimizers) -> bool:
        """A hook may have put in an optimizer by itself. One of torch's own can be made without that hook."""
        self._set_up_as(saved)
        if saved.get("classes", self._classes()) == self._classes():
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
        trainer = self._trainer
        live = self._strategy.optimizers()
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
