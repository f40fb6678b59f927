"""`ShardedIO` with the interface of a Lightning plugin. The callback saves and loads through one too."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_preempt import _settings as check
from lightning_preempt._bases import CheckpointIO
from lightning_preempt._collector import gc_paused
from lightning_preempt._errors import PreemptError
from lightning_preempt._io import fallback, paths
from lightning_preempt._io.keys import without_our_keys
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._io.rebuild import SAFE_LOAD_FIX
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._lightning.plugin_patches import patch_for_plugin
from lightning_preempt._log import log
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store import urls
from lightning_preempt._store.store import Store

__all__ = ["ShardedCheckpointIO"]

_KEYS_OF_STEP = ("global_step", "step", "step_count", "iteration", "iter_num")  # Fabric's users choose their own.
_unreported: dict[int, PendingSave] = {}  # By plugin, the last task if nobody has waited for it.


class ShardedCheckpointIO(ShardedIO, CheckpointIO):
    """Writes sharded, checksummed checkpoints in the background. Reads those, and ordinary `.ckpt` files.

    Each path becomes a folder. Saving to it again replaces its checkpoint only once the new one is committed.

    Args:
        weights_only: `False` lets a load run pickled code from the store, as in `torch.load`.
        storage_options: Passed to fsspec, on top of its own configuration.
    """

    _pending: PendingSave | None

    def __init__(self, *, weights_only: bool = True, storage_options: dict[str, Any] | None = None) -> None:
        super().__init__(weights_only=check.flag(weights_only, "weights_only"))
        self._storage_options = check.options(storage_options)
        self._patches = patch_for_plugin()
        self._start_afresh()

    @gc_paused()
    def save_checkpoint(self, checkpoint: Any, path: str | os.PathLike[str], storage_options: Any = None) -> None:
        """Waits for the save before this one, copies the state and returns. The state may then change.

        Args:
            checkpoint: Any state tree.
            path: A folder or a URL.
            storage_options: For this save, on top of the plugin's.
        """
        store = self._open(path, storage_options)
        self.wait()
        shards = self.copy(checkpoint)
        if (unsafe := {**shards.needs_code, **shards.needs_class}) and self._weights_only:
            place, kind = next(iter(unsafe.items()))
            log.warning(f"Loading {store} will be refused, because {place} is a {kind}. {SAFE_LOAD_FIX}")
        steps = map(checkpoint.get, _KEYS_OF_STEP) if isinstance(checkpoint, dict) else ()
        step = next((max(each, 0) for each in steps if type(each) is int), 0)

        def upload(folder: Store, save: PendingSave) -> None:
            with self.upload(shards, folder, {"step": step}, save):
                return

        self._will_exist[store.url] = True
        self._enqueue(lambda save: paths.replace(store, step, lambda folder: upload(folder, save)))

    def wait(self) -> None:
        """Blocks until what was saved is committed, and raises what went wrong."""
        if pending := self._own_pending():
            pending.wait()
            self._pending = None
            self._will_exist.clear()
            _unreported.pop(id(self), None)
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
            return torch.load(paths.ordinary_file(store), map_location=map_location or "cpu", weights_only=weights_only)
        state = without_our_keys(fallback.load(store, LoadOptions(weights_only)).state)
        if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
            return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to(map_location))
        return state

    def remove_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deletes what is at `path` once a save in flight is committed, so there is never a moment with neither."""
        store = self._open(path)
        pending = self._own_pending()
        is_saving = pending and pending.status().is_running
        self._will_exist[store.url] = False
        self._enqueue(lambda _: paths.remove(store))
        if not is_saving:
            self.wait()

    def teardown(self) -> None:
        """Waits as `wait` does, and frees the memory that holds the copy."""
        self.wait()
        self.release()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), **dict.fromkeys(("_patches", "_copier", "_writer", "_pending"))}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _patches=patch_for_plugin())
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.connect(Ranks())
        self._process = os.getpid()
        self._pending = None
        self._will_exist: dict[str, bool] = {}  # By URL, once the tasks under way are done.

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

        self._pending = _unreported[id(self)] = PendingSave(run)
        self._pending.start()

    # For Lightning, through `plugin_patches`.

    def _holds(self, path: str) -> bool:
        store = self._open(path)
        return self._will_exist[store.url] if store.url in self._will_exist else paths.holds_checkpoint(store)

    def _link(self, target: str, path: str) -> None:
        stores = self._open(target), self._open(path)
        self._will_exist[stores[1].url] = True
        self._enqueue(lambda _: paths.link(*stores))

    def _find_last(self, places: list[tuple[str, str]], ask_lightning: Callable[[], str | None]) -> str | None:
        self.wait()
        if ours := paths.newest_last((self._open(folder), pattern) for folder, pattern in places):
            return ours
        theirs = ask_lightning()
        return None if theirs and os.path.isdir(theirs) and not self._holds(theirs) else theirs

    def _open(self, path: str | os.PathLike[str], storage_options: object = None) -> Store:
        return Store.open(urls.normalize(path, "path"), {**self._storage_options, **check.options(storage_options)})


def for_callback(*, weights_only: bool) -> ShardedCheckpointIO:
    """One that is no Trainer's plugin, and so leaves Lightning's classes alone."""
    sharded_io = ShardedCheckpointIO(weights_only=weights_only)
    del sharded_io._patches
    return sharded_io


@atexit.register
def _fail_after_lost_save() -> None:
    """Python would exit with 0, since nobody was there to be told. Only a forced exit changes the status this late."""
    if any(task.status().error for task in _unreported.values()):
        log.error("The last save failed, so the process exits with 1.")
        logging.shutdown()
        sys.stdout.flush()
        os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)
