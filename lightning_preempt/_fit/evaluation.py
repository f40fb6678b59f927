"""Lets `validate`, `test` and `predict` take one of our checkpoints as `ckpt_path`."""

from collections.abc import Callable
from typing import Any

from lightning_preempt._fit.settings import Settings
from lightning_preempt._fit.start import load_ckpt_path
from lightning_preempt._resume import strategies
from lightning_preempt._resume.keys import without_our_keys
from lightning_preempt._resume.model import align_compiled_names
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.run_files import follow_best_model
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Reading


def accept_our_checkpoints(trainer: Any, settings: Settings, patches: Patches) -> None:
    def load_checkpoint(load_ordinary: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        # Each rank loads alone and gets rank 0's state, as from an ordinary checkpoint.
        loaded = load_ckpt_path(path, Reading(Ranks(), settings.weights_only, strategies.templates(trainer)), settings)
        checkpoint = without_our_keys(loaded.state) if loaded else load_ordinary(path, *args, **kwargs)
        if loaded:
            align_compiled_names(checkpoint, trainer.lightning_module)
            strategies.load_plainly(trainer, patches)
        follow_best_model(trainer, path, checkpoint)
        return checkpoint

    patches.wrap(trainer.strategy, "load_checkpoint", load_checkpoint)
