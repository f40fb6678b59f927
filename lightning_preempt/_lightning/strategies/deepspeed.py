"""The adapter for DeepSpeedStrategy, ZeRO stages 1 to 3. It works on the live engine, and never imports DeepSpeed.

The weights that are stored are the optimizer's fp32 ones. The model's own are made from those, as after every step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, TypedDict

import torch
from torch.optim import Optimizer

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import UnsupportedError
from lightning_preempt._io.fragments import FlatPart
from lightning_preempt._lightning.strategies.flat import FlatAdapter
from lightning_preempt._log import counted
from lightning_preempt._state.flat_optimizers import Groups, Holder, Member
from lightning_preempt._state.module import named_parameters
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import Caveat, StatePart
from lightning_preempt._state.weights import Weights

# By their path in the config: the values under which state lies where we do not look.
_REFUSED: dict[str, Callable[[Any], bool]] = {
    "zero_optimization.stage": lambda stage: stage not in (1, 2, 3),
    "zero_optimization.offload_optimizer.device": lambda device: device == "nvme",
    "zero_optimization.offload_param.device": lambda device: device == "nvme",
    "zero_optimization.offload_optimizer.ratio": lambda ratio: ratio not in (None, 1),
    "zero_optimization.offload_optimizer.super_offload": bool,
    "zero_optimization.zero_hpz_partition_size": lambda size: (size or 1) > 1,
    "zero_optimization.mics_shard_size": lambda size: (size or 0) > 0,
    "zero_optimization.zero_quantized_nontrainable_weights": bool,
    "zero_optimization.zeropp_loco_param": bool,
    "zero_optimization.zenflow": lambda config: config is not None,
    "zero_optimization.reflow": lambda config: config is not None,
    "optimizer.type": lambda kind: str(kind).lower().startswith(("onebit", "zeroone", "muon")),
    "tensor_parallel.autotp_size": lambda size: (size or 1) > 1,
    "expert_parallel.enabled": bool,
    "compile.deepcompile": bool,
    "progressive_layer_drop.enabled": bool,
    "data_efficiency.enabled": bool,
    "curriculum_learning.enabled": bool,
    "compression_training": bool,
}
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class SavedEngine(TypedDict):
    """What `EngineState` stores."""

    counters: dict[str, int]
    scaler: dict[str, float]
    waiting_batches: int


class EngineState:
    """The engine's counters, and the fp16 loss scaler."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def capture(self) -> SavedEngine:
        engine: Any = self._trainer.strategy.model
        scaler = engine.optimizer.loss_scaler
        return {
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "scaler": {name: getattr(scaler, name) for name in _SCALER if scaler.dynamic},
            "waiting_batches": engine.micro_steps % engine.gradient_accumulation_steps(),
        }

    def restore(self, saved: SavedEngine) -> list[Caveat]:
        engine: Any = self._trainer.strategy.model
        vars(engine).update(saved["counters"])
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
        if engine.optimizer.loss_scaler.dynamic:
            vars(engine.optimizer.loss_scaler).update(saved["scaler"])
        waiting = saved["waiting_batches"]  # Only where a finished job goes on.
        return [f"DeepSpeed had gradients of {counted(waiting, 'micro-step')} waiting, which are lost"] * bool(waiting)


