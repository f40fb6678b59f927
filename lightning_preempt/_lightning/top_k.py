"""Makes what a ModelCheckpoint remembers agree with the files that there are."""

import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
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
        return os.path.join(now, os.path.relpath(path, before)) if path and Path(path).is_relative_to(before) else path

    scores = {move(path): score for path, score in state["best_k_models"].items()}
    return {**state, **{key: move(state[key]) for key in _PATHS}, "dirpath": now, "best_k_models": scores}


def reconciled(
    state: Mapping[str, Any], callback: "ModelCheckpoint", restored: Mapping[str, SyncedFile]
) -> dict[str, Any]:
    """A preemption may have left no time to store the newest files. Then the store has the ones that they replaced."""
    now = moved(state, callback)
    for old, new in zip(_named(state), _named(now), strict=True):
        if os.path.isfile(old) and not os.path.lexists(new):  # The disk has survived.
            os.makedirs(os.path.dirname(new), exist_ok=True)
            shutil.copy2(old, new)
    now["last_model_path"] = now["last_model_path"] if os.path.exists(now["last_model_path"]) else ""
    older = {path: float(file.score) for path, file in restored.items() if file.is_given and file.score is not None}
    if not older and all(map(os.path.exists, filter(None, _named(now)))):
        return now
    if callback.monitor is None:  # The score of such a file is its step.
        spare = older.keys() - {now["best_model_path"]} if os.path.exists(now["best_model_path"]) else set()
        if not os.path.exists(now["best_model_path"]):
            now["best_model_path"] = max(older, key=older.__getitem__, default="")
    else:
        spare = _rank(now, callback, older)
    for path in spare if callback.save_top_k > 0 else ():
        with suppress(OSError):  # ModelCheckpoint had deleted it, and would never do so again.
            os.remove(path)
    return now


def _rank(state: dict[str, Any], callback: "ModelCheckpoint", older: Mapping[str, float]) -> set[str]:
    """Returns the older files that have no place among the best."""
    scores = {path: score for path, score in state["best_k_models"].items() if os.path.exists(path)}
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


def _named(state: Mapping[str, Any]) -> list[str]:
    return [*(state[key] for key in _PATHS), *state["best_k_models"]]
