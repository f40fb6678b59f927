"""Lightning looks at the disk by itself, and takes a save for done when `save_checkpoint` returns.

A plugin is given no Trainer and no hook, so these patches sit on classes. Each acts only for a Trainer that has our
plugin, and they go when the last plugin does.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_preempt._patches import Patches, SharedPatches


def patch_for_plugin() -> SharedPatches:
    return SharedPatches.hold(_apply)


def _apply(patches: Patches) -> None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        connector = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
        model_checkpoint = importlib.import_module(f"{package}.callbacks").ModelCheckpoint
        trainer = sys.modules[package].Trainer
        patches.set(connector, "_parse_ckpt_path", _finding_ours(connector._parse_ckpt_path))
        patches.set(model_checkpoint, "file_exists", _asking_plugin(model_checkpoint.file_exists))
        patches.set(
            model_checkpoint, "_link_checkpoint", staticmethod(_after_commit(model_checkpoint._link_checkpoint))
        )
        patches.set(trainer, "save_checkpoint", _waiting_when_idle(trainer.save_checkpoint))


def _plugin_of(trainer: Any) -> Any:
    plugin = getattr(trainer.strategy, "_checkpoint_io", None)
    return plugin if hasattr(plugin, "_find_last") else None


def _finding_ours(parse: Callable[..., object]) -> Callable[..., object]:
    """Lightning drops the scheme from the paths that it lists, and would take a save that never finished."""

    def parse_ckpt_path(connector: Any, stage: str, ckpt_path: object, *args: object, **kwargs: object) -> object:
        plugin = _plugin_of(connector.trainer)
        if ckpt_path != "last" or plugin is None:
            return parse(connector, stage, ckpt_path, *args, **kwargs)
        places = [
            (each.dirpath, rf"{re.escape(each.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(each.FILE_EXTENSION)}")
            for each in connector.trainer.checkpoint_callbacks
            if getattr(each, "dirpath", None)
        ]
        return plugin._find_last(places, lambda: parse(connector, stage, ckpt_path, *args, **kwargs))

    return parse_ckpt_path


def _asking_plugin(file_exists: Callable[..., bool]) -> Callable[..., bool]:
    """Or a second ModelCheckpoint would take the name of a save in flight, and later delete it."""

    @wraps(file_exists)
    def exists(callback: object, filepath: str, trainer: Any) -> bool:
        plugin = _plugin_of(trainer)
        if plugin is None:
            return file_exists(callback, filepath, trainer)
        return bool(trainer.strategy.broadcast(trainer.is_global_zero and plugin._holds(filepath)))

    return exists


def _after_commit(link_checkpoint: Callable[..., None]) -> Callable[..., None]:
    @wraps(link_checkpoint)
    def link(trainer: Any, filepath: str, linkpath: str) -> None:
        plugin = _plugin_of(trainer)
        if plugin is None:
            link_checkpoint(trainer, filepath, linkpath)
        elif trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
            plugin._link(filepath, linkpath)

    return link


def _waiting_when_idle(save_checkpoint: Callable[..., None]) -> Callable[..., None]:
    """Outside a `fit` there is no step to overlap with, and the script goes on to use the result."""

    @wraps(save_checkpoint)
    def save(trainer: Any, *args: object, **kwargs: object) -> None:
        save_checkpoint(trainer, *args, **kwargs)
        plugin = _plugin_of(trainer)
        if plugin is not None and trainer.state.status != "running":
            plugin.wait()
            trainer.strategy.barrier()

    return save
