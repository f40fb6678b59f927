"""The local files that a run keeps beside its state: those of ModelCheckpoint, CSVLogger and TensorBoardLogger."""

import csv
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_preempt._resume.compat import lightning_module
from lightning_preempt._resume.patches import Patches
from lightning_preempt._store.urls import scheme_of


class Root:
    """A local folder, and the files in it that belong to the run. `key` finds it again in a later attempt."""

    only_grows = False  # Then a file's state at a boundary is its first bytes.
    is_rewritten_at_will = False  # Then its bytes must be taken at the boundary.

    def __init__(self, key: str, folder: str) -> None:
        self.key, self.folder = key, os.path.abspath(folder)
        self.writes = 0  # Odd while a write is under way.

    def files(self) -> Iterable[str]:
        """Called at a boundary. Absolute paths."""
        raise NotImplementedError

    def owns(self, path: str) -> bool:
        """Then a folder in `sync_dirs` leaves that file alone. Any thread may ask."""
        return False

    def restored(self, paths: Collection[str]) -> None:
        pass

    def adapt(self, checkpoint: dict[str, Any]) -> None:
        """Called on every rank."""


class BestModels(Root):
    def __init__(self, trainer: Any, callback: Any, patches: Patches) -> None:
        super().__init__(f"checkpoints:{callback.state_key}", callback.dirpath)
        self._trainer, self._callback = trainer, callback
        self._written: set[str] = set()  # Not the whole folder, which other runs may share.
        patches.wrap(callback, "_save_checkpoint", self._note_write)

    def files(self) -> Iterator[str]:
        getattr(self._trainer.strategy.checkpoint_io, "wait", lambda: None)()
        known = {*self._written, self._callback.best_model_path, self._callback.last_model_path}
        self._written = {os.path.abspath(path) for path in known if path and os.path.exists(path)}
        for path in map(Path, self._written):
            if path.is_relative_to(self.folder):
                yield from (str(file) for file in (path, *path.rglob("*")) if file.is_file())

    def owns(self, path: str) -> bool:
        return any(path == written or path.startswith(written + os.sep) for written in tuple(self._written))

    def restored(self, paths: Collection[str]) -> None:
        self._written.update(paths)

    def adapt(self, checkpoint: dict[str, Any]) -> None:
        move_top_k(checkpoint, self._callback)

    def _note_write(self, save: Callable[[Any, str], None], trainer: Any, filepath: str) -> None:
        self._written.add(filepath)
        self.writes += 1
        try:
            save(trainer, filepath)
        finally:
            self.writes += 1


class CsvHistory(Root):
    is_rewritten_at_will = True  # Whenever a new column appears.

    def __init__(self, number: int, logger: Any) -> None:
        super().__init__(f"csv:{number}", logger.log_dir)
        self._logger, self._path = logger, os.path.join(self.folder, "metrics.csv")

    def files(self) -> list[str]:
        self._logger.save()
        return [self._path] if os.path.isfile(self._path) else []

    def owns(self, path: str) -> bool:
        return path == self._path

    def restored(self, paths: Collection[str]) -> None:
        for path in paths:
            with open(path, newline="") as file:
                self._logger.experiment.metrics_keys = next(csv.reader(file), [])


class TensorBoardHistory(Root):
    only_grows = True

    def __init__(self, number: int, logger: Any) -> None:
        super().__init__(f"tensorboard:{number}", logger.log_dir)
        self._logger = logger

    def files(self) -> list[str]:
        self._logger.experiment.flush()
        return [str(path) for path in Path(self.folder).rglob("*tfevents*")]

    def owns(self, path: str) -> bool:
        return "tfevents" in os.path.basename(path) and Path(path).is_relative_to(self.folder)

    def newest_file(self) -> str | None:
        return max(self.files(), key=os.path.getmtime, default=None)

    def hide(self, names: Collection[str], except_for: Collection[str]) -> None:
        """TensorBoard reads every event file in the folder, also one that holds only steps which were lost."""
        for path in map(Path, self.files()):
            if path.name in names and str(path) not in except_for:
                with suppress(OSError):
                    path.rename(path.with_name(path.name.replace("tfevents", "lost-steps")))


def move_top_k(checkpoint: dict[str, Any], callback: Any) -> None:
    """Lightning drops the top-k state when the folder has changed, as it does with each new `version_N`."""
    state = checkpoint.get("callbacks", {}).get(callback.state_key)
    if not state:
        return
    before, now = state["dirpath"], callback.dirpath

    def moved(path: str) -> str:
        return os.path.join(now, os.path.relpath(path, before)) if path and Path(path).is_relative_to(before) else path

    state.update({key: moved(state[key]) for key in ("best_model_path", "kth_best_model_path", "last_model_path")})
    state.update(dirpath=now, best_k_models={moved(path): score for path, score in state["best_k_models"].items()})


def follow_best_model(trainer: Any, path: Any, checkpoint: dict[str, Any]) -> None:
    """A restored file still names the folder in which it was first written."""
    for callback in _local_model_checkpoints(trainer):
        if Path(path).is_relative_to(callback.dirpath):
            move_top_k(checkpoint, callback)


def _local_model_checkpoints(trainer: Any) -> list[Any]:
    kind = lightning_module(trainer, "callbacks").ModelCheckpoint
    found = [callback for callback in trainer.callbacks if isinstance(callback, kind)]
    return [callback for callback in found if callback.dirpath and not scheme_of(str(callback.dirpath))]


def find_roots(trainer: Any, patches: Patches) -> Mapping[str, Root]:
    """Call after `setup`, where ModelCheckpoint settles on its folder."""
    loggers = lightning_module(trainer, "loggers")
    roots: list[Root] = [BestModels(trainer, callback, patches) for callback in _local_model_checkpoints(trainer)]
    for kind, root in [(loggers.CSVLogger, CsvHistory), (loggers.TensorBoardLogger, TensorBoardHistory)]:
        local = [logger for logger in trainer.loggers if isinstance(logger, kind) and not scheme_of(logger.log_dir)]
        roots += [root(number, logger) for number, logger in enumerate(local)]
    return {root.key: root for root in roots}
