"""`ShardedIO` with the interface of a Lightning plugin. The callback saves and loads through one too."""

import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_preempt import _settings as check
from lightning_preempt._bases import CheckpointIO
from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, PreemptError
from lightning_preempt._io import fallback
from lightning_preempt._io.keys import without_our_keys
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._io.rebuild import SAFE_LOAD_FIX
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._io.shards import RankShards
from lightning_preempt._lightning.last_checkpoint import patch_last_lookup
from lightning_preempt._log import log
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store import names, urls
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import MissingObjectError, Store

__all__ = ["ShardedCheckpointIO"]

_ORDINARY_FILE_BYTES = 4 << 30  # Only to set the time limit of a read.


class ShardedCheckpointIO(ShardedIO, CheckpointIO):
    """Writes sharded, checksummed checkpoints in the background. Reads those, and ordinary `.ckpt` files.

    Each path becomes a folder. Saving to it again replaces its checkpoint only once the new one is committed.

    Args:
        weights_only: `False` lets a load run pickled code from the store, as in `torch.load`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """

    def __init__(self, *, weights_only: bool = True, storage_options: dict[str, Any] | None = None) -> None:
        super().__init__(weights_only=check.flag(weights_only, "weights_only"))
        self._storage_options = check.options(storage_options)
        self._last_lookup = patch_last_lookup()
        self._process = os.getpid()
        self._pending: PendingSave | None = None

    @gc_paused()
    def save_checkpoint(self, checkpoint: Any, path: str | os.PathLike[str], storage_options: Any = None) -> None:
        """Waits for the save before this one, copies the state and returns. The state may then change.

        Args:
            checkpoint: Any state tree.
            path: A folder or a URL.
            storage_options: For this save, on top of the plugin's.
        """
        store = self._open(path, storage_options)
        if os.path.isfile(store.url):
            raise ConfigurationError(f"{store} is a file, and a checkpoint is a folder. Move it, or save elsewhere.")
        if not urls.scheme_of(store.url):
            with suppress(OSError):  # The save will report it.
                os.makedirs(os.path.dirname(store.url), exist_ok=True)  # ModelCheckpoint may put a link there at once.
        self.wait()
        shards = self.copy(checkpoint)
        if (unsafe := {**shards.needs_code, **shards.needs_class}) and self._weights_only:
            place, kind = next(iter(unsafe.items()))
            log.warning(f"Loading {store} will be refused, because {place} is a {kind}. {SAFE_LOAD_FIX}")
        step = checkpoint.get("global_step") if isinstance(checkpoint, dict) else None
        self._enqueue(lambda save: self._replace(Job(store), shards, max(step, 0) if type(step) is int else 0, save))

    def wait(self) -> None:
        """Blocks until what was saved is committed, and raises what went wrong."""
        if pending := self._own_pending():
            pending.wait()
            self._pending = None
            if error := pending.status().error:
                raise error

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """Returns the verified state.

        Args:
            path: What was saved to, a job's or a checkpoint's URL, or an ordinary file.
            map_location: A device for the tensors. By default they come back on the CPU.
            weights_only: For this load, in place of the plugin's.
        """
        self.wait()
        weights_only = self._weights_only if weights_only is None else weights_only
        if urls.scheme_of(os.fspath(path)) in ("http", "https"):
            return torch.hub.load_state_dict_from_url(os.fspath(path), map_location="cpu", weights_only=weights_only)
        store = self._open(path)
        if not fallback.is_ours(store):
            return torch.load(_ordinary_file(store), map_location=map_location or "cpu", weights_only=weights_only)
        state = without_our_keys(fallback.load(store, LoadOptions(weights_only)).state)
        if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
            return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to(map_location))
        return state

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deletes what is at `path` once a save in flight is committed, so there is never a moment with neither."""
        store = self._open(path)
        pending = self._own_pending()
        is_saving = pending and pending.status().is_running
        self._enqueue(lambda _: _remove(Job(store)))
        if not is_saving:
            self.wait()

    def teardown(self) -> None:
        """Waits as `wait` does, and frees the memory that holds the copy."""
        self.wait()
        self.release()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), **dict.fromkeys(("_last_lookup", "_copier", "_writer", "_pending"))}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _last_lookup=patch_last_lookup())
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.connect(Ranks())
        self._process = os.getpid()
        self._pending = None

    def _own_pending(self) -> PendingSave | None:
        if self._process != os.getpid():  # A fork has none of the threads.
            self._start_afresh()
        return self._pending

    def _enqueue(self, task: Callable[[PendingSave], None]) -> None:
        """Runs `task` in the background, once the one before it has succeeded."""
        before = self._pending

        def run(save: PendingSave) -> None:
            if before and before.wait() and (earlier_error := before.status().error):
                raise earlier_error
            try:
                task(save)
            except PreemptError as error:
                log.error(str(error))  # At once, since `wait` may come much later or never.
                raise

        self._pending = PendingSave(run)
        self._pending.start()

    def _replace(self, job: Job, shards: RankShards, step: int, save: PendingSave) -> None:
        """The path is a job of its own that keeps one checkpoint."""
        history = job.history()
        _refuse_real_job(job, bool(history.recorded_attempts))
        history = job.prune(history, history.abandoned(history.next_attempt(), fit=1))
        name = names.CheckpointName(history.next_attempt(), history.next_sequence(), fit=1, step=step)
        with self.upload(shards, job.folder(name), {"step": step}, save):
            replaced = sorted(filter(name.replaces, history.files))
        job.prune(history, replaced)

    def _find_last(self, places: list[tuple[str, str]], ask_lightning: Callable[[], str | None]) -> str | None:
        """The newest committed checkpoint in these folders whose name matches that folder's pattern."""
        self.wait()
        found = []
        for folder, pattern in places:
            store = self._open(folder)
            for key in store.list():
                if match := re.fullmatch(rf"(({pattern})/{names.CHECKPOINTS}/[^/]+)/{names.MANIFEST}", key):
                    with suppress(CheckpointNotFoundError):
                        found.append((read_manifest(store / match[1]).summary["time"], (store / match[2]).url))
        if found:
            return max(found)[1]
        theirs = ask_lightning()
        return None if theirs and os.path.isdir(theirs) and not Job(self._open(theirs)).history().committed else theirs

    def _open(self, path: str | os.PathLike[str], storage_options: object = None) -> Store:
        return Store.open(urls.normalize(path, "path"), {**self._storage_options, **check.options(storage_options)})


