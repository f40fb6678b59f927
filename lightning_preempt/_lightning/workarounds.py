"""What Lightning's own callbacks and loops need from a resume that their hooks do not give them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from lightning_preempt._bases import Callback, Trainer
from lightning_preempt._io.keys import KEY, StateTree
from lightning_preempt._lightning.private_api import import_from
from lightning_preempt._patches import Patches
from lightning_preempt._state.repeat import Input
from lightning_preempt._state.schedules import storable


def counters_of(trainer: Trainer) -> dict[str, Input]:
    """For a part of the script that is repeated, and may read `current_epoch` or `global_step`."""
    return {
        "epoch": Input(lambda: trainer.current_epoch, partial(_in_epoch, trainer)),
        "step": Input(lambda: trainer.global_step, partial(_at_step, trainer)),
    }


def _in_epoch(trainer: Trainer, epoch: int) -> Patches:
    patches = Patches()
    for counter in ("processed", "completed"):
        patches.set(trainer.fit_loop.epoch_progress.current, counter, epoch)
    return patches


def _at_step(trainer: Trainer, step: int) -> Patches:
    epoch_loop = trainer.fit_loop.epoch_loop
    patches = Patches()
    patches.set(epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, "completed", step)
    patches.set(epoch_loop.manual_optimization.optim_step_progress.total, "completed", step)
    return patches


def suspend_max_steps(trainer: Trainer, patches: Patches) -> None:
    """At `max_steps`, Lightning would skip the loop and the last step's validation. Hooks see the same number."""
    for loop in ("fit_loop", "training_epoch_loop"):
        module = import_from(trainer, f"loops.{loop}")
        patches.wrap(module, "_is_max_limit_reached", partial(_unless_of_steps, trainer))


def _unless_of_steps(trainer: Trainer, is_reached: Callable[[int, int], bool], current: int, maximum: int = -1) -> bool:
    return (current, maximum) != (trainer.global_step, trainer.max_steps) and is_reached(current, maximum)


def start_averaging(trainer: Trainer) -> None:
    """SWA makes its scheduler only in an epoch that averages, and the one for batch norm comes after those."""
    for averaging in callbacks_of_kind(trainer, "StochasticWeightAveraging"):
        if 0 <= averaging.swa_start <= averaging.swa_end < trainer.current_epoch:
            with _in_epoch(trainer, averaging.swa_end):
                averaging.on_train_epoch_start(trainer, trainer.lightning_module)


def repeat_last_averaging(trainer: Trainer) -> None:
    """For a resume that runs only the hooks at the end. SWA's own undoes what it set up in the last epoch."""
    with _in_epoch(trainer, trainer.current_epoch - 1):
        start_averaging(trainer)
        for averaging in callbacks_of_kind(trainer, "StochasticWeightAveraging"):
            averaging.on_train_epoch_start(trainer, trainer.lightning_module)
            averaging.on_train_epoch_end(trainer, trainer.lightning_module)


def drop_annealing_functions(checkpoint: StateTree) -> None:
    if "lr_schedulers" in checkpoint:
        checkpoint["lr_schedulers"] = list(map(storable, checkpoint["lr_schedulers"]))
    for state in checkpoint.get("callbacks", {}).values():
        if type(state) is dict and state.get("scheduler_state") and "n_averaged" in state:
            state["scheduler_state"] = storable(state["scheduler_state"])


def cancel_restart_logic(trainer: Trainer) -> None:
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        if hasattr(loop, "on_iteration_done"):  # From Lightning 2.5.
            loop.on_iteration_done()
    for finetuning in callbacks_of_kind(trainer, "BaseFinetuning"):
        finetuning._restarting = False


