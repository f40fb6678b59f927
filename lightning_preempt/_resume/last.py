"""Makes `ckpt_path="last"` find what ShardedCheckpointIO saved.

Lightning drops the scheme from the paths that it lists, so it finds nothing in a bucket, and on a disk it would take
a folder whose first save never finished. A plugin is given no Trainer and no hook, so this one wrapper sits on a
class. It acts only for a Trainer that has our plugin.
"""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

_wrapped: set[type] = set()


def teach_lightning() -> None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        connector = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")._CheckpointConnector
        if connector not in _wrapped:
            _wrapped.add(connector)
            connector._parse_ckpt_path = _finding_ours(connector._parse_ckpt_path)


def _finding_ours(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def parse_ckpt_path(connector: Any, stage: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        find_last = getattr(connector.trainer.strategy._checkpoint_io, "_find_last", None)
        if ckpt_path != "last" or find_last is None:
            return parse(connector, stage, ckpt_path, *args, **kwargs)
        places = [
            (each.dirpath, rf"{re.escape(each.CHECKPOINT_NAME_LAST)}(-v\d+)?{re.escape(each.FILE_EXTENSION)}")
            for each in connector.trainer.checkpoint_callbacks
            if getattr(each, "dirpath", None)
        ]
        return find_last(places, lambda: parse(connector, stage, ckpt_path, *args, **kwargs))

    return parse_ckpt_path
