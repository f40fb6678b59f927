"""What is known of a fit before anything is loaded."""

import fnmatch
from collections.abc import Sequence

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning import workarounds
from lightning_preempt._lightning.script import is_scripts
from lightning_preempt._platforms.command import is_of_launch
from lightning_preempt._session.training import Limits, Outline
from lightning_preempt._state import description
from lightning_preempt._state.code import describe_code, methods_of
from lightning_preempt._state.code import is_scripts as is_scripts_function
from lightning_preempt._state.description import Description, name_of_code
from lightning_preempt._state.module import plain_name
from lightning_preempt._values.objects import attributes_of

_TRAINER_SETTINGS = """
    gradient_clip_val gradient_clip_algorithm accumulate_grad_batches precision limit_train_batches overfit_batches"""
_TRAINING_HOOKS = """
    training_step configure_optimizers backward optimizer_step optimizer_zero_grad lr_scheduler_step train_dataloader
    configure_gradient_clipping on_before_backward on_after_backward on_before_optimizer_step on_before_zero_grad
    on_train_batch_start on_train_batch_end on_train_epoch_start on_train_epoch_end on_before_batch_transfer
    on_after_batch_transfer"""


def outline_of(trainer: Trainer, data: Description, numbers: dict[str, str], excluded: Sequence[str]) -> Outline:
    module = trainer.lightning_module
    hyperparameters = dict(description.describe_values(module.hparams, ""))
    hyperparameters.update(description.describe_values(getattr(trainer.datamodule, "hparams", {}), "datamodule"))

    hooks = {name: methods_of(module, name) for name in _TRAINING_HOOKS.split()}
    hooks["training_step"] += methods_of(module, "forward")
    method: Description = {name_of_code(name): describe_code(found, module).digest for name, found in hooks.items()}
    code = describe_code([each for found in hooks.values() for each in found], module)
    method.update(description.describe_constants(describe_code(hooks["training_step"], module)))
    for cls, layer in {type(each): each for each in list(module.modules())[1:]}.items():
        if any(map(is_scripts_function, methods_of(layer, "forward"))):
            method[name_of_code(cls.__name__)] = describe_code(methods_of(layer, "forward"), layer).digest
    method.update({f"the batch size of {name}": size for name, size in workarounds.given_batch_sizes(trainer).items()})

    settings: Description = {f"the Trainer's {name}": str(getattr(trainer, name)) for name in _TRAINER_SETTINGS.split()}
    settings.update(description.describe_attributes(module, "module", only=code.words))
    settings.update(description.describe_attributes(trainer.datamodule, "datamodule"))
    settings.update(description.describe_layers(module))
    # A script that builds a module for each trial often closes over its rate.
    settings.update(
        description.describe_constants(describe_code(hooks["configure_optimizers"], module), whole_dicts=True)
    )

    def without_excluded(found: Description) -> Description:
        return {n: None if any(fnmatch.fnmatchcase(n, each) for each in named) else v for n, v in found.items()}

    named = [pattern.removeprefix("module.hparams.") for pattern in excluded if pattern != "*"]
    hyperparameters, settings, method = map(without_excluded, (hyperparameters, settings, method))
    return Outline(hyperparameters, settings, method, data, _limits(trainer), numbers, module.strict_loading)


def overshoot(trainer: Trainer) -> list[description.Edit]:
    """What a finished training of format 1 or 2 did, and this script would not. Those recorded no limits."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    batches = progress.current.completed
    found = []
    if trainer.max_epochs not in (None, -1) and trainer.current_epoch > trainer.max_epochs:
        found.append(("the number of epochs", trainer.current_epoch, trainer.max_epochs))
    if 0 <= trainer.max_steps <= trainer.global_step - len(trainer.optimizers):
        found.append(("the number of steps", trainer.global_step, trainer.max_steps))
    has_whole_epochs = progress.total.completed == batches * trainer.current_epoch and trainer.max_steps == -1
    if has_whole_epochs and not trainer.should_stop and batches != trainer.num_training_batches < float("inf"):
        found.append(("the number of batches in an epoch", batches, int(trainer.num_training_batches)))
    return [description.Edit(name, str(was), str(now)) for name, was, now in found]


def starting_numbers(roots: dict[str, object]) -> dict[str, str]:
    """Of the script's own objects and layers, spelled as the search for state does."""
    owners = {name: each for name, each in roots.items() if each is not None and not name.startswith("optimizers")}
    layers = roots["module"].named_modules(prefix="module")  # type: ignore[attr-defined]
    owners.update({plain_name(name): layer for name, layer in layers})
    return {
        f"{name}.{key}": str(value)
        for name, owner in owners.items()
        if is_scripts(type(owner))
        for key, value in attributes_of(owner).items()
        if type(value) in (int, float) and not (description.is_number_of_launch(value) or is_of_launch(key, value))
    }


def _limits(trainer: Trainer) -> Limits:
    timers = workarounds.callbacks_of_kind(trainer, "Timer")
    limits = {
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "max_time": next((timer._duration for timer in timers), None),
    }
    for stopping in workarounds.callbacks_of_kind(trainer, "EarlyStopping"):
        limits[f"the patience for {stopping.monitor}"] = stopping.patience
    return {name: None if limit in (-1, float("inf")) else limit for name, limit in limits.items()}
