"""Makes what a ModelCheckpoint remembers agree with the files that there are."""

import math
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lightning_preempt._store.manifest import SyncedFile

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def moved(state: Mapping[str, Any], callback: "ModelCheckpoint") -> dict[str, Any]:
    """Lightning drops the top-k state when the folder has changed, as it does with each new `version_N`."""
    before = state["dirpath"]
    now = str(callback.dirpath)

    def move(path: str) -> str:
        return _rebased(path, before, now) if path and Path(path).is_relative_to(before) else path

    scores = {move(path): score for path, score in state["best_k_models"].items()}
    return {**state, **{key: move(state[key]) for key in _PATHS}, "dirpath": now, "best_k_models": scores}


def copy_survivors(before: Mapping[str, Any], now: Mapping[str, Any], exists: Callable[[str], bool]) -> None:
    """To the new folder, where the disk has outlived the attempt."""
    for old, new in zip(_named(before), _named(now), strict=True):
        if os.path.isfile(old) and not (exists(new) or os.path.lexists(new)):
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.copy2(old, new)


def reconciled(
    state: Mapping[str, Any],
    callback: "ModelCheckpoint",
    restored: Mapping[str, SyncedFile],
    exists: Callable[[str], bool],
) -> tuple[dict[str, Any], set[str]]:
    """A preemption may have left no time to store the newest files. Then the store has the ones that they replaced.

    Also returns those of them that are of no more use.
    """
    now = dict(state)
    folder = now["dirpath"]  # It may be relative, and then all paths of the state are.
    older = {
        _rebased(path, folder, folder): float(file.score)
        for path, file in restored.items()
        if file.is_given and file.score is not None
    }
    spare = _keep_existing(now, callback, older, exists)
    return now, spare if callback.save_top_k > 0 else set()


def missing(state: Mapping[str, Any], exists: Callable[[str], bool]) -> list[str]:
    """The names of the files that it remembers, and that are gone."""
    return sorted({os.path.basename(path) for path in _named(state) if path and not exists(path)})


def forget(callback: "ModelCheckpoint", is_lost: Callable[[str], bool]) -> None:
    _keep_existing(vars(callback), callback, {}, lambda path: not is_lost(path))
    if is_lost(callback._last_checkpoint_saved):
        callback._last_checkpoint_saved = ""


def _keep_existing(
    state: dict[str, Any], callback: "ModelCheckpoint", older: Mapping[str, float], exists: Callable[[str], bool]
) -> set[str]:
    """Returns the older files that get no place."""
    if not exists(state["last_model_path"]):
        state["last_model_path"] = ""
    if not older and all(map(exists, filter(None, _named(state)))):
        return set()
    if callback.monitor is not None:
        return _rank(state, callback, older, exists)
    if exists(state["best_model_path"]):
        return older.keys() - {state["best_model_path"]}
    state["best_model_path"] = max(older, key=older.__getitem__, default="")  # The score of such a file is its step.
    return set()


def _rank(
    state: dict[str, Any], callback: "ModelCheckpoint", older: Mapping[str, float], exists: Callable[[str], bool]
) -> set[str]:
    scores = {path: score for path, score in state["best_k_models"].items() if exists(path)}
    scores.update({path: torch.tensor(score) for path, score in older.items()})
    ranked = sorted(scores, key=lambda path: float(scores[path]), reverse=callback.mode == "max")
    best = ranked[: callback.save_top_k] if callback.save_top_k > 0 else ranked
    worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
    state["best_k_models"] = {path: scores[path] for path in best}
    state["best_model_path"] = best[0] if best else ""
    state["best_model_score"] = scores[best[0]] if best else None
    state["kth_best_model_path"] = best[-1] if best else ""
    state["kth_value"] = scores[best[-1]] if best else worst
    return older.keys() - best


def _rebased(path: str, before: str, now: str) -> str:
    return os.path.join(now, os.path.relpath(path, before))


def _named(state: Mapping[str, Any]) -> list[str]:
    return [*(state[key] for key in _PATHS), *state["best_k_models"]]
