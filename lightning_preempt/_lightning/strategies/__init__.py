"""One adapter for each strategy that we can protect."""

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import UnsupportedError
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.strategies.adapter import StrategyAdapter as StrategyAdapter
from lightning_preempt._lightning.strategies.deepspeed import DeepSpeedAdapter
from lightning_preempt._lightning.strategies.fsdp import FsdpAdapter
from lightning_preempt._lightning.strategies.model_parallel import ModelParallelAdapter

# By the name of Lightning's class. The first that a strategy is an instance of counts, and `None` refuses it.
ADAPTERS: dict[str, type[StrategyAdapter] | None] = {
    "DeepSpeedStrategy": DeepSpeedAdapter,
    "FSDPStrategy": FsdpAdapter,
    "SingleDeviceXLAStrategy": None,
    "XLAStrategy": None,
    "ModelParallelStrategy": ModelParallelAdapter,
    "DDPStrategy": StrategyAdapter,
    "SingleDeviceStrategy": StrategyAdapter,
}


def adapter_for(trainer: Trainer, default: type[StrategyAdapter] | None = None) -> StrategyAdapter:
    """Without a `default`, refuses a strategy that we would only pretend to protect."""
    kinds = import_from(trainer, "strategies")
    matches = (adapter for name, adapter in ADAPTERS.items() if isinstance(trainer.strategy, getattr(kinds, name)))
    if adapter := next(matches, None) or default:
        return adapter(trainer)
    raise UnsupportedError(
        f"PreemptCheckpoint cannot protect a run under {type(trainer.strategy).__name__}. It works on a single device, "
        "and under DDP, FSDPStrategy, DeepSpeedStrategy and ModelParallelStrategy. Change the strategy, "
        "or remove the callback."
    )