def for_callback(*, weights_only: bool) -> ShardedCheckpointIO:
    """One that is no Trainer's plugin, and so leaves Lightning's search for `ckpt_path="last"` alone."""
    sharded_io = ShardedCheckpointIO(weights_only=weights_only)
    del sharded_io._last_lookup
    return sharded_io


def _remove(job: Job) -> None:
    _refuse_real_job(job, bool(job.recorded_attempts()))
    if fallback.is_ours(job.store):
        job.delete()
    elif not os.path.isdir(job.store.url):
        parent, name = _split(job.store)
        parent.delete(name)


def _refuse_real_job(job: Job, is_real: bool) -> None:
    if is_real:
        raise ConfigurationError(f"{job.store} is the folder of a PreemptCheckpoint job. Choose another path.")


def _ordinary_file(store: Store) -> str | io.BytesIO:
    if urls.scheme_of(store.url):
        parent, name = _split(store)
        with suppress(MissingObjectError):
            return io.BytesIO(parent.get(name, _ORDINARY_FILE_BYTES))
    elif os.path.isfile(store.url):
        return store.url
    raise CheckpointNotFoundError(f"There is no checkpoint at {store}.")


def _split(store: Store) -> tuple[Store, str]:
    parent, _, name = store.url.rpartition("/")
    return Store.open(parent or "/", store.storage_options), name