class DeepSpeedAdapter(FlatAdapter):
    """With bf16, fp16, accumulation and offload to the CPU."""

    machinery = frozenset(
        [
            "_external_params",
            "_original_parameters",
            "applied_pre_backward_ref_cnt",
            "ds_grads_remaining",
            "ds_grads_remaining_stack",
            "ds_inflight_param_registry",
            "ds_recompute_parameters",
            "all_parameters",
            "ds_external_parameters",
            "post_bwd_fn",
            "pre_bwd_fn",
        ]
    )

    def check_settings(self) -> None:
        config = self._trainer.strategy.config  # type: ignore[attr-defined]
        for path, is_refused in _REFUSED.items():
            value = reduce(lambda held, key: held.get(key) if isinstance(held, dict) else None, path.split("."), config)
            if is_refused(value):
                _refuse(f"{path}={value!r}" if not isinstance(value, dict) else path)

    def check_model(self) -> None:
        if self._engine.has_moe_layers:
            _refuse("its mixture-of-experts layers")
        if not hasattr(self._zero, "fp32_partitioned_groups_flat" if self._is_stage_3 else "bit16_groups"):
            _refuse(f"its {type(self._zero).__name__}, which data_types.grad_accum_dtype selects")

    def parts(self) -> dict[str, StatePart[Any]]:
        return {"deepspeed": EngineState(self._trainer)}

    def optimizers(self) -> list[Optimizer]:
        return [getattr(each, "optimizer", each) for each in self._trainer.optimizers]

    def is_accumulating(self) -> bool:
        """The engine counts for itself, and carries an unfinished window over into the next epoch."""
        engine = self._engine
        if not hasattr(engine, "micro_steps"):  # It is made after `setup`.
            return False
        has_gradients = getattr(engine, "losses", None) is not None  # Under manual optimisation.
        return bool(has_gradients or engine.micro_steps % engine.gradient_accumulation_steps())

    def sharded_parameters(self) -> dict[int, Weights]:
        module = self._trainer.lightning_module
        found = {id(each): _own_shard(each) for each in module.parameters() if hasattr(each, "ds_tensor")}
        for _, flat, members in self._partitions():
            found.update({id(parameter): member.within(flat).requires_grad_() for parameter, member in members})
        by_module: dict[int, Weights] = defaultdict(dict)
        for child in module.modules():
            held = dict.items(child._parameters)
            by_module[id(child)] = {name: found[id(each)] for name, each in held if id(each) in found}
        return by_module

    def groups(self, optimizer: Optimizer) -> Groups:
        groups: Groups = [[] for _ in optimizer.param_groups]
        for number, flat, members in self._partitions():
            groups[number].append(Holder(flat, [member for _, member in members]))
        return groups

    def arrange_optimizers(self, layout: OptimizerLayout) -> None:
        """The engine has fixed them."""

    def put_back_weights(self, saved: Weights) -> None:
        """Every rank must call this."""
        zero = self._zero
        if self._is_stage_3:
            for parameter in self._trainer.lightning_module.parameters():
                parameter.ds_active_sub_modules.clear()  # type: ignore[attr-defined]
                parameter.partition()  # type: ignore[attr-defined]
        super().put_back_weights(saved)
        if not self._trainer.optimizers:
            return
        if self._is_stage_3:
            for weights, flat in zip(zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True):
                weights.data.copy_(flat.data)
            zero.checkpoint_event_epilogue()
        else:
            zero.update_lp_params()

    @property
    def _engine(self) -> Any:
        return self._trainer.strategy.model

    @property
    def _zero(self) -> Any:
        return self._engine.optimizer

    @property
    def _is_stage_3(self) -> bool:
        return bool(self._engine.zero_optimization_stage() == 3)

    def _partitions(self) -> Iterator[tuple[int, torch.Tensor, list[tuple[torch.Tensor, Member]]]]:
        """Each flat fp32 tensor with the number of its group, and its parameters. Evaluation has none."""
        if not self._trainer.optimizers:
            return
        zero = self._zero
        names = {id(each): name for name, each in named_parameters(self._trainer.lightning_module).items()}
        if self._is_stage_3:
            for index, flat in enumerate(zero.fp32_partitioned_groups_flat):
                members = []
                at = 0
                for parameter in zero.fp16_groups[index]:
                    members.append((parameter, Member(names[id(parameter)], _stage_3_part(parameter), at)))
                    at += parameter.ds_tensor.ds_numel
                yield zero.sub_group_to_group_id[index], flat, members
        else:
            for index, flat in enumerate(zero.single_partition_of_fp32_groups):
                first = len(flat) * torch.distributed.get_rank(zero.real_dp_process_group[index])
                parameters = zero.bit16_groups[index]
                yield index, flat, [(each, _member(names[id(each)], each, first, len(flat))) for each in parameters]


def _member(name: str, parameter: torch.Tensor, first: int, count: int) -> Member:
    """In stages 1 and 2, a group's parameters are views of one buffer, of which this rank steps `count` items.

    DeepSpeed's own table of these ranges is wrong under `round_robin_gradients`.
    """
    offset = int(parameter.storage_offset())
    start = max(first, offset)
    stop = min(first + count, offset + parameter.numel())
    if start >= stop:
        return Member(name, FlatPart(tuple(parameter.shape), 0, 0), 0)
    return Member(name, FlatPart(tuple(parameter.shape), start - offset, stop - start), start - first)


def _stage_3_part(parameter: Any) -> FlatPart:
    """Each parameter is cut into equal parts, and the last ones are padded."""
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    return FlatPart(tuple(parameter.ds_shape), start, max(0, min(size, parameter.ds_numel - start)))


def _own_shard(parameter: Any) -> torch.Tensor:
    return Member("", _stage_3_part(parameter), 0).within(parameter.ds_tensor)


def _refuse(setting: str) -> None:
    raise UnsupportedError(
        f"PreemptCheckpoint cannot save DeepSpeed's state with {setting}. It works with ZeRO stages 1 to 3, and with "
        "offload to the CPU. Change that, or remove the callback."
    )
