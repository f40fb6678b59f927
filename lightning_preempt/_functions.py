"""The public functions. Only `load_checkpoint` imports torch, and only when it is called."""

import os
from dataclasses import dataclass
from typing import Any

from lightning_preempt._platforms import identity
from lightning_preempt._store import urls
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint. Its bytes have not been verified."""

    url: str
    step: int


def list_checkpoints(
    job_url: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
) -> list[CheckpointInfo]:
    """Returns a job's committed checkpoints, newest first. A store that cannot be read is an error, never empty."""
    job = Job(Store.open(urls.normalize(job_url, "job_url"), storage_options))
    return [CheckpointInfo(job.folder(name).url, name.step) for name in job.history().committed]


def load_checkpoint(
    url: str | os.PathLike[str], *, weights_only: bool = True, storage_options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the verified Lightning checkpoint at a checkpoint's URL, or a job's newest valid one, on the CPU.

    What differs between ranks, such as batch-norm statistics, is rank 0's.
    """
    from lightning_preempt._resume.keys import without_our_keys
    from lightning_preempt._transfer.ranks import Ranks
    from lightning_preempt._transfer.reader import Reading
    from lightning_preempt._transfer.recovery import load

    store = Store.open(urls.normalize(url), storage_options)
    checkpoint: dict[str, Any] = without_our_keys(load(store, Reading(Ranks(), weights_only)).state)
    return checkpoint


def job_id() -> str:
    """Returns the ID that `PreemptCheckpoint` detects, or "default". It is safe as a logger's `version=` or `id=`."""
    found = identity.detect(fallback="default")
    assert found is not None
    return identity.folder_name(found.value)
