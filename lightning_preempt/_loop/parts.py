"""The parts of a loop's state that no framework saves for it."""

import copy
import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils._pytree import tree_map

from lightning_preempt._io.keys import StateTree
from lightning_preempt._loop.contents import Contents, saves_itself
from lightning_preempt._loop.steps import StepCounter
from lightning_preempt._session.training import Resume
from lightning_preempt._state import optimizers, schedules, weights
from lightning_preempt._state.description import Edit
from lightning_preempt._state.module import ModuleState, SavedModule
from lightning_preempt._state.optimizer_edits import EditedOptimizers
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat
from lightning_preempt._state.settings import StartEffects
from lightning_preempt._state.setups import SavedSetup, Setup
from lightning_preempt._values.arrays import copy_on_host, is_array, size_in_bytes
from lightning_preempt._values.types import Kind
from lightning_preempt._values.walk import members, walk

_ALIGNMENT_BYTES = 64
_BYTES_FOR_AN_ITEM = 8 << 10  # These take as long to copy.
_PLAIN_CONTAINERS = (dict, OrderedDict, list, tuple, deque)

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
        return groups, [each.state_dict() for each in contents.schedulers.values()]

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


class SavedValues(TypedDict):
    """What `LoopValues` stores."""

    arrays: dict[str, Any]
    replaced: dict[str, int]  # The arrays that are no longer those with which `state` began, and their alignments.
    state_dicts: dict[str, Any]
    scaler: StateTree | None


class LoopValues:
    """The arrays in `state`, and the objects there that save themselves. The search for attributes has the rest."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._first = self._arrays()

    def live(self) -> list[object]:
        return [*self._arrays().values(), *filter(saves_itself, self._contents.state.values())]

    def capture(self) -> SavedValues:
        arrays = self._arrays()
        scaler = self._contents.scaler
        return {
            "arrays": {key: each.detach() if torch.is_tensor(each) else each for key, each in arrays.items()},
            "replaced": {key: _alignment(each) for key, each in arrays.items() if self._first.get(key) is not each},
            "state_dicts": {key: each.state_dict() for key, each in self._contents.state.items() if saves_itself(each)},
            "scaler": scaler.state_dict() if scaler else None,
        }

    def copy_of_smallest(self, max_bytes: int) -> SavedValues:
        """Of as many as fit. Every checkpoint of the epoch will hold them a second time."""
        saved = self.capture()
        sizes = {key: _cost(each, max_bytes) for key, each in {**saved["arrays"], **saved["state_dicts"]}.items()}
        room = float(max_bytes)
        kept = {key for key in sorted(sizes, key=sizes.__getitem__) if (room := room - sizes[key]) >= 0}
        return {
            "arrays": {key: copy_on_host(each) for key, each in saved["arrays"].items() if key in kept},
            "replaced": {key: each for key, each in saved["replaced"].items() if key in kept},
            "state_dicts": {key: _copied(each) for key, each in saved["state_dicts"].items() if key in kept},
            "scaler": saved["scaler"],
        }

    def rewind(self, earlier: SavedValues) -> None:
        """Until `restore`. An object may be unable to load the state that it had before its first use."""
        self.restore({**earlier, "state_dicts": {}})
        for key, state_dict in earlier["state_dicts"].items():
            with suppress(Exception):
                self._contents.state[key].load_state_dict(copy.deepcopy(state_dict))

    def restore(self, saved: SavedValues) -> list[Caveat]:
        """Each gets a copy, since this runs more than once. An array that was replaced may be a view of the data."""
        state = self._contents.state
        self._first = {key: each for key, each in self._first.items() if key not in saved["replaced"]}
        for key, array in saved["arrays"].items():
            live = state.get(key)
            is_in_place = key not in saved["replaced"] and type(live) is type(array) and live.shape == array.shape  # type: ignore[union-attr]
            if is_in_place and isinstance(live, torch.Tensor):
                weights.copy_into(live, array)
            elif is_in_place and isinstance(live, np.ndarray) and live.flags.writeable:
                live[...] = array
            elif torch.is_tensor(array):
                device = live.device if torch.is_tensor(live) else self._contents.device
                state[key] = _aligned_copy(array, device, saved["replaced"].get(key, 0))
            else:
                state[key] = array.copy()
        for key, state_dict in saved["state_dicts"].items():
            if saves_itself(state.get(key)):
                state[key].load_state_dict(copy.deepcopy(state_dict))
        if saved["scaler"] and self._contents.scaler:
            self._contents.scaler.load_state_dict(saved["scaler"])
        return []

    def _arrays(self) -> dict[str, Any]:
        """A mapped file is data, and no state."""
        found = self._contents.state.items()
        return {
            key: each
            for key, each in found
            if is_array(each) and not isinstance(each, torch.nn.Parameter | np.memmap | np.generic)
        }


def _cost(tree: object, max_bytes: int) -> float:
    """Of a copy, in bytes. It is infinite beyond `max_bytes`, and for more than plain values and arrays."""
    cost = 0
    for _, value, kind in walk(tree, lambda _, value, kind: members(value, kind, max_bytes // _BYTES_FOR_AN_ITEM)):
        cost += _BYTES_FOR_AN_ITEM + (size_in_bytes(value) if kind is Kind.ARRAY else 0)
        if cost > max_bytes or not (kind in (Kind.ATOM, Kind.ARRAY) or type(value) in _PLAIN_CONTAINERS):
            return math.inf
    return cost


def _copied(tree: object) -> object:
    """A tensor may be part of a graph, or a view of something large, and `deepcopy` suits neither."""
    return tree_map(lambda each: each.detach().clone() if torch.is_tensor(each) else copy.deepcopy(each), tree)


def _alignment(array: Any) -> int:
    """In elements. Kernels sum in another order for a slice that begins between two cache lines."""
    is_plain = type(array) is torch.Tensor and array.layout is torch.strided and array.is_contiguous()
    return int(array.data_ptr() % _ALIGNMENT_BYTES // array.itemsize) if is_plain else 0


def _aligned_copy(tensor: torch.Tensor, device: torch.device, alignment: int) -> torch.Tensor:
    if not alignment:
        return tensor.to(device, copy=True)
    return tensor.new_empty(alignment + tensor.numel(), device=device)[alignment:].view(tensor.shape).copy_(tensor)
