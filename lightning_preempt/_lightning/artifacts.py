"""The local files that a run keeps beside its state: those of ModelCheckpoint, CSVLogger and TensorBoardLogger."""

import csv
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_preempt._artifacts.source import ArtifactSource, aside_name, holds_any, set_aside
from lightning_preempt._bases import Trainer
from lightning_preempt._errors import UnsupportedError
from lightning_preempt._io.keys import StateTree
from lightning_preempt._lightning import top_k
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._lightning.workarounds import around_writes, before_ranking, callbacks_of_kind
from lightning_preempt._log import listed, log, printable
from lightning_preempt._patches import Patches
from lightning_preempt._settings import Settings
from lightning_preempt._state import hyperparameters
from lightning_preempt._store.manifest import SyncedFile
from lightning_preempt._store.urls import is_in_bucket, scheme_of

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


class ModelCheckpointFiles(ArtifactSource):
    """What one ModelCheckpoint has written and not yet deleted."""

    arrives_late = True

    def __init__(self, trainer: Trainer, callback: "ModelCheckpoint", patches: Patches) -> None:
        super().__init__(_key_of(callback), str(callback.dirpath))
        self._trainer = trainer
        self._callback = callback
        self._written: set[str] = set()  # Not the whole folder, which other runs may share.
        around_writes(callback, patches, self._writing)
        before_ranking(callback, patches, self.settle)

    def files(self) -> Iterator[str]:
        getattr(self._trainer.strategy.checkpoint_io, "wait", lambda: None)()
        callback = self._callback
        known = {*self._written, *callback.best_k_models, callback.best_model_path, callback.last_model_path}
        paths = set(map(os.path.abspath, filter(None, known)))
        entries = self.expected_entries()
        arriving = {path for path in paths if self.entry_of(path) in entries}
        present = set(filter(os.path.exists, paths - arriving))
        self._written = present | arriving
        for path in map(Path, present):
            if path.is_relative_to(self.folder):
                yield from (str(file) for file in (path, *path.rglob("*")) if file.is_file())

    def owns(self, path: str) -> bool:
        return any(str(each) in self._written for each in (path, *Path(path).parents))

    def scores(self) -> dict[str, str]:
        """Without a metric, the latest file is the best."""
        callback = self._callback
        scores = callback.best_k_models if callback.monitor else {callback.best_model_path: self._trainer.global_step}
        return {os.path.abspath(path): repr(float(score)) for path, score in scores.items() if not math.isnan(score)}

    def install(self, fetched: str, path: str) -> None:
        """The local file is from lost steps, or another run's. Being large, only the first and the latest stay."""
        set_aside(path, aside_name(path, 1 + os.path.lexists(aside_name(path, 1))), os.replace)
        os.replace(fetched, path)

    def restored(self, paths: Collection[str]) -> None:
        self._written.update(paths)
        with suppress(OSError):  # Their arrival will say what is wrong.
            if paths:
                os.makedirs(self.folder, exist_ok=True)

    def reconcile(self, checkpoint: StateTree, restored: Mapping[str, SyncedFile]) -> object:
        state = checkpoint.get("callbacks", {}).get(self._callback.state_key)
        if not state:
            return None
        moved = top_k.moved(state, self._callback)
        top_k.copy_survivors(state, moved, self._exists)
        now, spare = top_k.reconciled(moved, self._callback, restored, self._exists)
        self._warn_of_lost(moved, outdated={path for path, file in restored.items() if file.is_given})
        self.expected -= set(map(os.path.abspath, spare))
        for path in spare:
            with suppress(OSError):  # ModelCheckpoint had deleted it, and would never do so again.
                os.remove(path)
        return now

    def forget(self, lost: Collection[str]) -> None:
        top_k.forget(self._callback, lambda path: holds_any(path, lost))

    def adapt(self, checkpoint: StateTree, reconciled: object) -> None:
        if reconciled:
            checkpoint["callbacks"][self._callback.state_key] = reconciled

    def _warn_of_lost(self, state: StateTree, outdated: Collection[str]) -> None:
        def is_as_written(path: str) -> bool:
            return self._exists(path) and not holds_any(path, outdated)

        if lost := top_k.missing(state, is_as_written):
            log.warning(
                f"ModelCheckpoint had written files that are not in the store: {listed(lost, separator=', ')}. It goes "
                "on with the best of the older ones, which may have the same names. Give a preemption more time."
            )

    def _exists(self, path: str) -> bool:
        return self.is_expected(path) or os.path.exists(path)

    @contextmanager
    def _writing(self, filepath: str) -> Iterator[None]:
        self._written.add(filepath)
        self.writes += 1
        try:
            yield
        finally:
            self.writes += 1


class CsvHistory(ArtifactSource):
    """A CSVLogger's `metrics.csv`."""

    is_rewritten_at_will = True  # Whenever a new column appears.

    def __init__(self, number: int, logger: "CSVLogger") -> None:
        super().__init__(f"csv:{number}", logger.log_dir)
        self._logger = logger
        self._path = os.path.join(self.folder, "metrics.csv")

    def files(self) -> list[str]:
        self._logger.save()
        return [self._path] if os.path.isfile(self._path) else []

    def owns(self, path: str) -> bool:
        return path == self._path

    def restored(self, paths: Collection[str]) -> None:
        for path in paths:
            with open(path, newline="") as file:
                self._logger.experiment.metrics_keys = next(csv.reader(file), [])


