"""Lightning's signal handlers, launchers and command line, where they stand in the way of a clean stop or a rerun."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch.multiprocessing

from lightning_preempt._resume.patches import Patches


def replace_signal_handlers(
    trainer: Any, patches: Patches, listen: Callable[[dict[int, Any], int | None], None]
) -> None:
    """Lightning's handler for SIGTERM can hang the ranks and exits with 0. The one for SLURM saves in mid-step.

    `listen` gets the handlers that were there before Lightning's, and SLURM's warning signal if it is ours to take.
    """

    def register(register_theirs: Callable[[], None]) -> None:
        register_theirs()
        before = trainer._signal_connector._original_handlers
        environment = trainer._accelerator_connector.cluster_environment
        warning = environment.requeue_signal if getattr(environment, "auto_requeue", False) else None
        if before.get(warning) not in (None, signal.SIG_DFL):
            warning = None  # It is submitit's, or the user's.
        listen({number: before.get(number) for number in (signal.SIGTERM, warning) if number}, warning)
        if _is_spawned(trainer):
            # SIGTERM kills the parent, which has no hook. Its death would otherwise reach the ranks as Ctrl+C.
            torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGTERM)  # type: ignore[attr-defined]

    if hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):
        # Part of their handler. It costs a collective and a wait for the GPU in every step.
        patches.wrap(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
    patches.wrap(trainer._signal_connector, "register_signal_handlers", register)


def let_ranks_exit(trainer: Any) -> None:
    """The subprocess launcher sends SIGKILL to every rank once one of them has exited with an error."""
    getattr(trainer.strategy.launcher, "procs", []).clear()


def end_spawning_parent(trainer: Any) -> None:
    """It would report the ranks' exit as a crash, with a traceback and status 1."""
    parent = multiprocessing.parent_process()
    if _is_spawned(trainer) and trainer.local_rank == 0 and parent and parent.pid == os.getppid():
        os.kill(os.getppid(), signal.SIGTERM)


def config_savers(trainer: Any) -> list[Any]:
    """LightningCLI's callbacks that would refuse to run because an earlier attempt left its config.yaml."""
    return [
        callback
        for callback in trainer.callbacks
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__) and not callback.overwrite
    ]


def has_saved_same_config(saver: Any, log_dir: str) -> bool:
    with suppress(Exception), fsspec.open(os.path.join(log_dir, saver.config_filename), "rt") as file:
        return bool(file.read() == saver.parser.dump(saver.config, skip_none=False))
    return False


def is_child_of_script(trainer: Any) -> bool:
    """Whether the script's own process only launches the ranks, anew for each fit."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def _is_spawned(trainer: Any) -> bool:
    return getattr(trainer.strategy, "_start_method", None) == "spawn"
