"""The Trainer's optimizers and schedulers through a resume, also where training has set them up anew."""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypedDict

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io.keys import StateTree
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.schedules import configs_by_name, schedulers_by_name, step_again, steps_by_counters
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._lightning.workarounds import callbacks_of_kind, counters_of
from lightning_preempt._log import listed
from lightning_preempt._patches import Patches
from lightning_preempt._session.training import Resume
from lightning_preempt._state import optimizers, settings
from lightning_preempt._state.code import describe_code, methods_of
from lightning_preempt._state.description import Description, Edit
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.optimizer_edits import EditedOptimizers
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.repeat import Input, repeatable
from lightning_preempt._state.setups import SavedSetup, Setup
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
    configured: SavedSetup


class Optimizers:
    """Follows what the Trainer's optimizers are, and makes a relaunched Trainer's the same."""

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, script: Script, patches: Patches) -> None:
        self._start = settings.StartEffects(lambda: (trainer.optimizers, self._schedulers()))
        self._configured: Setup | None = None
        self._trainer = trainer
        self._strategy = strategy
        self._script = script
        self._setup: SetupInputs | None = None
        # During a resume:
        self._saved: SavedOptimizers = {}
        self._resume = Resume()
        self._edited: EditedOptimizers | None = None
        self._has_other_layers = False
        self._loaded: list[Optimizer] = []  # By Lightning.
        self._optimizer_states: list[Any] = []
        self._scheduler_states: list[Any] = []
        patches.wrap(trainer.strategy, "setup_optimizers", self._set_up)

    @property
    def edits(self) -> list[Edit]:
        return self._edited.changes.edits if self._edited else []

    def note_setup(self) -> None:
        """Before training, the first counts, since a finder or a load changes them."""
        trainer = self._trainer
        if self._configured is None and trainer.optimizers:
            strategy = self._strategy
            self._configured = Setup(strategy.optimizers(), strategy.optimizer_layout(), schedulers_by_name(trainer))
            for name, config in configs_by_name(trainer).items():
                times = {f"{name}.{key}": str(getattr(config, key)) for key in ("interval", "frequency")}
                self._configured.description.update(times)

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
        configured = self._configured.saved() if self._configured else SavedSetup()
        return {**self.arrangement(), "dtypes": dtypes, "start_effects": self._start.effects, "configured": configured}

    # A resume, in this order.

    def expect(self, saved: SavedOptimizers, resume: Resume, *, has_other_layers: bool) -> None:
        self._saved = saved
        self._resume = resume
        self._has_other_layers = has_other_layers

    def hand_to_lightning(self, checkpoint: StateTree) -> None:
        """Keeps the states for `restore`. Lightning gets them too if they fit."""
        saved = self._saved
        self._optimizer_states = checkpoint["optimizer_states"]
        self._scheduler_states = copy.deepcopy(checkpoint["lr_schedulers"])
        if not saved.get("setup"):
            self._follow_script()
        is_other = saved.get("classes", self._classes()) != self._classes() or None in self._optimizer_states
        if self._has_other_layers or saved.get("setup") or is_other:
            checkpoint["optimizer_states"] = []
            checkpoint["lr_schedulers"] = []
            return
        self._strategy.arrange_optimizers(saved["layout"])
        self._loaded = list(self._trainer.optimizers)
        if not self._has_schedulers(saved) or None in self._scheduler_states:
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
        effects = self._saved.get("start_effects", {})
        return self._start.watching(effects, self._edited.changes.new_inputs(effects) if self._edited else {})

    def arrange(self, arrangement: SavedOptimizers) -> None:
        self._set_up_as(arrangement)
        layout = arrangement["layout"]
        self._strategy.arrange_optimizers(self._edited.layout(layout) if self._edited else layout)

    def restore(self, saved: SavedOptimizers) -> list[Caveat]:
        self._set_up_as(saved)
        self._follow_script()
        caveats = self._restore_states(saved)
        self._saved = {}
        self._optimizer_states = []
        self._scheduler_states = []
        if "start_effects" not in saved:  # Then no edit can be told.
            self._start.edits = {}
        return caveats

    def apply_edits(self, *, is_within_epoch: bool, is_resized: bool) -> list[Edit]:
        trainer = self._trainer

        def replay(name: str, count: int | None) -> None:
            config = configs_by_name(trainer).get(name)
            is_touched = self._edited is not None and self._edited.changes.touches(name)
            by_fraction = is_resized and is_touched and trainer.lightning_module.automatic_optimization
            if config and (count is None or by_fraction):
                count = steps_by_counters(trainer, config, is_within_epoch=is_within_epoch, by_fraction=by_fraction)
            step_again(trainer, schedulers_by_name(trainer)[name], config, count or 0)

        if self._edited:
            self._edited.apply(self._start, replay)
        self._start.keep_edits()
        by_hook = [Edit(f"{name} by on_train_start", *map(str, pair)) for name, pair in self._start.edits.items()]
        return [*self.edits, *(self._edited.applied if self._edited else ()), *by_hook]

    def _follow_script(self) -> None:
        """Once, when the optimizers have been made as for the checkpoint. It changes what there is to restore."""
        saved = self._saved
        now = self._configured
        if self._edited or now is None:
            return
        was = self._earlier_setup(now)
        schedulers = partial(schedulers_by_name, self._trainer)
        edited = EditedOptimizers(self._strategy, schedulers, was, now, is_edited=self._resume.is_edited)
        self._edited = edited
        self._optimizer_states = edited.optimizer_states(self._optimizer_states, saved["layout"])
        saved["layout"] = edited.layout(saved["layout"])
        if any(edited.changes.is_replaced(f"optimizers.{index}") for index in range(len(now.layout) + 1)):
            saved["classes"] = self._classes()
        if self._were_schedulers_configured(was, now):
            owners = [each["optimizer"] for each in saved.get("schedulers", ())]
            self._scheduler_states = edited.scheduler_states(self._scheduler_states, owners)
            if None in self._scheduler_states or not self._has_schedulers(saved):
                saved["schedulers"] = self.arrangement()["schedulers"]

    def _earlier_setup(self, now: Setup) -> SavedSetup:
        """Without what tells nothing of an edit."""
        saved = self._saved
        was = saved["configured"]
        described = was.get("settings", {})
        names = [name.rpartition(".")[2] for name in saved.get("classes", ())]
        if any(described.get(f"optimizers.{index}") != name for index, name in enumerate(names)):
            return {}  # A hook has put in other optimizers.
        # What a load hook has set, `configure_optimizers` may have read.
        module = self._trainer.lightning_module
        words = describe_code(methods_of(module, "configure_optimizers"), module).words
        loaded = [
            place for place in self._script.state().changes() if place.mark.has_changed and place.path[-1] in words
        ]
        if loaded and not self._resume.is_edited:
            return {}
        texts = {str(place.get()) for place in loaded if type(place.get()) is float}
        described = {name: text for name, text in described.items() if str(now.description.get(name)) not in texts}
        if "layout" not in was:
            return self._setup_of_older_format(described, now)
        if self._resume.is_same_module:  # Its training has frozen or added layers since.
            now.layout = was["layout"]
        return {"settings": described, "layout": was["layout"]}

    def _setup_of_older_format(self, described: Description, now: Setup) -> SavedSetup:
        """There, another scheduler may be training's doing, and only a parameter that is new shows as an edit."""
        if not self._resume.is_edited:
            has_finder = callbacks_of_kind(self._trainer, "LearningRateFinder") and "optimizers.0" not in described
            return {"settings": {} if has_finder else described}
        names = [each["cls"].rpartition(".")[2] for each in self._saved.get("schedulers", ())]
        classes = {name: text for name, text in now.description.items() if re.fullmatch(r"\w+\.\d+", name)}
        if "schedulers" in self._saved and "SWALR" not in names:
            classes = {name: text for name, text in classes.items() if name.startswith("optimizers")}
            classes.update({f"lr_schedulers.{index}": name for index, name in enumerate(names)})
        added = self._resume.added_parameters
        layout = [[[name for name in group if name not in added] for group in groups] for groups in now.layout]
        return {"settings": {**classes, **described}, "layout": layout}

    def _were_schedulers_configured(self, was: SavedSetup, now: Setup) -> bool:
        """Rather than put in by a hook, as SWA's is."""
        described = was.get("settings", {}) if "layout" in was else now.description
        configured = [text for name, text in described.items() if re.fullmatch(r"lr_schedulers\.\d+", name)]
        names = [each["cls"].rpartition(".")[2] for each in self._saved.get("schedulers", ())]
        return bool(was) and ("schedulers" not in self._saved or names == configured)

    def _restore_states(self, saved: SavedOptimizers) -> list[Caveat]:
        if not self._match_optimizers(saved):
            return self._refuse(saved["classes"])
        self._strategy.arrange_optimizers(saved["layout"])
        caveats = []
        for index, (optimizer, state) in enumerate(zip(self._trainer.optimizers, self._optimizer_states, strict=False)):
            if state is None:
                continue
            if "dtypes" in saved:
                optimizers.recast(state, saved["layout"][index], saved["dtypes"], self._strategy.parameters())
            is_loaded = any(optimizer is each for each in self._loaded)
            if not self._strategy.put_back_optimizer(index, state, is_loaded=is_loaded):
                caveats.append(f"{type(optimizer).__name__} has other parameters than it had, so it starts again")
        if "schedulers" in saved and not self._match_schedulers(saved):
            return self._refuse([each["cls"] for each in saved["schedulers"]])
        for scheduler, state in zip(self._schedulers(), self._scheduler_states, strict=False):
            if state is not None:
                scheduler.load_state_dict(state)
        return caveats

    def _refuse(self, classes: list[str]) -> list[Caveat]:
        if not self._script.baseline.after_start:
            return []  # Nothing is left to train.
        raise IncompatibleCheckpointError(
            f"Cannot resume: training had {listed(classes, separator=', ') or 'no scheduler'}, which this script's "
            "configure_optimizers does not give and we cannot make. If a hook put that in, do so in on_train_start too."
        )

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
            self._configured = None
        else:
            set_up(trainer)
        if trainer.optimizers:  # DeepSpeed makes its own later.
            self._script.state()  # Marks the new optimizers.
        self.note_setup()

    def _set_up_as(self, saved: SavedOptimizers) -> None:
        """Calls `configure_optimizers()` as training last did, unless a repeated hook just has."""
        inputs = saved.get("setup")
        if inputs and inputs["number"] != self._count_of_setups():
            self._configured = None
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
