"""The format as a Lightning plugin, and as a way to save any state tree."""

import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_preempt._bases import CheckpointIO
from lightning_preempt._errors import CheckpointNotFoundError, ConfigurationError, PreemptError
from lightning_preempt._fit import settings as check
from lightning_preempt._log import log
from lightning_preempt._resume.keys import DISPENSABLE, without_our_keys
from lightning_preempt._resume.last import teach_lightning
from lightning_preempt._store import names, urls
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.job import Job
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import MissingObjectError, Store
from lightning_preempt._tensors.flatten import flatten
from lightning_preempt._tensors.garbage import uncollected
from lightning_preempt._tensors.rebuild import SAFE_LOAD_FIX
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Reading
from lightning_preempt._transfer.recovery import is_ours, load
from lightning_preempt._transfer.share import Share
from lightning_preempt._transfer.writer import Writer

__all__ = ["ShardedCheckpointIO"]

_ORDINARY_FILE_BYTES = 4 << 30  # Only to set the time limit of a read.


class ShardedCheckpointIO(CheckpointIO):
    """Writes sharded, checksummed checkpoints in the background. Reads those, and ordinary `.ckpt` files.

    Each path becomes a folder. Saving to it again replaces its checkpoint only once the new one is committed.

    Args:
        weights_only: `False` lets a load run pickled code from the store, as in `torch.load`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """

    def __init__(self, *, weights_only: bool = True, storage_options: dict[str, Any] | None = None) -> None:
        self._weights_only = check.flag(weights_only, "weights_only")
        self._storage_options = check.options(storage_options)
        self._writer: Writer | None = None
        self._writer_process = 0
        teach_lightning()

    @uncollected()
    def save_checkpoint(self, checkpoint: Any, path: str | os.PathLike[str], storage_options: Any = None) -> None:
        """Waits for the save before this one, copies the state and returns. The state may then change."""
        store = self._open(path, storage_options)
        if os.path.isfile(store.url):
            raise ConfigurationError(f"{store} is a file, and a checkpoint is a folder. Move it, or save elsewhere.")
        if not urls.scheme_of(store.url):
            with suppress(OSError):  # The save will report it.
                os.makedirs(os.path.dirname(store.url), exist_ok=True)  # ModelCheckpoint may put a link there at once.
        self.wait()
        state = flatten(checkpoint, DISPENSABLE)
        if state.needs_code and self._weights_only:
            place, kind = next(iter(state.needs_code.items()))
            log.warning(f"Loading {store} will be refused, because {place} is a {kind}. {SAFE_LOAD_FIX}")
        step = checkpoint.get("global_step") if isinstance(checkpoint, dict) else None
        writer = self._own_writer()
        share = writer.stage(state)
        del state  # Freeing a tensor yields the GIL, which is slow to come back once the upload has begun.
        self._start(lambda: _replace(writer, share, Job(store), step if type(step) is int and step > 0 else 0))

    def wait(self) -> None:
        """Blocks until what was saved is committed, and raises what went wrong."""
        self._own_writer().wait()

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = None, weights_only: bool | None = None
    ) -> Any:
        """Tensors come back on the CPU, unless `map_location` is a device."""
        self.wait()
        weights_only = self._weights_only if weights_only is None else weights_only
        if urls.scheme_of(os.fspath(path)) in ("http", "https"):
            return torch.hub.load_state_dict_from_url(os.fspath(path), map_location="cpu", weights_only=weights_only)
        store = self._open(path)
        if not is_ours(store):
            return _load_file(store, map_location or "cpu", weights_only)
        state = without_our_keys(load(store, Reading(Ranks(), weights_only)).state)
        if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
            return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to(map_location))
        return state

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Takes effect once a save in flight is committed, so that there is never a moment with neither."""
        store = self._open(path)
        is_saving = self._own_writer().busy
        self._start(lambda: _remove(Job(store)))
        if not is_saving:
            self.wait()

    def teardown(self) -> None:
        self.wait()
        self._own_writer().release()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        teach_lightning()

    def _find_last(self, places: list[tuple[str, str]], ask_lightning: Callable[[], str | None]) -> str | None:
        """The newest committed checkpoint in these folders whose name matches that folder's pattern."""
        self.wait()
        found = []
        for folder, pattern in places:
            store = self._open(folder)
            for key in store.list():
                if match := re.fullmatch(rf"(({pattern})/{names.CHECKPOINTS}/[^/]+)/{names.MARKER}", key):
                    found.append((read_manifest(store / match[1]).summary["time"], (store / match[2]).url))
        if found:
            return max(found)[1]
        theirs = ask_lightning()
        return None if theirs and os.path.isdir(theirs) and not Job(self._open(theirs)).history().committed else theirs

    def _open(self, path: str | os.PathLike[str], storage_options: Any = None) -> Store:
        return Store.open(urls.normalize(path, "path"), {**self._storage_options, **check.options(storage_options)})

    def _own_writer(self) -> Writer:
        if self._writer is None or self._writer_process != os.getpid():  # A fork has none of the threads.
            self._writer, self._writer_process = Writer(Ranks()), os.getpid()
        return self._writer

    def _start(self, task: Callable[[], None]) -> None:
        def logged() -> None:
            try:
                task()
            except PreemptError as error:
                log.error(str(error))  # At once, since `wait` may come much later or never.
                raise

        self._own_writer().start(logged)


def _replace(writer: Writer, share: Share, job: Job, step: int) -> None:
    """The path is a job of its own that keeps one checkpoint."""
    history = job.history()
    _refuse_real_job(job, bool(history.recorded_attempts))
    name = CheckpointName(history.next_attempt(), history.next_sequence(), fit=1, step=step)
    writer.store(share, job.folder(name), {"step": step}, lambda manifest: job.note_manifest(name, manifest))
    job.prune(name, keep_last=1)


def _remove(job: Job) -> None:
    _refuse_real_job(job, bool(job.recorded_attempts()))
    if is_ours(job.store):
        job.delete()
    elif not os.path.isdir(job.store.url):
        parent, name = _split(job.store)
        parent.delete(name)


def _refuse_real_job(job: Job, is_real: bool) -> None:
    if is_real:
        raise ConfigurationError(f"{job.store} is the folder of a PreemptCheckpoint job. Choose another path.")


def _load_file(store: Store, map_location: Any, weights_only: bool) -> Any:
    source: Any = store.url
    if urls.scheme_of(store.url):
        parent, name = _split(store)
        try:
            source = io.BytesIO(parent.get(name, _ORDINARY_FILE_BYTES))
        except MissingObjectError:
            source = None
    if source is None or (source == store.url and not os.path.isfile(source)):
        raise CheckpointNotFoundError(f"There is no checkpoint at {store}.")
    return torch.load(source, map_location=map_location, weights_only=weights_only)


def _split(store: Store) -> tuple[Store, str]:
    parent, _, name = store.url.rpartition("/")
    return Store.open(parent or "/", store.storage_options), name
