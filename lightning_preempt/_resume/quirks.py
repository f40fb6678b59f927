"""What Lightning's own callbacks and loops need from a resume that their hooks do not give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_preempt._resume.compat import lightning_module


@contextmanager
def in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    now = progress.processed, progress.completed
    progress.processed = progress.completed = epoch
    yield
    progress.processed, progress.completed = now


class _NotYetReached(int):
    def __le__(self, step: int) -> bool:
        return False


def suspend_max_steps(trainer: Any, suspended: bool) -> None:
    """At `max_steps`, Lightning would skip the loop and the last step's validation. Hooks see the same number."""
    epoch_loop = trainer.fit_loop.epoch_loop
    epoch_loop.max_steps = (_NotYetReached if suspended else int)(epoch_loop.max_steps)


def start_averaging(trainer: Any) -> None:
    """SWA makes its scheduler only in an epoch that averages, and the one for batch norm comes after those."""
    for averaging in _callbacks(trainer, "StochasticWeightAveraging"):
        if 0 <= averaging.swa_start <= averaging.swa_end < trainer.current_epoch:
            with in_epoch(trainer, averaging.swa_end):
                averaging.on_train_epoch_start(trainer, trainer.lightning_module)


def forget_restart(trainer: Any) -> None:
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop._restarting = False
        if hasattr(loop, "on_iteration_done"):  # From Lightning 2.5.
            loop.on_iteration_done()
    for finetuning in _callbacks(trainer, "BaseFinetuning"):
        finetuning._restarting = False


def show_position(trainer: Any) -> None:
    """Before Lightning 2.6, the Rich bar only counts up from where it stands."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    for bar in _callbacks(trainer, "RichProgressBar"):
        if bar.is_enabled and bar.progress is not None and bar.train_progress_bar_id is not None:
            bar.progress.update(bar.train_progress_bar_id, completed=int(done - done % bar.refresh_rate))


def schedules_too_short(trainer: Any) -> list[str]:
    """OneCycleLR raises when it is stepped past its end, and smaller batches make more steps."""
    return [
        f"{type(config.scheduler).__name__} keeps its length of {length} steps and fails after those, so set "
        "max_steps to that or raise accumulate_grad_batches"
        for config in trainer.lr_scheduler_configs
        if config.interval == "step"
        and (length := getattr(config.scheduler, "total_steps", None))
        and length < trainer.estimated_stepping_batches
    ]


def is_out_of_time(trainer: Any) -> bool:
    remaining = [timer.time_remaining() for timer in _callbacks(trainer, "Timer")]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def _callbacks(trainer: Any, name: str) -> list[Any]:
    kind = getattr(lightning_module(trainer, "callbacks"), name)
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]
