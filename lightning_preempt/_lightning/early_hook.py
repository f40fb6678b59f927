"""Lightning prepares the data and starts the loggers before it calls any hook of a callback."""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_preempt._patches import Patches, SharedPatches


def patch_before_setup() -> SharedPatches:
    """Has each callback's `_before_setup` called ahead of that, once the ranks are launched."""
    return SharedPatches.hold(_apply)


def _apply(patches: Patches) -> None:
    for package in {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys():
        connector = importlib.import_module(f"{package}.trainer.connectors.data_connector")._DataConnector
        patches.set(connector, "prepare_data", _after_hook(connector.prepare_data))


def _after_hook(prepare_data: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(prepare_data)
    def prepare(connector: Any) -> None:
        for callback in connector.trainer.callbacks:
            getattr(callback, "_before_setup", lambda _: None)(connector.trainer)
        prepare_data(connector)

    return prepare
