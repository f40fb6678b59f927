"""The adapter for ModelParallelStrategy: FSDP2 and tensor parallelism."""

import re

from lightning_preempt._io.flatten import tensor_name
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.strategies.adapter import StrategyAdapter
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._state import optimizers
from lightning_preempt._state.module import named_parameters, plain_name
from lightning_preempt._values import dtensors

_OPTIMIZER_STATE = re.compile(r"optimizer_states/(\d+)/state/([^/]+)/")


class ModelParallelAdapter(StrategyAdapter):
    """Saves and loads the DTensors as they are, which the strategy itself would gather or rename."""

    def prepare_save(self) -> None:
        """After a forward pass alone, as in validation, FSDP2's root still shows its gathered parameters."""
        for module in self._trainer.lightning_module.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()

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
        """Pairs stored tensors with the live DTensors whose layout they must take, on whatever mesh this is."""
        self.prepare_save()
        module = self._trainer.lightning_module
        tensors = [*module.state_dict().items(), *named_parameters(module).items()]
        live = {tensor_name(plain_name(key)): tensor for key, tensor in tensors if dtensors.is_distributed(tensor)}
        optimized = [[p for group in each.param_groups for p in group["params"]] for each in self._trainer.optimizers]

        def find(name: str, shape: tuple[int, ...], was_distributed: bool) -> "dtensors.DTensor | None":
            own = live.get(plain_name(name.rpartition("/")[2]))
            if name.startswith(("state_dict/", f"{KEY}/model/gradients/")):
                candidates = [own]
            elif (match := _OPTIMIZER_STATE.match(name)) and not match[2].isdigit():  # From FSDP or DeepSpeed.
                candidates = [live.get(match[2])]
            elif match:
                which = int(match[1])
                index = int(match[2])
                candidates = [p for parameters in optimized[which : which + 1] for p in parameters[index : index + 1]]
                candidates += live.values() if was_distributed else []  # An edit may have regrouped them.
            else:  # A callback's copy of a parameter, say.
                candidates = [own, *live.values()] if was_distributed else []
            return next((each for each in candidates if dtensors.is_distributed(each) and each.shape == shape), None)

        return find
