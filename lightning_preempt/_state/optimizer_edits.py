"""Bends what a checkpoint says of the optimizers towards an edited script, before and after it is loaded."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.optim import Optimizer

from lightning_preempt._io.keys import StateTree
from lightning_preempt._state import regrouping, schedules
from lightning_preempt._state.description import Edit
from lightning_preempt._state.optimizers import OptimizerLayout, has_plain_state
from lightning_preempt._state.settings import StartEffects
from lightning_preempt._state.setups import SavedSetup, Setup, SetupEdits
from lightning_preempt._state.weights import Weights


class Optimized(Protocol):
    """One rank's view of a model."""

    def parameters(self) -> Weights: ...

    def optimizers(self) -> Sequence[Optimizer]: ...


class EditedOptimizers:
    """For one resume. `is_edited` says that something else in the script has changed, which a schedule may read.

    Of the `schedulers`, those that a checkpoint lists are named `lr_schedulers.<index>`.
    """

    def __init__(
        self,
        model: Optimized,
        schedulers: Callable[[], dict[str, Any]],
        was: SavedSetup,
        now: Setup,
        *,
        is_edited: bool,
    ) -> None:
        self.changes = SetupEdits(was, now)
        self.applied: list[Edit] = []
        self._model = model
        self._schedulers = schedulers
        self._was_layout = was.get("layout")
        self._now = now
        self._is_edited = is_edited
        self._fresh: set[int] = set()  # The optimizers that keep none of their settings.
        self._replayed: set[int] = set()  # And those whose schedules run again from their start.
        self._counts: dict[str, int | None] = {}  # How often each scheduler had been stepped.

    def layout(self, trained: OptimizerLayout) -> OptimizerLayout:
        was = self._was_layout or self._now.layout
        parameters = self._model.parameters()
        result = []
        for index, now in enumerate(self._now.layout):
            if self.changes.is_replaced(f"optimizers.{index}"):
                result.append(now)
            elif index < len(trained):
                is_same = index >= len(was) or was[index] == now
                result.append(
                    trained[index] if is_same else regrouping.edited_groups(was[index], trained[index], now, parameters)
                )
        is_removed = self.changes.is_replaced(f"optimizers.{len(result)}")
        return result + ([] if is_removed else trained[len(result) :])

    def optimizer_states(self, saved: list[StateTree], trained: OptimizerLayout) -> list[StateTree | None]:
        """`None` for an optimizer that starts anew."""
        states: list[StateTree | None] = []
        for index, wanted in enumerate(self.layout(trained)):
            state = saved[index] if index < len(saved) and not self.changes.is_replaced(f"optimizers.{index}") else None
            if state is not None and wanted != trained[index]:
                state = self._regrouped(index, state, trained[index], wanted)
            if state is None:
                self._fresh.add(index)
                self.applied.append(Edit(f"the state of optimizers.{index}", "trained", "new"))
            states.append(state)
        return states

    def scheduler_states(self, saved: list[StateTree], owners: list[int | None]) -> list[StateTree | None]:
        """`None` for a scheduler that runs again from its start. `owners` are the optimizers of the saved ones."""
        changes = self.changes
        live = self._schedulers()
        earlier = {f"lr_schedulers.{at}": state for at, state in enumerate(saved)}
        for index, optimizer in enumerate(self._model.optimizers()):
            own = {name: each for name, each in live.items() if schedules.is_of(each, optimizer)}
            names = {*own, *(f"lr_schedulers.{at}" for at, owner in enumerate(owners) if owner == index)}
            is_touched = changes.has_other_rates(index) or any(map(changes.touches, names))
            is_touched |= self._is_edited and any(map(schedules.has_function, own.values()))
            keeps_reductions = any(map(schedules.follows_metric, own.values())) and not any(
                map(changes.is_replaced, names)
            )
            if index in self._fresh or (names and is_touched and not keeps_reductions):
                self._replayed.add(index)
                self._counts.update({name: self._count_in(name, earlier.get(name)) for name in own})
        return [None if name in self._counts else earlier.get(name) for name in live if _is_listed(name)]

    def apply(self, start: StartEffects, step_again: Callable[[str, int | None], None]) -> None:
        """Once all else is back. `step_again` gets a scheduler's name, and how often to step it if that is known."""
        live = self._schedulers()
        own_counts = {
            name: schedules.steps_in(each.state_dict()) for name, each in live.items() if not _is_listed(name)
        }

        def replay(name: str) -> None:
            if not schedules.follows_metric(live[name]):
                count = own_counts.get(name) or self._counts.get(name)
                at_start = max(0, schedules.steps_in(self._now.scheduler_states.get(name, {})) or 0)
                step_again(name, None if count is None else count - at_start)

        for index, optimizer in enumerate(self._model.optimizers()[: len(self._now.groups)]):
            own = {name: each for name, each in live.items() if schedules.is_of(each, optimizer)}
            before = _rate(optimizer)
            if index not in self._fresh:
                self.changes.apply_settings(index, optimizer, start)
            with schedules.added_groups_following(optimizer, len(self._now.groups[index])):
                if index in self._replayed:
                    self.changes.replay(index, optimizer, own, replay, start, is_fresh=index in self._fresh)
                else:
                    self.changes.scale(index, optimizer, own, start)
            if _rate(optimizer) != before and index not in self._fresh:
                self.applied.append(Edit("the learning rate at this step", before, _rate(optimizer)))

    def _regrouped(
        self, index: int, state: StateTree, trained: regrouping.Groups, wanted: regrouping.Groups
    ) -> StateTree | None:
        if not has_plain_state(self._model.optimizers()[index], state):
            return None
        own = self._now.groups[index]
        is_as_many = self._was_layout is not None and len(self._was_layout[index]) == len(own)
        if not is_as_many:
            self._fresh.add(index)
        counts = (str(sum(map(len, groups))) for groups in (trained, wanted))
        self.applied.append(
            Edit(f"the number of parameters in optimizers.{index}", *counts)
            if is_as_many
            else Edit(f"the grouping of optimizers.{index}")
        )
        settings = state["param_groups"][: len(own)] if is_as_many else own
        return regrouping.regrouped(state, trained, wanted, settings, self._model.parameters())

    def _count_in(self, name: str, state: StateTree | None) -> int | None:
        """Nothing where the earlier scheduler was stepped at other times."""
        is_alike = not any(self.changes.touches(f"{name}.{key}") for key in ("interval", "frequency"))
        return schedules.steps_in(state) if state and is_alike and not self.changes.is_replaced(name) else None


def _is_listed(name: str) -> bool:
    return name.startswith("lr_schedulers.")


def _rate(optimizer: Any) -> str:
    return f"{float(optimizer.param_groups[0].get('lr') or 0):.6g}"
