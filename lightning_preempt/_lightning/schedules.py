"""The schedulers of a fit, and where in training each of them should stand."""

import math
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning.workarounds import counters_of
from lightning_preempt._state.code import methods_of
from lightning_preempt._state.schedules import inner_schedulers


def configs_by_name(trainer: Trainer) -> dict[str, Any]:
    return {f"lr_schedulers.{index}": config for index, config in enumerate(trainer.lr_scheduler_configs)}


def schedulers_by_name(trainer: Trainer) -> dict[str, Any]:
    """The Trainer's, and those that the module keeps to step by itself."""
    found = {name: config.scheduler for name, config in configs_by_name(trainer).items()}
    held = {id(inner) for each in vars(trainer.lightning_module).values() for inner in _inner(each)}
    held |= {id(each) for scheduler in found.values() for each in (scheduler, *_inner(scheduler))}
    attributes = vars(trainer.lightning_module).items()
    own = {
        f"module.{name}": each
        for name, each in attributes
        if issubclass(type(each), LRScheduler) and id(each) not in held
    }
    return {**found, **own}


def steps_by_counters(trainer: Trainer, config: Any, *, is_within_epoch: bool, by_fraction: bool) -> int:
    """How often Lightning would have stepped it by now. `by_fraction` is for epochs that have another length now."""
    epoch_loop = trainer.fit_loop.epoch_loop
    batches = epoch_loop.batch_progress.current.completed if is_within_epoch else 0
    if config.interval == "epoch":
        count = trainer.current_epoch + (batches >= trainer.num_training_batches)
    elif by_fraction and trainer.max_steps == -1 and trainer.num_training_batches < math.inf:
        window = trainer.accumulate_grad_batches
        steps_in_epoch = math.ceil(trainer.num_training_batches / window)
        done = steps_in_epoch if batches >= trainer.num_training_batches else batches // window
        count = trainer.current_epoch * steps_in_epoch + done
    else:
        count = trainer.global_step
    return int(count // config.frequency)


def step_again(trainer: Trainer, scheduler: Any, config: Any, count: int) -> None:
    """Through the module's own `lr_scheduler_step`, if it has one, which sees the counters of each time."""
    module = trainer.lightning_module
    if not (config and module.automatic_optimization and methods_of(module, "lr_scheduler_step")):
        with suppress(TypeError):  # The module steps it with arguments, and will do so again.
            for _ in range(count):
                scheduler.step()
        return
    counter = counters_of(trainer)[config.interval]
    for done in range(1, count + 1):
        with counter.rewound(done * config.frequency - (config.interval == "epoch")):
            module.lr_scheduler_step(scheduler, None)


def _inner(scheduler: Any) -> list[object]:
    return list(inner_schedulers(scheduler)) if issubclass(type(scheduler), LRScheduler) else []
