"""Lets `ckpt_path` be one of our checkpoints or jobs: as a fit's warm start, and to validate, test or predict."""

import os
from collections.abc import Callable

from lightning_preempt._artifacts.sources import follow_best_model
from lightning_preempt._bases import Trainer
from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._io.fallback import is_ours
from lightning_preempt._io.keys import KEY, StateTree, without_our_keys
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter, adapter_for
from lightning_preempt._patches import Patches
from lightning_preempt._settings import Settings
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store
from lightning_preempt.checkpoint_io import ShardedCheckpointIO


def load_warm_start(ckpt_path: object, settings: Settings, ranks: Ranks, target: LoadTarget) -> Checkpoint | None:
    checkpoint = _load_if_ours(ckpt_path, settings, ranks, target)
    if checkpoint and KEY in checkpoint.state:
        checkpoint.state[KEY]["should_stop"] = False  # That was another job's decision.
    return checkpoint


def accept_for_evaluation(trainer: Trainer, settings: Settings, patches: Patches) -> None:
    strategy = adapter_for(trainer, default=StrategyAdapter)

    def load_checkpoint(
        load_ordinary: Callable[..., StateTree], path: str, *args: object, **kwargs: object
    ) -> StateTree:
        # Each rank loads alone and gets rank 0's state, as from an ordinary checkpoint.
        target = LoadTarget(strategy.templates(), Script(trainer, strategy, ()).classes())
        if checkpoint := _load_if_ours(path, settings, Ranks(), target):
            state = without_our_keys(checkpoint.state)
            strategy.accept_local_state(state, patches)
        else:
            state = load_ordinary(path, *args, **kwargs)
        follow_best_model(trainer, path, state)
        return state

    patches.wrap(trainer.strategy, "load_checkpoint", load_checkpoint)


def _load_if_ours(ckpt_path: object, settings: Settings, ranks: Ranks, target: LoadTarget) -> Checkpoint | None:
    """Anything else is Lightning's business."""
    if not ckpt_path or not isinstance(ckpt_path, str | os.PathLike):
        return None
    try:
        url = urls.normalize(ckpt_path, "ckpt_path")
    except ConfigurationError:
        return None
    same_kind = urls.is_same_kind(url, settings.dirpath)
    try:
        store = ranks.on_all(lambda: Store.open(url, settings.storage_options if same_kind else None))
        if not ranks.on_first(lambda: is_ours(store)):
            return None
    except StoreError:
        if url.endswith((".ckpt", ".pt", ".pth")):  # A file may be readable where nothing can be listed.
            return None
        raise
    return ShardedCheckpointIO._across(ranks)._load(store, settings.weights_only, target)
