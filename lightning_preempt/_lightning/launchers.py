"""Lightning's signal handlers, launchers and command line, where they stand in the way of a clean stop or a rerun."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch.multiprocessing

from lightning_preempt._bases import Trainer
from lightning_preempt._patches import Patches
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.monitor import PreemptionMonitor
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import Launcher


def replace_signal_handlers(trainer: Trainer, patches: Patches, monitor: PreemptionMonitor) -> None:
    """Lightning's handler for SIGTERM can hang the ranks and exits with 0. The one for SLURM saves in mid-step.

    Both also come only after the restore, and ours listen from now on.
    """
    connector = trainer._signal_connector
    environment = trainer._accelerator_connector.cluster_environment
    # Lightning takes many of SLURM's jobs for none, as under torchrun. The warning would kill those.
    usual = schedulers.warning_signal()
    requeue = getattr(environment, "requeue_signal", usual) if getattr(environment, "auto_requeue", True) else None
    monitor.listen(requeue)
    if _is_spawned(trainer):
        # SIGTERM kills the parent, which has no hook. Its death would otherwise reach the ranks as Ctrl+C.
        torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGTERM)  # type: ignore[attr-defined]

    def register(_: Callable[[], None]) -> None:
        monitor.settle_handlers()
        handlers = connector._get_current_signal_handlers()  # Lightning puts these back after the fit.
        connector._original_handlers = {each: handlers[each] for each in handlers if not monitor.signals.holds(each)}

    if hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):
        # Part of their handler. It costs a collective and a wait for the GPU in every step.
        patches.wrap(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
    patches.wrap(connector, "register_signal_handlers", register)


class TrainerLauncher(Launcher):
    """Whichever of Lightning's launchers the strategy has."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.strategy)
        self._trainer = trainer
        self.is_first_on_machine = trainer.local_rank == 0

    def after_farewell(self) -> None:
        """A spawning parent would report the ranks' exit as a crash, with a traceback and status 1."""
        parent = multiprocessing.parent_process()
        if _is_spawned(self._trainer) and self.is_first_on_machine and parent and parent.pid == os.getppid():
            os.kill(os.getppid(), signal.SIGTERM)


def allow_saved_config(trainer: Trainer, ranks: Ranks, has_earlier_attempt: Callable[[], bool]) -> None:
    """LightningCLI would refuse to run where an earlier attempt left its config.yaml."""
    savers: list[Any] = [
        callback
        for callback in trainer.callbacks
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__)
    ]
    if not (savers := [saver for saver in savers if not saver.overwrite]):
        return
    # Every rank must ask for it.
    first = savers[0]
    log_dir = trainer.log_dir

    def has_saved_same_config() -> bool:
        with suppress(Exception), fsspec.open(os.path.join(str(log_dir), first.config_filename), "rt") as file:
            return bool(file.read() == first.parser.dump(first.config, skip_none=False))
        return False

    is_rerun = ranks.on_first(lambda: has_earlier_attempt() or has_saved_same_config())
    for saver in savers:
        saver.overwrite = is_rerun


def join_ranks(trainer: Trainer) -> Ranks:
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return Ranks()
    return Ranks.join(getattr(trainer.strategy, "_timeout", None), trainer.strategy.root_device)


def is_child_of_script(trainer: Trainer) -> bool:
    """Whether the script's own process only launches the ranks, anew for each fit."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def _is_spawned(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_start_method", None) == "spawn"
