"""Exact resume from blob storage for PyTorch Lightning jobs on machines that vanish."""

import importlib
from typing import TYPE_CHECKING

from lightning_preempt._errors import (
    CheckpointNotFoundError,
    ConfigurationError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    PreemptError,
    StoreError,
    SupersededError,
)

if TYPE_CHECKING:
    from lightning_preempt._functions import job_id, list_checkpoints, load_checkpoint
    from lightning_preempt.callback import PreemptCheckpoint
    from lightning_preempt.checkpoint_io import ShardedCheckpointIO
    from lightning_preempt.loop import PreemptLoop

__all__ = [
    "CheckpointNotFoundError",
    "ConfigurationError",
    "DamagedCheckpointError",
    "IncompatibleCheckpointError",
    "PreemptCheckpoint",
    "PreemptError",
    "PreemptLoop",
    "ShardedCheckpointIO",
    "StoreError",
    "SupersededError",
    "job_id",
    "list_checkpoints",
    "load_checkpoint",
]

# Imported on first use, so that looking at a store does not wait for torch, and no Trainer waits for us.
_LAZY = {
    "PreemptCheckpoint": "callback",
    "ShardedCheckpointIO": "checkpoint_io",
    "PreemptLoop": "loop",
    **dict.fromkeys(("job_id", "list_checkpoints", "load_checkpoint"), "_functions"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
