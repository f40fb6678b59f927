"""In `validate`, `test` and `predict`, `ckpt_path` may be ours, and a signal or a hang ends the job."""

from collections.abc import Callable

from lightning_preempt import _activity
from lightning_preempt._bases import Trainer
from lightning_preempt._io.keys import StateTree, without_our_keys
from lightning_preempt._io.reader import LoadTarget
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._lightning import launchers
from lightning_preempt._lightning.artifacts import follow_best_model
from lightning_preempt._lightning.script import Script
from lightning_preempt._lightning.strategies import StrategyAdapter, adapter_for
from lightning_preempt._patches import Patches
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.supervisor import Supervisor
from lightning_preempt._session.warm_start import load_if_ours
from lightning_preempt._settings import Settings


class Evaluation:
    """Lasts from the callback's `setup` to its `teardown`. There is nothing to save, so a stop is at once."""

    def __init__(self, trainer: Trainer, stage: str, settings: Settings, io: ShardedIO) -> None:
        self._exit_code = settings.exit_code
        self._patches = Patches()
        self._monitor = PreemptionMonitor(None)
        ranks = launchers.join_ranks(trainer)
        self._patches.callback(ranks.leave)
        self._patches.callback(self._monitor.signals.close)
        launchers.replace_signal_handlers(trainer, self._patches, self._monitor)
        _accept_our_checkpoints(trainer, settings, io, self._patches)
        launcher = launchers.TrainerLauncher(trainer)
        self._supervisor = Supervisor(settings, ranks, self._monitor, launcher, f"`{stage}` has not finished.")
        self._patches.callback(self._supervisor.close)

    def stop_if_preempted(self) -> None:
        _activity.note()
        self._supervisor.stop_if_nothing_is_unsaved()

    def close(self, error: BaseException | None) -> None:
        self._patches.close()
        if self._monitor.level() is PreemptionLevel.STOP and not isinstance(error, SystemExit | KeyboardInterrupt):
            raise SystemExit(self._exit_code) from None


def _accept_our_checkpoints(trainer: Trainer, settings: Settings, io: ShardedIO, patches: Patches) -> None:
    strategy = adapter_for(trainer, default=StrategyAdapter)

    def load_checkpoint(
        load_ordinary: Callable[..., StateTree], path: str, *args: object, **kwargs: object
    ) -> StateTree:
        # Each rank loads alone and gets rank 0's state, as from an ordinary checkpoint.
        target = LoadTarget(strategy.templates(), Script(trainer, strategy).classes())
        checkpoint = load_if_ours(path, settings, io, Ranks(), target)
        if checkpoint:
            state = without_our_keys(checkpoint.state)
            strategy.accept_local_state(state, patches)
        else:
            state = load_ordinary(path, *args, **kwargs)
        follow_best_model(trainer, path, state)
        return state

    patches.wrap(trainer.strategy, "load_checkpoint", load_checkpoint)
