"""The tensors of a module's state_dict: what they are made of, and putting them back by value."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io import fragments
from lightning_preempt._log import listed
from lightning_preempt._state.module import plain_name
from lightning_preempt._state.part import Caveat
from lightning_preempt._values import dtensors
from lightning_preempt._values.arrays import array_bytes, is_array
from lightning_preempt._values.digest import digest

Weights = dict[str, torch.Tensor]
Shapes = dict[str, list[int] | None]


class Model(Protocol):
    """One rank's view of a model, which may be sharded."""

    def weights(self) -> Weights:
        """Parameters and persistent buffers, by their names in the unwrapped module."""

    def parameters(self) -> Weights: ...

    def put_back_weights(self, saved: Weights) -> None: ...

    def prepare_save(self) -> None: ...

    def data_parallel_rank(self) -> tuple[int, int]:
        """Which share of the data this rank sees, and of how many."""


class WeightState:
    """What a state_dict does not tell of the weights, and their way back once the start hooks have run again."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._first_shapes = shapes_of(model.weights())
        self._expected: Weights = {}
        self._expected_shapes: Shapes = {}  # Of those that training had restructured.

    def restructured(self) -> Shapes:
        """The weights that have been added, resized or, as `None`, removed."""
        first = self._first_shapes
        now = shapes_of(self._model.weights())
        return {name: now.get(name) for name in {**first, **now} if first.get(name) != now.get(name)}

    def ties(self) -> int:
        """A digest of which parameters share their memory. A resume copies by value, so it makes no tie."""
        names_by_address = defaultdict[int, list[str]](list)
        for name, weight in self._model.weights().items():
            if isinstance(weight, torch.nn.Parameter) and is_array(weight) and dtensors.local(weight).numel():
                names_by_address[dtensors.local(weight).data_ptr()].append(name)
        return digest(ascii(sorted(sorted(names) for names in names_by_address.values() if len(names) > 1)))

    def missing_from(self, state_dict: Mapping[str, object], restructured: Shapes) -> Weights:
        """Those that a save hook has changed in the state_dict, and new ones that it has left out."""
        stored = by_plain_name(state_dict)
        live = self._model.weights()
        left_out = {name: detached(live[name]) for name in restructured if name in live and name not in stored}
        return {**differing(live, stored), **left_out}

    def expect(self, state_dict: Mapping[str, object], restructured: Shapes) -> None:
        self._expected = by_plain_name(state_dict)
        self._expected_shapes = restructured

    def after_load(self, missing: Weights, *, may_be_edited: bool) -> None:
        """What a load hook has made of a weight stands."""
        edited = differing(self._model.weights(), self._expected) if may_be_edited else {}
        self._expected.update(missing)
        for name, tensor in edited.items():
            if name not in self._expected_shapes:  # Such a weight has yet to get its place.
                self._expected[name] = (
                    tensor.clone() if dtensors.is_distributed(tensor) else tensor.to("cpu", copy=True)
                )

    def fill_new_layers(self) -> None:
        if self._expected_shapes:
            self._model.put_back_weights(self._expected)

    def restore(self, *, must_fit: bool) -> list[Caveat]:
        self._model.put_back_weights(self._expected)
        shapes = shapes_of(self._model.weights()) if self._expected_shapes else {}
        homeless = [name for name, shape in self._expected_shapes.items() if shapes.get(name) != shape]
        self.expect({}, {})  # Or the weights would stay in memory twice.
        if not homeless:
            return []
        problem = f"training added or changed {listed(homeless, separator=', ')}, which the resume could not make again"
        if must_fit:
            raise IncompatibleCheckpointError(f"Cannot resume: {problem}. Build those layers in on_load_checkpoint.")
        return [problem]


def live_weights(module: torch.nn.Module) -> Weights:
    """Parameters and persistent buffers, without calling any hook."""
    return {
        plain_name(f"{path}.{name}" if path else name): tensor
        for path, child in module.named_modules(remove_duplicate=False)
        for name, tensor in (*child._parameters.items(), *persistent_buffers(child).items())
        if tensor is not None
    }


def persistent_buffers(module: torch.nn.Module) -> Weights:
    """Without its children's."""
    held = module._buffers.items()
    return {name: each for name, each in held if each is not None and name not in module._non_persistent_buffers_set}


def shapes_of(live: Weights) -> Shapes:
    return {name: None if is_lazy(each) else list(fragments.whole_shape(each)) for name, each in live.items()}


def by_plain_name(state_dict: Mapping[str, object]) -> Weights:
    return {plain_name(name): each for name, each in state_dict.items() if isinstance(each, torch.Tensor)}


def differing(live: Weights, saved: Weights) -> Weights:
    """The live weights for which `saved` has other values."""
    return {
        name: detached(each)
        for name, each in live.items()
        if is_array(each) and is_array(other := saved.get(name)) and other is not None and not _is_equal(each, other)
    }


def detached(weight: torch.Tensor) -> torch.Tensor:
    return fragments.as_fragment(weight, part) if (part := fragments.part_of(weight)) else weight.detach()


def fitted_to(own: Mapping[str, object], state_dict: Mapping[str, object]) -> Any:
    """What of `state_dict` has a place in the module's `own`, and the module's values for the rest."""
    fitted: Any = copy.copy(own)  # With its `_metadata`.
    for name, live in fitted.items():
        saved: Any = state_dict.get(name, live)
        is_tensor = isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor) and not is_lazy(live)
        fitted[name] = live if is_tensor and live.shape != saved.shape else saved
    return fitted


def put_back(module: torch.nn.Module, saved: Weights) -> None:
    """Copies into the tensors that are there, on their devices and in their dtypes."""
    live = {**by_plain_name(module.state_dict()), **live_weights(module)}  # Hooks may rename, or give copies.
    for name, tensor in saved.items():
        if name in live:
            copy_into(live[name], tensor)
    for child in module.modules():
        for hook in child._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm):
                hook(child, None)  # Computes the weight, which a hook may read before any forward pass.


def copy_into(live: torch.Tensor, saved: torch.Tensor) -> None:
    if is_array(live) and is_array(saved) and live.shape == saved.shape:
        dtensors.local(live).data.copy_(dtensors.local(saved))


def _is_equal(live: torch.Tensor, saved: torch.Tensor) -> bool:
    live = dtensors.local(live)
    saved = dtensors.local(saved)
    if live.shape != saved.shape:
        return False
    return live.data_ptr() == saved.data_ptr() or array_bytes(live) == array_bytes(saved.to(live.dtype))
