"""The state of an optimizer that works on flattened shards, by the model's own parameters, and back.

Stored so, it is the state_dict of an ordinary optimizer with names for indices, and fits any number of ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from lightning_preempt._io.fragments import FlatPart, as_fragment, own_range
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._state import optimizers


class Member(NamedTuple):
    """One of the model's parameters, and where this rank's range of it lies in a flat tensor."""

    name: str
    part: FlatPart
    at: int

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return as_fragment(flat.detach().view(-1)[self.at : self.at + self.part.size], self.part)


class Holder(NamedTuple):
    """A tensor that the optimizer steps. One that is not sharded has only its name."""

    tensor: torch.Tensor
    members: Sequence[Member]
    name: str = ""

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members] or [self.name]


class _Entry(NamedTuple):
    """What a rank needs to know of a state that it has none of."""

    dtype: torch.dtype | None  # Of a tensor.
    value: object
    is_elementwise: bool = False


Groups = list[list[Holder]]
_Outline = dict[str, dict[str, _Entry]]  # By parameter and key.


def layout(groups: Groups, order: Mapping[str, int]) -> list[list[str]]:
    """A flat tensor's parameters come in the model's `order`, as they would in an ordinary optimizer."""
    names = [[name for holder in group for name in holder.names] for group in groups]
    is_flat = any(len(holder.members) > 1 for group in groups for holder in group)
    return [sorted(each, key=lambda name: order.get(name, 0)) if is_flat else each for each in names]


def capture(optimizer: Optimizer, groups: Groups, order: Mapping[str, int], ranks: Ranks) -> dict[str, Any]:
    """Every rank must call this. No tensor is gathered, or copied."""
    holders = [holder for group in groups for holder in group]
    outline = ranks.combine(_outline(optimizer, holders), _merge)
    settings = [
        {**group, "params": names} for group, names in zip(optimizer.param_groups, layout(groups, order), strict=True)
    ]
    if outline is None:
        with _stepping(optimizer, groups):
            return {"state": {}, "param_groups": settings, "partition": optimizer.state_dict()}
    state: dict[str, dict[str, object]] = {}
    for holder in holders:
        own = optimizer.state.get(holder.tensor, {})
        if own and not holder.members:
            state[holder.name] = own
        for member in (each for each in holder.members if each.name in outline):
            state[member.name] = {
                key: _stored(member, own.get(key), each) for key, each in outline[member.name].items()
            }
    return {"state": state, "param_groups": settings}


def put_back(optimizer: Optimizer, groups: Groups, order: Mapping[str, int], saved: dict[str, Any]) -> bool:
    """Into the tensors that are there, if any are. Tells whether `saved` is of these parameters."""
    names = layout(groups, order)
    stored = [group["params"] for group in saved["param_groups"]]
    if list(map(len, names)) != list(map(len, stored)):
        return False
    if "partition" in saved:
        with _stepping(optimizer, groups):
            optimizers.put_back(optimizer, saved["partition"])
        return True
    keys = {  # Another strategy's checkpoint numbers the parameters.
        name: name if isinstance(key, str) else key
        for ours, theirs in zip(names, stored, strict=True)
        for name, key in zip(ours, theirs, strict=True)
    }
    for group, settings, holders in zip(optimizer.param_groups, saved["param_groups"], groups, strict=True):
        optimizers.put_back_settings(group, settings)
        for holder in (each for each in holders if each.tensor.numel()):
            states = [saved["state"].get(keys[name], {}) for name in holder.names]
            live = optimizer.state.pop(holder.tensor, {})
            if any(states):
                optimizer.state[holder.tensor] = _assembled(holder, states, live, group)
    return True


def _outline(optimizer: Optimizer, holders: Sequence[Holder]) -> _Outline | None:
    """Of the parameters that begin on this rank. `None` if some state cannot be cut along with its parameter."""
    if type(optimizer).state_dict is not Optimizer.state_dict or not all(map(torch.is_tensor, optimizer.state)):
        return None
    outline: _Outline = {}
    for holder in (each for each in holders if each.members):
        entries = {}
        for key, value in optimizer.state.get(holder.tensor, {}).items():
            if value is None or isinstance(value, int | float):
                entries[key] = _Entry(None, value)
            elif isinstance(value, torch.Tensor) and value.dim() == 0:
                entries[key] = _Entry(value.dtype, value.item())
            elif isinstance(value, torch.Tensor) and value.shape == holder.tensor.shape and value.is_contiguous():
                entries[key] = _Entry(value.dtype, None, is_elementwise=True)
            else:
                return None
        outline.update(
            {each.name: entries for each in holder.members if entries and each.part.size and not each.part.start}
        )
    return outline


def _merge(outlines: list[_Outline | None]) -> _Outline | None:
    if None in outlines:
        return None
    return {name: entries for outline in outlines if outline for name, entries in outline.items()}


def _stored(member: Member, own: Any, entry: _Entry) -> object:
    if entry.is_elementwise:
        return member.within(torch.empty(0, dtype=entry.dtype) if own is None else own)
    if own is not None or entry.dtype is None:
        return entry.value if own is None else own
    return torch.tensor(entry.value, dtype=entry.dtype)


def _assembled(holder: Holder, states: list[dict[str, Any]], live: dict[str, Any], group: dict[str, Any]) -> Any:
    held = [state for member, state in zip(holder.members, states, strict=False) if state and member.part.size]
    first = next(filter(None, (*held, *states)))
    shaped = {key for state in states for key, value in state.items() if torch.is_tensor(value) and value.dim()}
    elementwise = shaped & first.keys() if holder.members else set()
    result = optimizers.state_by_value(
        live, {key: first[key] for key in first.keys() - elementwise}, holder.tensor, group
    )
    for key in elementwise:
        target = live.get(key)
        like = first[key]
        if not (isinstance(target, torch.Tensor) and (target.shape, target.dtype) == (holder.tensor.shape, like.dtype)):
            target = torch.zeros_like(holder.tensor, dtype=like.dtype)
        for member, state in zip(holder.members, states, strict=True):
            if key in state and (values := own_range(state[key], member.part)) is not None:
                member.within(target).copy_(values)
        result[key] = target
    return {key: result[key] for key in first}


@contextmanager
def _stepping(optimizer: Optimizer, groups: Groups) -> Iterator[None]:
    """ZeRO stage 3 puts its tensors into the groups only for the length of a step."""
    before = [group["params"] for group in optimizer.param_groups]
    for group, holders in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [holder.tensor for holder in holders]
    try:
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, before, strict=True):
            group["params"] = parameters
