"""Lightning ships twice, as `lightning.pytorch` and `pytorch_lightning`, and each accepts only its own subclasses."""

import importlib
import sys
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

__all__ = ["Callback", "CheckpointIO", "LightningDataModule", "LightningModule", "Trainer"]


def _import_both() -> list[ModuleType]:
    """Each import points Lightning's messages at its own logger. The script's choice must stay in force."""
    names = sorted(["lightning.pytorch", "pytorch_lightning"], key=lambda name: name not in sys.modules)
    packages = [importlib.import_module(names[0])]
    logger = rank_zero.log
    with suppress(Exception):  # The twin is optional, and an old one may fail to import in any way.
        packages.append(importlib.import_module(names[1]))
    rank_zero.log = logger
    return packages


def _merged(name: str, bases: list[type]) -> type:
    return type(bases[0])(name, tuple(bases), {"__module__": __name__})


if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch import Callback, LightningDataModule, LightningModule
    from lightning.pytorch.plugins import CheckpointIO

    class Trainer(pl.Trainer):
        """With the attributes that Lightning sets from outside the class."""

        callbacks: list[Callback]
        datamodule: LightningDataModule | None
        fast_dev_run: int
        reload_dataloaders_every_n_epochs: int

else:
    _packages = _import_both()
    Callback = _merged("Callback", [package.Callback for package in _packages])
    CheckpointIO = _merged("CheckpointIO", [package.plugins.CheckpointIO for package in _packages])
    LightningDataModule = LightningModule = Trainer = object  # For annotations only.
