"""Loads a checkpoint or a job that the user names, if it is one of ours."""

import os

from lightning_preempt._errors import ConfigurationError, StoreError
from lightning_preempt._io.fallback import is_ours
from lightning_preempt._io.paths import refuse_folder_of_jobs
from lightning_preempt._io.reader import Checkpoint, LoadTarget
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._settings import Settings
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store
from lightning_preempt._visits import training_meant_by


def load_if_ours(
    path: object, settings: Settings, io: ShardedIO, ranks: Ranks, target: LoadTarget
) -> Checkpoint | None:
    """Anything else is the framework's business."""
    if not path or not isinstance(path, str | os.PathLike):
        return None
    try:
        url = urls.normalize(path, "ckpt_path")
    except ConfigurationError:
        return None
    options = settings.storage_options if urls.is_same_kind(url, settings.dirpath) else None
    try:
        store = ranks.on_all(lambda: Store.open(url, options))
        if not ranks.on_first(lambda: is_ours(store)):
            ranks.on_first(lambda: refuse_folder_of_jobs(store, "ckpt_path"))
            return None
    except StoreError:
        if url.endswith((".ckpt", ".pt", ".pth")):  # A file may be readable where nothing can be listed.
            return None
        raise
    is_own_job = url == settings.job_url
    return io.load(store, target, training_meant_by(url, settings.origin, settings.callback if is_own_job else None))
