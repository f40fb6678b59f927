"""The public functions. Only `load_checkpoint` imports torch, and only when it is called."""

import os
from dataclasses import dataclass
from typing import Any

from lightning_preempt._platforms import job_ids
from lightning_preempt._store.job import Job
from lightning_preempt._store.unexpanded import open_as_typed


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint. Its bytes have not been verified.

    Attributes:
        url: Its folder, as `load_checkpoint` and `ckpt_path` take it.
        step: The Trainer's `global_step` when it was taken.
    """

    url: str
    step: int


def list_checkpoints(
    job_url: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> list[CheckpointInfo]:
    """Returns a job's committed checkpoints, newest first. A store that cannot be read is an error, never empty.

    Args:
        job_url: A job's folder, such as `PreemptCheckpoint.job_url`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """
    job = Job(open_as_typed(job_url, "job_url", storage_options))
    return [CheckpointInfo(job.folder(name).url, name.step) for name in job.history().committed]


def load_checkpoint(
    url: str | os.PathLike[str], *, weights_only: bool = True, storage_options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the verified Lightning checkpoint at a checkpoint's URL, or a job's newest valid one, on the CPU.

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
    """Returns the ID that `PreemptCheckpoint` detects, or "default". It is safe as a logger's `version=` or `id=`."""
    found = job_ids.detect(fallback="default")
    assert found is not None
    return job_ids.folder_name(found.value)
