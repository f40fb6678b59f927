"""The adapter for FSDPStrategy. Each unit has a flat parameter, which knows this rank's range of every weight in it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from lightning_preempt._errors import UnsupportedError
from lightning_preempt._io.fragments import FlatPart
from lightning_preempt._lightning.strategies.flat import FlatAdapter
from lightning_preempt._state.flat_optimizers import Groups, Holder, Member
from lightning_preempt._state.module import named_modules, named_parameters
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.weights import Weights


class FsdpAdapter(FlatAdapter):
    """For every sharding strategy, with and without `use_orig_params`."""

    def check_model(self) -> None:
        for flat in self._flat_parameters():
            if any(flat._param_extensions):
                _refuse("tensor parallelism within FSDPStrategy", "Use ModelParallelStrategy")
            if not all(getattr(flat, "_contiguities", ())):
                _refuse("a weight in the channels_last format under FSDPStrategy", "Leave the weights contiguous")

    def sharded_parameters(self) -> dict[int, Weights]:
        found: dict[int, Weights] = defaultdict(dict)
        for flat in self._flat_parameters():
            originals = flat._params or [flat] * len(flat._param_infos)
            for info, member, original in zip(flat._param_infos, _members(flat, {}), originals, strict=True):
                found[id(info.module)][info.param_name] = member.within(flat).requires_grad_(original.requires_grad)
            for tied in flat._shared_param_infos:
                found[id(tied.module)][tied.param_name] = found[id(tied.prim_module)][tied.prim_param_name]
        return found

    def groups(self, optimizer: Optimizer) -> Groups:
        module = self._trainer.lightning_module
        paths = {id(child): f"{path}." * bool(path) for path, child in named_modules(module).items()}
        members: dict[int, list[Member]] = {}
        for flat in self._flat_parameters():
            members[id(flat)] = _members(flat, paths)
            originals = zip(flat._params or (), members[id(flat)], strict=False)
            members.update({id(parameter): [member._replace(at=0)] for parameter, member in originals})
        names = {id(parameter): name for name, parameter in named_parameters(module).items()}
        return [
            [
                Holder(each, members.get(id(each), ()), names.get(id(each), f"{number}-{at}"))
                for at, each in enumerate(group["params"])
            ]
            for number, group in enumerate(optimizer.param_groups)
        ]

    def arrange_optimizers(self, layout: OptimizerLayout) -> None:
        """Only original parameters can be put into other groups."""
        if all(flat._params for flat in self._flat_parameters()):
            super().arrange_optimizers(layout)

    def put_back_weights(self, saved: Weights) -> None:
        super().put_back_weights(saved)
        for handle in self._handles():
            # The root stays gathered after a forward pass, as a hook may have run. It would not see the new weights.
            if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
                handle._free_unsharded_flat_param()

    def _handles(self) -> Iterator[Any]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        assert self._trainer.strategy.model is not None
        units = FullyShardedDataParallel.fsdp_modules(self._trainer.strategy.model)
        return (unit._handle for unit in units if unit._handle)

    def _flat_parameters(self) -> Iterator[Any]:
        return (handle.flat_param for handle in self._handles())


def _members(flat: Any, paths: dict[int, str]) -> list[Member]:
    return [
        Member(
            paths.get(id(info.module), "") + info.param_name,
            FlatPart(tuple(shape), shard.intra_param_start_idx or 0, shard.numel_in_shard or 0),
            shard.offset_in_shard or 0,
        )
        for info, shape, shard in zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ]


def _refuse(what: str, fix: str) -> None:
    raise UnsupportedError(f"PreemptCheckpoint cannot save {what}. {fix}, or remove the callback.")
