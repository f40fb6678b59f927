"""What a user may change on purpose between two attempts, so that the check of a resume does not call it a fault."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from lightning_preempt._bases import Trainer
from lightning_preempt._checks.fingerprint import Quantity
from lightning_preempt._checks.verdict import Change
from lightning_preempt._lightning.combined_loader import named_loaders
from lightning_preempt._lightning.script import is_scripts
from lightning_preempt._state.digest import digest

Choices = dict[str, tuple[Quantity, str]]  # By name: the first quantity that it can affect, and its value.

_TIME_OR_ID = re.compile(r"'(\D*\d){4}.*|\d{9}.*")  # Text with four digits, or a number of nine.
_TRAINER_ARGUMENTS = {
    Quantity.DATA: "limit_train_batches limit_val_batches val_check_interval check_val_every_n_epoch",
    Quantity.COUNTERS: "accumulate_grad_batches",
    Quantity.LOSS: "precision max_epochs max_steps",
    Quantity.UPDATE: "gradient_clip_val gradient_clip_algorithm",
}


def trainer_arguments(trainer: Trainer) -> Choices:
    """Call before a hook or a restore can change them."""
    return {
        f"the Trainer's {name}": (reach, str(getattr(trainer, name, None)))
        for reach, names in _TRAINER_ARGUMENTS.items()
        for name in names.split()
    }


def code_and_workers(trainer: Trainer) -> Choices:
    """Call once the loaders are made."""
    loaders = list(named_loaders("train", trainer.fit_loop._combined_loader).values())
    things = [
        *trainer.lightning_module.modules(),
        trainer.datamodule,
        *(getattr(loader, "dataset", loader) for loader in loaders),
    ]
    modules = {base.__module__ for cls in set(map(type, things)) for base in cls.__mro__ if is_scripts(base)}
    found = dict(_source_digests({"__main__", *modules} - sys.stdlib_module_names))
    found["num_workers"] = str([getattr(loader, "num_workers", 0) for loader in loaders])
    return {name: (Quantity.DATA, value) for name, value in found.items()}


def changed_hyperparameters(trainer: Trainer, before: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    """The module's reach the data only if it makes the loaders. One that is new at each launch excuses nothing."""
    makes_loaders = trainer.fit_loop._data_source.instance is trainer.lightning_module
    return [
        Change(Quantity.DATA if makes_loaders or name.startswith("datamodule.") else Quantity.COUNTERS, name)
        for name in {**before, **now}
        if before.get(name) != now.get(name) and not _TIME_OR_ID.fullmatch(now.get(name, ""))
    ]


def _source_digests(modules: set[str]) -> Iterator[tuple[str, str]]:
    for module in modules:
        with suppress(KeyError, AttributeError, OSError):  # As in a notebook.
            path = Path(str(sys.modules[module].__file__))
            yield f"the code of {path.name if module.endswith('main__') else module}", f"{digest(path.read_bytes()):x}"
