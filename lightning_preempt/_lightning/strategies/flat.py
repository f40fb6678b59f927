"""What FSDP and DeepSpeed have in common: each rank holds one range of each flattened weight."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io import fragments
from lightning_preempt._io.flatten import tensor_name
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._lightning.strategies.adapter import StrategyAdapter
from lightning_preempt._log import listed
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._state import flat_optimizers, weights
from lightning_preempt._state.flat_optimizers import Groups
from lightning_preempt._state.module import is_flat_parameter, plain_name
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.weights import Weights

_EXTRA_STATE = "_extra_state"
_OF_A_WEIGHT = re.compile(rf"(?:state_dict|{KEY}/weights)/(.*)|optimizer_states/\d+/state/(.*)/[^/]*")


class FlatAdapter(StrategyAdapter):
    """A subclass says where the ranges lie. The module's own `state_dict` is never called, since it would gather."""

    # FSDP's gradients are then whole on every rank, and DeepSpeed's lie in buckets whose form depends on every setting.
    saves_within_accumulation = False
    shards_gradients = True

    def sharded_parameters(self) -> dict[int, Weights]:
        """As fragments, by the id of the module that owns them and their name there. Tied ones are one object."""
        raise NotImplementedError

    def groups(self, optimizer: Optimizer) -> Groups:
        raise NotImplementedError

    def weights(self) -> Weights:
        return dict(self._named(with_buffers=True))

    def parameters(self) -> Weights:
        first: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self._named(with_buffers=False):
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def stepped_tensors(self) -> list[torch.Tensor]:
        return [holder.tensor for each in self.optimizers() for group in self.groups(each) for holder in group]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        views: dict[int, torch.Tensor] = {}
        for name, tensor in self.weights().items():
            state[name] = views.setdefault(id(tensor), weights.detached(tensor))
        return {**state, **{name: module.get_extra_state() for name, module in self._with_extra_state()}}

    def local_state(self, ranks: Ranks) -> StateTree:
        trainer = self._trainer
        live = self.state_dict()
        order = self._order()
        inner = dict(zip(map(id, trainer.optimizers), self.optimizers(), strict=True))

        def optimizer_state(outer: Optimizer) -> StateTree:
            return flat_optimizers.capture(inner[id(outer)], self.groups(inner[id(outer)]), order, ranks)

        with Patches() as patches:
            patches.set(trainer.strategy, "optimizer_state", optimizer_state)
            patches.set(trainer.strategy, "lightning_module_state_dict", live.copy)
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        for name, value in checkpoint.get("state_dict", {}).items():  # A hook may have cast or copied a fragment.
            part = fragments.part_of(live[name]) if torch.is_tensor(live.get(name)) else None
            if part and value is not live[name] and getattr(value, "shape", None) == part.shape:
                checkpoint["state_dict"][name] = fragments.as_fragment(value, part)
        return checkpoint

    def templates(self) -> Templates:
        parts = {tensor_name(name): fragments.part_of(tensor) for name, tensor in self.weights().items()}

        def find(name: str, shape: tuple[int, ...], was_distributed: bool) -> fragments.FlatPart | None:
            match = _OF_A_WEIGHT.fullmatch(name)
            part = parts.get(plain_name(match[1] or match[2])) if match else None
            is_count = match and match[2] and not shape and not was_distributed  # A scalar parameter's "step".
            return part if part and part.whole == shape and not is_count else None

        return find

    def accept_local_state(self, state: StateTree, patches: Patches) -> None:
        patches.wrap(self._trainer.strategy, "load_model_state_dict", self._load_model)

    def put_back_weights(self, saved: Weights) -> None:
        for name, live in self.weights().items():
            if name in saved and (part := fragments.part_of(live)):
                if (values := fragments.own_range(saved[name], part)) is None:
                    raise IncompatibleCheckpointError(
                        f"Cannot resume: the checkpoint's {name} has the shape {list(saved[name].shape)}, which is "
                        f"neither the model's {list(part.whole)} nor this rank's part of it."
                    )
                live.data.copy_(values)
            elif name in saved:
                weights.copy_into(live, saved[name])

    def optimizer_layout(self) -> OptimizerLayout:
        order = self._order()
        return [
            [list(names) for names in flat_optimizers.layout(self.groups(each), order)] for each in self.optimizers()
        ]

    def put_back_optimizer(self, index: int, saved: StateTree, *, is_loaded: bool) -> bool:
        optimizer = self.optimizers()[index]
        return flat_optimizers.put_back(optimizer, self.groups(optimizer), self._order(), saved)

    def _load_model(self, _: object, checkpoint: StateTree, strict: bool = True) -> None:
        saved = {plain_name(name): value for name, value in checkpoint["state_dict"].items()}
        extra = dict(self._with_extra_state())
        if strict and (unmatched := sorted(saved.keys() ^ {*self.weights(), *extra})):
            raise IncompatibleCheckpointError(
                f"Only one of the model and the checkpoint has {listed(unmatched, separator=', ')}. If that is meant, "
                "set strict_loading = False on the module."
            )
        self.put_back_weights(weights.by_plain_name(saved))
        for name in extra.keys() & saved.keys():
            extra[name].set_extra_state(saved[name])

    def _order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.parameters())}

    def _named(self, *, with_buffers: bool) -> Iterator[tuple[str, torch.Tensor]]:
        sharded = self.sharded_parameters()
        for path, module in self._trainer.lightning_module.named_modules(remove_duplicate=False):
            own = dict(sharded.get(id(module), {}))
            for name, parameter in dict.items(module._parameters):
                if parameter is not None and not is_flat_parameter(parameter):
                    own.setdefault(name, parameter)
            buffers = weights.persistent_buffers(module) if with_buffers else {}
            for name, tensor in {**own, **buffers}.items():
                yield plain_name(f"{path}.{name}" if path else name), tensor

    def _with_extra_state(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for path, module in self._trainer.lightning_module.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                yield plain_name(f"{path}.{_EXTRA_STATE}" if path else _EXTRA_STATE), module
