"""Attempts of a job without a Trainer: a CheckpointManager, and states that name their step."""

import torch

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._ranks.ranks import Ranks
from tests.support.training import JOB


def open_job(dirpath, **options):
    return CheckpointManager(PreemptCheckpoint(dirpath, **{"job_id": JOB, **options})._settings, ShardedIO(), Ranks())


def start_attempt(dirpath, **options):
    """Returns a manager that has claimed the job, and the step that it resumed from."""
    manager = open_job(dirpath, **options)
    checkpoint = manager.load_latest()
    step = checkpoint.state["global_step"] if checkpoint else 0
    assert not checkpoint or checkpoint.state["weights"].equal(weights(step))
    manager.claim({"step": step, "restoring_seconds": 0.0})
    manager.await_pruning()
    return manager, step


def weights(step):
    return torch.arange(100.0) + step


def save(manager, *steps):
    for step in steps:
        manager.save({"global_step": step, "weights": weights(step)}, {"step": step}).start()
        manager.wait()
        manager.await_pruning()
    return manager.status()
