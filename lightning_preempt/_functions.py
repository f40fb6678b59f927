"""The public functions. Only `load_checkpoint` imports torch, and only when it is called."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_preempt._errors import CheckpointNotFoundError, DamagedCheckpointError, IncompatibleCheckpointError
from lightning_preempt._platforms import job_ids
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Summary
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import PARALLEL_REQUESTS
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._store.unexpanded import open_as_typed


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint. Its bytes have not been verified.

    Attributes:
        url: Its folder, as `load_checkpoint` and `ckpt_path` take it.
        step: The Trainer's `global_step` when it was taken.
        epoch: Its `current_epoch`. `None` if the manifest cannot be read, or the plugin wrote it.
        finished: Whether the training had ended.
    """

    url: str
    step: int
    epoch: int | None = None
    finished: bool = False


def list_checkpoints(
    job_url: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> list[CheckpointInfo]:
    """Returns a job's committed checkpoints, newest first. A store that cannot be read is an error, never empty.

    Args:
        job_url: A job's folder, such as `PreemptCheckpoint.job_url`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """
    job = Job(open_as_typed(job_url, "job_url", storage_options))
    history = job.history()

    def describe(name: CheckpointName) -> CheckpointInfo | None:
        folder = job.folder(name)
        summary = Summary()
        try:
            with suppress(DamagedCheckpointError, IncompatibleCheckpointError):
                summary = read_manifest(folder, history.files[name], check_sizes=False).summary
        except CheckpointNotFoundError:
            return None  # The running job has pruned it.
        return CheckpointInfo(folder.url, name.step, summary.get("epoch"), bool(summary.get("finished")))

    found = list(filter(None, in_parallel(describe, history.committed, PARALLEL_REQUESTS)))
    # Whatever replaced them is newer than the listing.
    return found if found or not history.committed else list_checkpoints(job_url, storage_options=storage_options)


def load_checkpoint(
    url: str | os.PathLike[str], *, weights_only: bool = True, storage_options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the verified Lightning checkpoint at a checkpoint's URL, or a job's newest valid one, on the CPU.

    In a script that has trained in that job, the job's URL means the training that it ran last.
    What differs between ranks, such as batch-norm statistics, is rank 0's.

    Args:
        url: The folder of a checkpoint or of a job.
        weights_only: `False` lets the load run pickled code from the store, as in `torch.load`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """
    from lightning_preempt._io.fallback import load
    from lightning_preempt._io.keys import without_our_keys
    from lightning_preempt._io.reader import LoadOptions

    store = open_as_typed(url, "url", storage_options)
    return without_our_keys(load(store, LoadOptions(weights_only)).state)


def job_id() -> str:
    """Returns the ID that `PreemptCheckpoint` detects. It is safe as a logger's `version=` or `id=`."""
    return job_ids.folder_name(job_ids.detect().value)
