"""The arrays in a loop's `state`, and the objects there that save themselves."""

import copy
import math
from collections import OrderedDict, deque
from contextlib import suppress
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils._pytree import tree_map

from lightning_preempt._io.keys import StateTree
from lightning_preempt._loop.contents import Contents, saves_itself
from lightning_preempt._state import weights
from lightning_preempt._state.part import Caveat
from lightning_preempt._values.arrays import copy_on_host, is_array, size_in_bytes
from lightning_preempt._values.types import Kind
from lightning_preempt._values.walk import members, walk

_ALIGNMENT_BYTES = 64
_BYTES_FOR_AN_ITEM = 8 << 10  # These take as long to copy.
_PLAIN_CONTAINERS = (dict, OrderedDict, list, tuple, deque)


class SavedValues(TypedDict):
    """What `LoopValues` stores."""

    arrays: dict[str, Any]
    replaced: dict[str, int]  # The arrays that are no longer those with which `state` began, and their alignments.
    state_dicts: dict[str, Any]
    scaler: StateTree | None


class LoopValues:
    """The search for attributes has the rest of `state`."""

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
