"""How a rank gets at its own state, where every rank holds the whole model: on one device, and under DDP."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_preempt._bases import Trainer
from lightning_preempt._errors import IncompatibleCheckpointError
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._io.reader import Templates
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._state import optimizers, weights
from lightning_preempt._state.module import align_compiled_names, named_parameters
from lightning_preempt._state.optimizers import OptimizerLayout
from lightning_preempt._state.part import StatePart
from lightning_preempt._state.weights import Weights


class StrategyAdapter:
    """A strategy that shards the model gets a subclass, and a row in `ADAPTERS`."""

    saves_within_accumulation = True  # As a validation may ask for.
    shards_gradients = False  # Then those that wait for their step are of no use to other ranks.
    machinery: frozenset[str] = frozenset()  # The strategy's own attributes on the script's modules.

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    # What it cannot save.

    def check_settings(self) -> None:
        """Runs in `setup`."""

    def check_model(self) -> None:
        """Runs once the model is wrapped, before anything is loaded."""

    def check_resizable(self, state: StateTree, ranks: int) -> None:
        before = state[KEY]["ranks"]
        if before != ranks and optimizers.has_zero_partitions(state):
            raise IncompatibleCheckpointError(
                f"The checkpoint holds an optimizer whose state is split over {before} ranks, and cannot be "
                f"resumed on {ranks}. Run it on {before} again."
            )

    # This rank's view of the training.

    def weights(self) -> Weights:
        """Parameters and persistent buffers, by their names in the unwrapped module."""
        return weights.live_weights(self._trainer.lightning_module)

    def parameters(self) -> Weights:
        """Each once."""
        return dict(named_parameters(self._trainer.lightning_module))

    def state_dict(self) -> dict[str, Any]:
        return self._trainer.lightning_module.state_dict()

    def optimizers(self) -> list[Optimizer]:
        """Those that hold the state, without the strategy's wrapper."""
        return self._trainer.optimizers

    def optimizer_layout(self) -> OptimizerLayout:
        return optimizers.layout_of(self._trainer.lightning_module, self.optimizers())

    def stepped_tensors(self) -> list[torch.Tensor]:
        """Without those of a layer that has been replaced, which may stay in its optimizer."""
        own = {id(each) for each in self._trainer.lightning_module.parameters() if not is_lazy(each)}
        found = (
            each for optimizer in self.optimizers() for group in optimizer.param_groups for each in group["params"]
        )
        return [each for each in found if id(each) in own]

    def is_accumulating(self) -> bool:
        """Whether gradients of the batches so far still wait for their optimizer step."""
        epoch_loop = self._trainer.fit_loop.epoch_loop
        in_window = epoch_loop.batch_progress.current.ready % self._trainer.accumulate_grad_batches != 0
        return in_window and not epoch_loop._num_ready_batches_reached()

    def data_parallel_rank(self) -> tuple[int, int]:
        """Which share of the data this rank sees, and of how many."""
        sampler = getattr(self._trainer.strategy, "distributed_sampler_kwargs", None) or {}
        return int(sampler.get("rank", 0)), int(sampler.get("num_replicas", 1))

    # A save.

    def prepare_save(self) -> None:
        """Runs before anything is captured."""

    def parts(self) -> dict[str, StatePart[Any]]:
        """The strategy's own state."""
        return {}

    def local_state(self, ranks: Ranks) -> StateTree:
        """Lightning's checkpoint with this rank's own shards as they are, and nothing gathered or copied."""

        def optimizer_state(theirs: Callable[[Optimizer], object], optimizer: Optimizer) -> object:
            return optimizers.local_state(optimizer) if optimizers.zero_partition(optimizer) else theirs(optimizer)

        with Patches() as patches:
            if any(map(optimizers.zero_partition, self._trainer.optimizers)):
                patches.wrap(self._trainer.strategy, "optimizer_state", optimizer_state)
            return self._trainer._checkpoint_connector.dump_checkpoint(False)

    # A resume.

    def templates(self) -> Templates | None:
        """Tells a load which part of each stored tensor this rank needs. `None` loads them whole."""
        return None

    def accept_local_state(self, state: StateTree, patches: Patches) -> None:
        """Makes Lightning's own restore take back what `local_state` gave."""
        align_compiled_names(state, self._trainer.lightning_module)
        if optimizers.has_zero_partitions(state):
            patches.wrap(self._trainer.strategy, "load_optimizer_state_dict", self._load_optimizers)

    def put_back_weights(self, saved: Weights) -> None:
        weights.put_back(self._trainer.lightning_module, saved)

    def arrange_optimizers(self, layout: OptimizerLayout) -> None:
        optimizers.apply_layout(self._trainer.lightning_module, self.optimizers(), layout)

    def put_back_optimizer(self, index: int, saved: StateTree, *, is_loaded: bool) -> bool:
        """By value. Tells whether `saved` fits that optimizer."""
        if not optimizers.fits(optimizer := self.optimizers()[index], saved):
            return False
        if not is_loaded:
            optimizers.load_local_state(optimizer, saved)
        optimizers.put_back(optimizer, saved)
        return True

    def _load_optimizers(self, theirs: Callable[[StateTree], None], state: StateTree) -> None:
        if not optimizers.has_zero_partitions(state):
            theirs(state)
            return
        for optimizer, saved in zip(self._trainer.strategy.optimizers, state["optimizer_states"], strict=False):
            optimizers.load_local_state(optimizer, saved)
