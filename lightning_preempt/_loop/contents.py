"""Sorts what a loop's `state` holds, and sees through the wrappers of DDP and Fabric."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_preempt._errors import ConfigurationError, UnsupportedError
from lightning_preempt._io.flatten import flatten
from lightning_preempt._log import listed
from lightning_preempt._state import sharding, weights
from lightning_preempt._state.attributes.scope import unwrapped
from lightning_preempt._state.module import named_parameters
from lightning_preempt._state.weights import Weights
from lightning_preempt._values import dtensors
from lightning_preempt._values.types import Kind, kind_of

_MAX_MEMBERS = 64  # Of a list or dict in which modules and optimizers are looked for.


class Contents:
    """Also one rank's view of the model: all modules and bare parameters, under their keys."""

    def __init__(self, state: dict[str, Any], rank: int = 0, ranks: int = 1) -> None:
        self.state = state
        self.given: dict[str, Any] = dict(filter(_is_part, _entries(state)))
        self.module = torch.nn.Module()
        self.loaders = {key: each for key, each in self.given.items() if is_loader(each)}
        self.schedulers: dict[str, Any] = {}
        self.strategy: Any = None  # Fabric's.
        self._optimizers: list[Optimizer] = []
        self._wrappers: list[object] = []
        self._share = rank, ranks
        for key, value in self.given.items():
            if is_fabrics(value, "Module") or is_fabrics(value, "Optimizer"):
                self.strategy = value._strategy
            if isinstance(value, torch.nn.Module):
                self.module._modules[key] = self._bare(value)
            elif isinstance(value, torch.nn.Parameter):
                self.module._parameters[key] = value
            elif isinstance(value, Optimizer):
                self._optimizers.append(self.given[key].optimizer if is_fabrics(value, "Optimizer") else value)
            elif not is_loader(value):
                self.schedulers[f"lr_schedulers.{len(self.schedulers)}"] = value
        self.is_sharded = any(hasattr(each, "reshard") for each in self.module.modules())
        self.is_sharded |= any(map(dtensors.is_distributed, self.module.parameters()))
        self.prepare_save()
        self.device = next((each.device for each in self.module.parameters()), torch.device("cpu"))

    def check(self) -> None:
        """Refuses what could not be saved, or would not come back."""
        flat = ("FullyShardedDataParallel", "DeepSpeedEngine")
        layers = [*self._wrappers, *self.module.modules()]
        if wrapper := next((each for each in layers if type(each).__name__ in flat), None):
            raise UnsupportedError(
                f"PreemptLoop cannot save a model under {type(wrapper).__name__}. Use DDP or FSDP2's fully_shard, "
                "which in Fabric is ModelParallelStrategy."
            )
        if not self._optimizers:
            raise ConfigurationError(
                'state holds no optimizer, so no step would be seen. Add {"optimizer": optimizer}.'
            )
        own = set(map(id, self.module.parameters()))
        if strays := [each for each in self.stepped_tensors(only_own=False) if id(each) not in own]:
            raise ConfigurationError(
                f"An optimizer holds parameters that are in no module of state, with the shapes "
                f"{listed([list(each.shape) for each in strays])}. Add their module to state, and make the optimizer "
                "after the model is sharded."
            )
        for key, value in self.state.items():
            if kind_of(value) is Kind.HANDLE and not (key in self.given or saves_itself(value)):
                raise ConfigurationError(
                    f"state[{key!r}] is a {type(value).__name__}, which cannot be saved. Leave it out, or give it "
                    "state_dict and load_state_dict."
                )
        flatten({"state": {key: each.state_dict() for key, each in self.state.items() if saves_itself(each)}}, ())

    def check_unchanged(self) -> None:
        now = dict(filter(_is_part, _entries(self.state)))
        others = [key for key in {**self.given, **now} if self.given.get(key) is not now.get(key)]
        if others := [key for key in others if not is_loader(now.get(key))]:
            raise ConfigurationError(
                f"state has had {listed(others, separator=', ')} added or replaced, which a resume could not make "
                "again. Change it in place, or begin another PreemptLoop."
            )

    def ddp_wrappers(self, others: Iterable[object]) -> dict[str, DistributedDataParallel]:
        """A script may keep the bare model in `state`, and train through a wrapper among the `others`."""
        found = [each for each in map(unwrapped, (*self._wrappers, *others)) if type(each) is DistributedDataParallel]
        modules = self.module._modules.items()
        return {key: each for key, module in modules for each in found if unwrapped(each.module) is module}

    @property
    def scaler(self) -> Any:
        """Fabric's own."""
        return getattr(getattr(self.strategy, "precision", None), "scaler", None)

    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    def stepped_tensors(self, *, only_own: bool = True) -> list[torch.Tensor]:
        own = set(map(id, self.module.parameters()))
        found = (each for optimizer in self._optimizers for group in optimizer.param_groups for each in group["params"])
        return [each for each in found if not only_own or id(each) in own]

    def weights(self) -> Weights:
        return weights.live_weights(self.module)

    def parameters(self) -> Weights:
        return dict(named_parameters(self.module))

    def put_back_weights(self, saved: Weights) -> None:
        self.prepare_save()
        weights.put_back(self.module, saved)

    def prepare_save(self) -> None:
        if self.is_sharded:
            sharding.reshard(self.module)

    def data_parallel_rank(self) -> tuple[int, int]:
        sampler = getattr(self.strategy, "distributed_sampler_kwargs", None)
        return (int(sampler["rank"]), int(sampler["num_replicas"])) if sampler else self._share

    def _bare(self, module: Any) -> torch.nn.Module:
        while True:
            self._wrappers.append(module)
            if is_fabrics(module, "Module"):
                module = module._forward_module
            elif isinstance(module, DistributedDataParallel | torch.nn.DataParallel):
                module = module.module
            elif unwrapped(module) is not module:
                module = unwrapped(module)
            else:
                return module  # type: ignore[no-any-return]


def is_fabrics(value: object, kind: str) -> bool:
    return any(base.__name__ == f"_Fabric{kind}" for base in type(value).__mro__)


def is_loader(value: object) -> bool:
    return issubclass(type(value), DataLoader) or is_fabrics(value, "DataLoader")


def fabrics_function(wrapper: object, name: str) -> Any:
    """One that its module has imported."""
    return getattr(sys.modules[type(wrapper).__module__], name)


def saves_itself(value: object) -> bool:
    """Such as a loss scaler, or an average of the weights."""
    return _is_stateful(value) and not _is_part(("", value))


def _is_stateful(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_part(entry: tuple[str, object]) -> bool:
    value = entry[1]
    is_scheduler = _is_stateful(value) and isinstance(getattr(value, "optimizer", None), Optimizer)
    return isinstance(value, torch.nn.Module | torch.nn.Parameter | Optimizer) or is_scheduler or is_loader(value)


def _entries(state: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        yield key, value
        if type(value) in (list, tuple, dict) and len(value) <= _MAX_MEMBERS:
            members = value.items() if type(value) is dict else enumerate(value)
            yield from ((f"{key}.{inner}", each) for inner, each in members)
