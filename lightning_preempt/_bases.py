"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, and each accepts only its own subclasses."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning.pytorch import Callback as _Callback
from lightning.pytorch.plugins import CheckpointIO as _CheckpointIO

__all__ = ["Callback", "CheckpointIO"]


def _with_twin(base: type, module: str) -> type:
    # The twin is optional, and an old one may fail to import in any way.
    with suppress(Exception):
        twin = getattr(importlib.import_module(module), base.__name__)
        return type(base)(base.__name__, (base, twin), {"__module__": __name__})
    return base


if TYPE_CHECKING:
    Callback = _Callback
    CheckpointIO = _CheckpointIO
else:
    Callback = _with_twin(_Callback, "pytorch_lightning")
    CheckpointIO = _with_twin(_CheckpointIO, "pytorch_lightning.plugins")
