"""Makes `ckpt_path="last"` find what ShardedCheckpointIO saved.

Lightning drops the scheme from the paths that it lists, so it finds nothing in a bucket, and on a disk it would take
a folder whose first save never finished. A plugin is given no Trainer and no hook, so this one patch sits on a class.
It acts only for a Trainer that has our plugin, and goes when the last plugin does.
"""

import importlib
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_preempt._patches import Patches, SharedPatches

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector


def patch_last_lookup() -> SharedPatches:
    return SharedPatches.hold(_apply)


def _apply(patches: Patches) -> None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        connector = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
        patches.set(connector, "_parse_ckpt_path", _finding_ours(connector._parse_ckpt_path))


def _finding_ours(parse: Callable[..., object]) -> Callable[..., object]:
    def parse_ckpt_path(
        connector: "_CheckpointConnector", stage: str, ckpt_path: object, *args: object, **kwargs: object
    ) -> object:
        find_last = getattr(connector.trainer.strategy._checkpoint_io, "_find_last", None)
        if ckpt_path != "last" or find_last is None:
            return parse(connector, stage, ckpt_path, *args, **kwargs)
        callbacks: list[Any] = connector.trainer.checkpoint_callbacks
        places = [
            (each.dirpath, rf"{re.escape(each.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(each.FILE_EXTENSION)}")
            for each in callbacks
            if getattr(each, "dirpath", None)
        ]
        return find_last(places, lambda: parse(connector, stage, ckpt_path, *args, **kwargs))

    return parse_ckpt_path
