"""What a user may edit between two attempts. The check of a resume lists those edits beside a difference."""

import sys
from contextlib import suppress
from pathlib import Path

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.combined_loader import named_loaders
from lightning_preempt._lightning.script import is_scripts
from lightning_preempt._values.digest import digest

_TRAINER_ARGUMENTS = """
    limit_train_batches limit_val_batches val_check_interval check_val_every_n_epoch accumulate_grad_batches precision
    max_epochs max_steps gradient_clip_val gradient_clip_algorithm"""


def trainer_arguments(trainer: Trainer) -> dict[str, str]:
    return {f"the Trainer's {name}": str(getattr(trainer, name, None)) for name in _TRAINER_ARGUMENTS.split()}


def code_and_workers(trainer: Trainer) -> dict[str, str]:
    loaders = list(named_loaders("train", trainer.fit_loop._combined_loader).values())
    datasets = [getattr(loader, "dataset", loader) for loader in loaders]
    classes = set(map(type, [*trainer.lightning_module.modules(), trainer.datamodule, *datasets]))
    modules = {base.__module__ for cls in classes for base in cls.__mro__ if is_scripts(base)}
    found = {"num_workers": str([getattr(loader, "num_workers", 0) for loader in loaders])}
    for module in {"__main__", *modules} - sys.stdlib_module_names:
        with suppress(KeyError, AttributeError, OSError):  # As in a notebook.
            path = Path(str(sys.modules[module].__file__))
            name = path.name if module.endswith("main__") else module
            found[f"the code of {name}"] = f"{digest(path.read_bytes()):x}"
    return found
