"""How a rank gets at its own state, where every rank holds the whole model: on one device, and under DDP."""

from collections.abc import Callable

from torch.optim import Optimizer

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._patches import Patches
from lightning_preempt._state import optimizers


class StrategyAdapter:
    """A strategy that shards the model gets a subclass, and a row in `ADAPTERS`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def prepare_save(self) -> None:
        """Runs before anything is captured."""

    def local_state(self) -> StateTree:
        """Lightning's checkpoint with this rank's own shards as they are, and nothing gathered or copied."""

        def optimizer_state(theirs: Callable[[Optimizer], object], optimizer: Optimizer) -> object:
            return optimizers.local_state(optimizer) if optimizers.zero_partition(optimizer) else theirs(optimizer)

        with Patches() as patches:
            if any(map(optimizers.zero_partition, self._trainer.optimizers)):
                patches.wrap(self._trainer.strategy, "optimizer_state", optimizer_state)
            return self._trainer._checkpoint_connector.dump_checkpoint(False)

    def accept_local_state(self, state: StateTree, patches: Patches) -> None:
        """Makes Lightning's own restore take back what `local_state` gave."""
        if optimizers.has_zero_partitions(state):
            patches.wrap(self._trainer.strategy, "load_optimizer_state_dict", self._load_optimizers)

    def templates(self) -> Templates | None:
        """Tells a load which part of each stored tensor this rank needs. `None` loads them whole."""
        return None

    def check_resizable(self, state: StateTree, ranks: int) -> None:
        before = state[KEY]["ranks"]
        if before != ranks and optimizers.has_zero_partitions(state):
            raise IncompatibleCheckpointError(
                f"The checkpoint holds a ZeroRedundancyOptimizer that is split over {before} ranks, and cannot be "
                f"resumed on {ranks}. Run it on {before} again."
            )

    def data_parallel_rank(self) -> tuple[int, int]:
        """Which share of the data this rank sees, and of how many."""
        sampler = getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}
        return int(sampler.get("rank", 0)), int(sampler.get("num_replicas", 1))

    def _load_optimizers(self, theirs: Callable[[StateTree], None], state: StateTree) -> None:
        if not optimizers.has_zero_partitions(state):
            theirs(state)
            return
        for optimizer, saved in zip(self._trainer.strategy.optimizers, state["optimizer_states"], strict=False):
            optimizers.load_local_state(optimizer, saved)