class TensorBoardHistory(ArtifactSource):
    """A TensorBoardLogger's event files."""

    only_grows = True

    def __init__(self, number: int, logger: "TensorBoardLogger") -> None:
        super().__init__(f"tensorboard:{number}", logger.log_dir)
        self._logger = logger

    def files(self) -> list[str]:
        self._logger.experiment.flush()
        return [str(path) for path in Path(self.folder).rglob("*tfevents*")]

    def owns(self, path: str) -> bool:
        return "tfevents" in os.path.basename(path) and Path(path).is_relative_to(self.folder)

    def own_files(self) -> list[str]:
        return [os.path.basename(path) for path in sorted(self.files(), key=os.path.getmtime)[-1:]]

    def hide_lost(self, of_earlier_attempts: Callable[[], Collection[str]], restored: Collection[str]) -> None:
        """TensorBoard reads every event file in the folder, also one that holds only steps which were lost."""
        files = self.files()
        names = of_earlier_attempts() if len(files) > len(restored) + 1 else ()
        for path in map(Path, files):
            if path.name in names and str(path) not in restored:
                with suppress(OSError):
                    path.rename(path.with_name(path.name.replace("tfevents", "lost-steps")))


def follow_best_model(trainer: Trainer, path: str, checkpoint: StateTree) -> None:
    """A restored file still names the folder in which it was first written."""
    for callback in _local_model_checkpoints(trainer):
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if state and Path(path).is_relative_to(str(callback.dirpath)):
            state.update(top_k.moved(state, callback))


def warn_of_unsynced_models(trainer: Trainer, checkpoint: StateTree, synced: Collection[str]) -> None:
    """As under Lightning alone, such a ModelCheckpoint goes on comparing with the scores of files that are gone."""
    for callback in _local_model_checkpoints(trainer):
        state = checkpoint.get("callbacks", {}).get(callback.state_key)
        if state and _key_of(callback) not in synced and (gone := top_k.missing(state, os.path.exists)):
            log.warning(
                f"ModelCheckpoint remembers files that are not on this machine: {listed(gone, separator=', ')}. "
                'Loading "best" or "last" may fail. Put them back, or keep such files with sync_artifacts=True.'
            )


def hyperparameters_of(trainer: Trainer) -> StateTree:
    """Under their keys in a checkpoint."""
    found = trainer.lightning_module.hparams, getattr(trainer.datamodule, "hparams", {})
    return dict(zip(hyperparameters.KEYS, found, strict=True))


def refuse_syncing_secrets(trainer: Trainer, settings: Settings, sources: Mapping[str, ArtifactSource]) -> None:
    """Lightning writes the hyperparameters into its `.ckpt` files, its event files and `hparams.yaml`."""
    secrets = hyperparameters.secrets_in(hyperparameters_of(trainer))
    if not (secrets and is_in_bucket(settings.dirpath)):
        return
    folders = [getattr(each, "log_dir", None) for each in trainer.loggers]
    folders += [each.dirpath for each in _local_model_checkpoints(trainer)]
    synced = settings.sync_dirs.values()
    is_in_synced = any(
        Path(folder).absolute().is_relative_to(top) for folder in filter(None, folders) for top in synced
    )
    if is_in_synced or any(not isinstance(source, CsvHistory) for source in sources.values()):
        names = [hyperparameters.spelled(path) for path in secrets]
        raise UnsupportedError(
            f"The hyperparameters hold a secret ({listed(names, separator=', ')}). Lightning writes it into its own "
            f"files, and those would be copied to {printable(settings.dirpath)}. Leave it out with "
            "save_hyperparameters(ignore=...), or pass sync_artifacts=False and keep its folders out of sync_dirs."
        )


def _key_of(callback: "ModelCheckpoint") -> str:
    return f"checkpoints:{callback.state_key}"


def _local_model_checkpoints(trainer: Trainer) -> list["ModelCheckpoint"]:
    found = callbacks_of_kind(trainer, "ModelCheckpoint")
    return [callback for callback in found if callback.dirpath and not scheme_of(str(callback.dirpath))]


def find_sources(trainer: Trainer, kinds: Collection[str], patches: Patches) -> dict[str, ArtifactSource]:
    """Call after `setup`, where ModelCheckpoint settles on its folder."""
    loggers = import_from(trainer, "loggers")
    sources: list[ArtifactSource] = [
        ModelCheckpointFiles(trainer, callback, patches)
        for callback in _local_model_checkpoints(trainer)
        if "models" in kinds
    ]
    for kind, source in [(loggers.CSVLogger, CsvHistory), (loggers.TensorBoardLogger, TensorBoardHistory)]:
        local = [logger for logger in trainer.loggers if isinstance(logger, kind) and not scheme_of(logger.log_dir)]
        sources += [source(number, logger) for number, logger in enumerate(local) if "logs" in kinds]
    return {source.key: source for source in sources}
