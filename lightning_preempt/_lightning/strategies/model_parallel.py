"""The adapter for ModelParallelStrategy: FSDP2 and tensor parallelism."""

from lightning_preempt._io.keys import StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.strategies.adapter import StrategyAdapter
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._state import optimizers, sharding


class ModelParallelAdapter(StrategyAdapter):
    """Saves and loads the DTensors as they are, which the strategy itself would gather or rename."""

    def prepare_save(self) -> None:
        sharding.reshard(self._trainer.lightning_module)

    def local_state(self, ranks: Ranks) -> StateTree:
        trainer = self._trainer
        with Patches() as patches:
            patches.set(trainer.strategy, "optimizer_state", optimizers.local_state)
            patches.set(trainer.strategy, "lightning_module_state_dict", trainer.lightning_module.state_dict)
            return trainer._checkpoint_connector.dump_checkpoint(False)

    def accept_local_state(self, state: StateTree, patches: Patches) -> None:
        strategy = self._trainer.strategy
        base = import_from(self._trainer, "strategies").Strategy
        patches.wrap(
            strategy, "load_model_state_dict", lambda _, *a, **k: base.load_model_state_dict(strategy, *a, **k)
        )
        patches.wrap(
            strategy, "load_optimizer_state_dict", lambda _, state: base.load_optimizer_state_dict(strategy, state)
        )
        super().accept_local_state(state, patches)

    def templates(self) -> Templates:
        return sharding.templates(self._trainer.lightning_module, self._trainer.optimizers)