def move_progress_bar(trainer: Trainer) -> None:
    """Before Lightning 2.6, the Rich bar only counts up from where it stands."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    for bar in callbacks_of_kind(trainer, "RichProgressBar"):
        if bar.is_enabled and bar.progress is not None and bar.train_progress_bar_id is not None:
            bar.progress.update(bar.train_progress_bar_id, completed=int(done - done % bar.refresh_rate))


def keep_patience(trainer: Trainer, checkpoint: StateTree) -> bool:
    """EarlyStopping loads its patience with its state. Tells whether a higher one undoes the stop that it had made."""
    has_more = []
    for stopping in callbacks_of_kind(trainer, "EarlyStopping"):
        state = checkpoint.get("callbacks", {}).get(stopping.state_key, {})
        configured = checkpoint[KEY]["identity"].get("limits", {}).get(f"the patience for {stopping.monitor}")
        if "patience" in state and stopping.patience != configured:
            if state["wait_count"] >= max(1, state["patience"]):
                has_more.append(state["wait_count"] < stopping.patience)
                if has_more[-1]:
                    state.update({key: value for key, value in stopping.state_dict().items() if key.startswith("stop")})
            state["patience"] = stopping.patience
    return bool(has_more) and all(has_more)


def last_saves(trainer: Trainer) -> dict[str, tuple[int, str]]:
    """What each ModelCheckpoint goes by to write a step or `last.ckpt` only once, and leaves out of its state."""
    return {
        each.state_key: (each._last_global_step_saved, os.path.relpath(each._last_checkpoint_saved, each.dirpath))
        for each in callbacks_of_kind(trainer, "ModelCheckpoint")
        if each._last_checkpoint_saved and each.dirpath
    }


def recall_last_saves(trainer: Trainer, saves: dict[str, tuple[int, str]], is_expected: Callable[[str], bool]) -> None:
    """Every rank must call this. A file that has gone with the machine is better written again."""
    for each in callbacks_of_kind(trainer, "ModelCheckpoint"):
        if each.state_key in saves and each.dirpath:
            step, name = saves[each.state_key]
            path = os.path.join(each.dirpath, name)
            if is_expected(path) or each.file_exists(path, trainer):
                each._last_global_step_saved = step
                each._last_checkpoint_saved = path


def given_loaders(trainer: Trainer) -> dict[str, Any]:
    """Those that were passed to `fit`. A datamodule's are made later."""
    found = {}
    sources = {"train": trainer.fit_loop._data_source, "val": trainer.fit_loop.epoch_loop.val_loop._data_source}
    for stage, source in sources.items():
        given = getattr(source.instance, "iterables", source.instance)
        loaders = [] if source.is_module() or given is None else tree_leaves(given)[:8]
        found.update({f"{stage}_dataloader" + f".{at}" * (len(loaders) > 1): each for at, each in enumerate(loaders)})
    return found


def given_batch_sizes(trainer: Trainer) -> dict[str, str]:
    loaders = given_loaders(trainer).items()
    return {name: str(each.batch_size) for name, each in loaders if isinstance(each, DataLoader) and name[0] == "t"}


def is_out_of_time(trainer: Trainer) -> bool:
    remaining = [timer.time_remaining() for timer in callbacks_of_kind(trainer, "Timer")]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def is_trial_run(trainer: Trainer) -> bool:
    """Whether this `fit` is a `fast_dev_run` or the Tuner's, which must neither resume nor be saved."""
    return bool(trainer.fast_dev_run) or any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def validates_by_clock(trainer: Trainer) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def around_writes(
    model_checkpoint: Callback, patches: Patches, writing: Callable[[str], AbstractContextManager[None]]
) -> None:
    """No hook tells which files a ModelCheckpoint writes, or when a write has ended."""

    def save(save_file: Callable[[Trainer, str], None], trainer: Trainer, filepath: str) -> None:
        with writing(filepath):
            save_file(trainer, filepath)

    patches.wrap(model_checkpoint, "_save_checkpoint", save)


def before_ranking(model_checkpoint: Callback, patches: Patches, prepare: Callable[[], None]) -> None:
    """Calls `prepare` whenever a ModelCheckpoint is about to decide what to write and delete."""

    def candidates(collect: Callable[[Trainer], object], trainer: Trainer) -> object:
        prepare()
        return collect(trainer)

    patches.wrap(model_checkpoint, "_monitor_candidates", candidates)


def callbacks_of_kind(trainer: Trainer, name: str) -> list[Any]:
    kind = getattr(import_from(trainer, "callbacks"), name)
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]
