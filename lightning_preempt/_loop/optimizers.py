"""A loop's optimizers and schedulers, and the gradients that wait for their next step."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import TypedDict

import torch

from lightning_preempt._io.keys import StateTree
from lightning_preempt._loop.contents import Contents
from lightning_preempt._loop.steps import StepCounter
from lightning_preempt._session.training import Resume
from lightning_preempt._state import optimizers, schedules
from lightning_preempt._state.description import Edit
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.optimizer_edits import EditedOptimizers
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.settings import StartEffects
from lightning_preempt._state.setups import SavedSetup, Setup

Schedules = tuple[list[list[StateTree]], list[StateTree]]  # Each optimizer's groups, and each scheduler's state.


class SavedOptimizers(TypedDict):
    """Beside their states."""

    layout: OptimizerLayout
    configured: SavedSetup
    dtypes: dict[str, torch.dtype]  # Of the parameters that are not in float32.
    owners: list[int | None]  # The optimizer of each scheduler.


class LoopOptimizers:
    """The optimizers and schedulers of `state`, as they stand when the block begins, and their way back."""

    def __init__(self, contents: Contents, counter: StepCounter) -> None:
        self._contents = contents
        self._counter = counter
        self.setup = Setup(contents.optimizers(), self.arrangement(), contents.schedulers)
        self._edited: EditedOptimizers | None = None
        self._states: list[StateTree | None] = []
        self._scheduler_states: list[StateTree | None] = []
        self._earlier_counts: list[int | None] = []

    @property
    def edits(self) -> list[Edit]:
        return self._edited.changes.edits if self._edited else []

    def arrangement(self) -> OptimizerLayout:
        return optimizers.layout_of(self._contents.module, self._contents.optimizers())

    def arrange(self, arrangement: OptimizerLayout) -> None:
        layout = self._edited.layout(arrangement) if self._edited else arrangement
        optimizers.apply_layout(self._contents.module, self._contents.optimizers(), layout)

    def schedules(self) -> Schedules:
        contents = self._contents
        groups = [[{**group, "params": []} for group in each.param_groups] for each in contents.optimizers()]
        return groups, [schedules.storable(each.state_dict()) for each in contents.schedulers.values()]

    def rewind(self, earlier: Schedules) -> None:
        """Until `restore`. After an edit, what was stored may not fit, and `restore` may load nothing over it."""
        if not self.edits and None not in (*self._states, *self._scheduler_states):
            self._load_settings(earlier[0])
            self._load_schedulers(earlier[1])

    def capture(self) -> SavedOptimizers:
        contents = self._contents
        live = list(enumerate(contents.optimizers()))
        return {
            "layout": self.arrangement(),
            "configured": self.setup.saved(),
            "dtypes": {name: each.dtype for name, each in contents.parameters().items() if each.dtype != torch.float32},
            "owners": [
                next((at for at, optimizer in live if schedules.is_of(each, optimizer)), None)
                for each in contents.schedulers.values()
            ],
        }

    def expect(self, checkpoint: StateTree, saved: SavedOptimizers, resume: Resume) -> None:
        contents = self._contents
        edited = EditedOptimizers(
            contents, lambda: contents.schedulers, saved["configured"], self.setup, is_edited=resume.is_edited
        )
        self._edited = edited
        self._states = edited.optimizer_states(checkpoint["optimizer_states"], saved["layout"])
        self._scheduler_states = edited.scheduler_states(checkpoint["lr_schedulers"], saved["owners"])
        self._earlier_counts = list(map(schedules.steps_in, checkpoint["lr_schedulers"]))
        self._load_schedulers(self._scheduler_states)
        self._load_settings([state["param_groups"] if state else [] for state in self._states])

    def restore(self, saved: SavedOptimizers) -> list[Caveat]:
        self.arrange(saved["layout"])
        caveats = []
        for optimizer, groups, state in zip(
            self._contents.optimizers(), self.arrangement(), self._states, strict=False
        ):
            if state is not None and not optimizers.fits(optimizer, state):
                caveats.append(f"{type(optimizer).__name__} has other parameters than it had, so it starts again")
            elif state is not None:
                optimizers.recast(state, groups, saved["dtypes"], self._contents.parameters())
                optimizers.load_local_state(optimizer, state)
                optimizers.put_back(optimizer, state)
            vars(optimizer)["_opt_called"] = True  # Or a scheduler that steps next would warn of a wrong order.
        self._load_schedulers(self._scheduler_states)
        self._states = []
        return caveats

    def apply_edits(self) -> list[Edit]:
        schedulers = self._contents.schedulers

        def step_again(name: str, count: int | None) -> None:
            """A scheduler of another class is taken to be stepped as often as the one that it replaces."""
            earlier = dict(zip(schedulers, self._earlier_counts, strict=False)).get(name)
            count = next(each for each in (count, earlier, self._counter.step) if each is not None)
            with suppress(TypeError):  # The script steps it with arguments, and will do so again.
                for _ in range(count):
                    schedulers[name].step()

        if not self._edited:
            return []
        self._edited.apply(StartEffects(lambda: (self._contents.optimizers(), [*schedulers.values()])), step_again)
        return [*self.edits, *self._edited.applied]

    def _load_settings(self, settings: list[list[StateTree]]) -> None:
        for optimizer, groups in zip(self._contents.optimizers(), settings, strict=False):
            for group, stored in zip(optimizer.param_groups, groups, strict=False):
                optimizers.put_back_settings(group, stored)

    def _load_schedulers(self, states: Sequence[StateTree | None]) -> None:
        for scheduler, state in zip(self._contents.schedulers.values(), states, strict=False):
            if state is not None:
                scheduler.load_state_dict(copy.deepcopy(state))


class LoopModules(ModuleState):
    """Without the gradients that a step has used: many loops clear them only before the next backward pass."""

    def __init__(self, contents: Contents, counter: StepCounter) -> None:
        super().__init__(contents.module, lambda: True)
        self._contents = contents
        self._counter = counter

    def capture(self) -> SavedModule:
        saved = super().capture()
        spent = self._counter.spent_parameters()
        parameters = self._contents.parameters()
        saved["gradients"] = {
            name: each for name, each in saved["gradients"].items() if id(parameters[name]) not in spent
        }
        return saved
