"""Which strategies we can protect, and how each rank gets at its own state under those that shard it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from lightning_preempt._errors import ConfigurationError, IncompatibleCheckpointError
from lightning_preempt._resume.compat import lightning_module
from lightning_preempt._resume.keys import KEY
from lightning_preempt._resume.model import named_parameters, plain_name
from lightning_preempt._resume.patches import Patches
from lightning_preempt._tensors.distributed import is_distributed
from lightning_preempt._tensors.flatten import tensor_name
from lightning_preempt._transfer.reader import Templates

_OPTIMIZER_STATE = re.compile(r"optimizer_states/(\d+)/state/(\d+)/")


def check_strategy(trainer: Any) -> None:
    """Refuses what we would only pretend to protect."""
    kinds, strategy = lightning_module(trainer, "strategies"), trainer.strategy
    is_known = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy | kinds.ModelParallelStrategy)
    if not is_known or isinstance(strategy, kinds.DeepSpeedStrategy | kinds.SingleDeviceXLAStrategy):
        raise ConfigurationError(
            f"PreemptCheckpoint cannot protect a run under {type(strategy).__name__}. It works on a single device, "
            "under DDP, and under ModelParallelStrategy, which offers FSDP2 and tensor parallelism. Change the "
            "strategy, or remove the callback."
        )


def collective_timeout(trainer: Any) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def data_parallel_place(trainer: Any) -> tuple[int, int]:
    """Which share of the data this rank sees, and of how many."""
    sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler.get("rank", 0)), int(sampler.get("num_replicas", 1))


def reshard(trainer: Any) -> None:
    """After a forward pass alone, as in validation, FSDP2's root still shows its gathered parameters."""
    if _is_model_parallel(trainer):
        for module in trainer.lightning_module.modules():
            if hasattr(module, "reshard"):
                module.reshard()


@contextmanager
def saving_plainly(trainer: Any) -> Iterator[None]:
    """In here, Lightning's checkpoint holds each rank's own shards as they are, with nothing gathered or copied."""
    strategy, patches = trainer.strategy, Patches()

    def optimizer_state(theirs: Callable[[Any], Any], optimizer: Any) -> Any:
        if _is_zero(optimizer):
            groups = [{**group, "params": []} for group in optimizer.param_groups]
            return {"state": {}, "param_groups": groups, "partition": optimizer.optim.state_dict()}
        return optimizer.state_dict() if _is_model_parallel(trainer) else theirs(optimizer)

    patches.wrap(strategy, "optimizer_state", optimizer_state)
    if _is_model_parallel(trainer):
        patches.wrap(strategy, "lightning_module_state_dict", lambda _: trainer.lightning_module.state_dict())
    try:
        yield
    finally:
        patches.undo()


def load_plainly(trainer: Any, patches: Patches) -> None:
    """Makes the strategy take back what `saving_plainly` gave."""
    strategy, base = trainer.strategy, lightning_module(trainer, "strategies").Strategy

    def load_optimizers(theirs: Callable[[Any], None], checkpoint: Mapping[str, Any]) -> None:
        if has_partitioned_optimizer(checkpoint):
            for optimizer, state in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
                _load_optimizer(optimizer, state)
        elif _is_model_parallel(trainer):
            base.load_optimizer_state_dict(strategy, checkpoint)
        else:
            theirs(checkpoint)

    patches.wrap(strategy, "load_optimizer_state_dict", load_optimizers)
    if _is_model_parallel(trainer):
        patches.wrap(
            strategy, "load_model_state_dict", lambda _, *a, **k: base.load_model_state_dict(strategy, *a, **k)
        )


def has_partitioned_optimizer(checkpoint: Mapping[str, Any]) -> bool:
    return any("partition" in state for state in checkpoint.get("optimizer_states", ()))


def check_resizable(checkpoint: Mapping[str, Any], ranks: int) -> None:
    before = checkpoint[KEY]["ranks"]
    if before != ranks and has_partitioned_optimizer(checkpoint):
        raise IncompatibleCheckpointError(
            f"The checkpoint holds a ZeroRedundancyOptimizer that is split over {before} ranks, and cannot be resumed "
            f"on {ranks}. Run it on {before} again."
        )


def templates(trainer: Any) -> Templates | None:
    """Pairs stored tensors with the live DTensors whose layout they must take, on whatever mesh this is."""
    if not _is_model_parallel(trainer):
        return None
    reshard(trainer)
    module = trainer.lightning_module
    live = {tensor_name(plain_name(key)): t for key, t in module.state_dict().items() if is_distributed(t)}
    live.update({tensor_name(name): p for name, p in named_parameters(module).items() if is_distributed(p)})
    optimized = [[p for group in each.param_groups for p in group["params"]] for each in trainer.optimizers]

    def find(name: str, shape: tuple[int, ...], was_distributed: bool) -> Any:
        own = live.get(plain_name(name.rpartition("/")[2]))
        if name.startswith(("state_dict/", f"{KEY}/model/gradients/")):
            candidates = [own]
        elif match := _OPTIMIZER_STATE.match(name):
            which, index = map(int, match.groups())
            candidates = [p for parameters in optimized[which : which + 1] for p in parameters[index : index + 1]]
        else:  # A callback's copy of a parameter, say.
            candidates = [own, *live.values()] if was_distributed else []
        return next(
            (each for each in candidates if each is not None and is_distributed(each) and tuple(each.shape) == shape),
            None,
        )

    return find


def _load_optimizer(optimizer: Any, state: Mapping[str, Any]) -> None:
    if not _is_zero(optimizer):
        optimizer.load_state_dict(state)
        return
    optimizer.optim.load_state_dict(state["partition"])
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update({**saved, "params": group["params"]})


def _is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def _is_model_parallel(trainer: Any) -> bool:
    return isinstance(trainer.strategy, lightning_module(trainer, "strategies").ModelParallelStrategy)
