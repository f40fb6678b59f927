"""Lets the `ckpt_path` of `validate`, `test` and `predict` be one of our checkpoints or jobs."""

from collections.abc import Callable

from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree, without_our_keys
from lightning_preempt._io.reader import LoadTarget
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._lightning.artifacts import follow_best_model
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter, adapter_for
from lightning_preempt._patches import Patches
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.warm_start import load_if_ours
from lightning_preempt._settings import Settings


def accept_for_evaluation(trainer: Trainer, settings: Settings, io: ShardedIO, patches: Patches) -> None:
    strategy = adapter_for(trainer, default=StrategyAdapter)

    def load_checkpoint(
        load_ordinary: Callable[..., StateTree], path: str, *args: object, **kwargs: object
    ) -> StateTree:
        # Each rank loads alone and gets rank 0's state, as from an ordinary checkpoint.
        target = LoadTarget(strategy.templates(), Script(trainer, strategy).classes())
        checkpoint = load_if_ours(path, settings, io, Ranks(), target)
        if checkpoint:
            state = without_our_keys(checkpoint.state)
            strategy.accept_local_state(state, patches)
        else:
            state = load_ordinary(path, *args, **kwargs)
        follow_best_model(trainer, path, state)
        return state

    patches.wrap(trainer.strategy, "load_checkpoint", load_checkpoint)
