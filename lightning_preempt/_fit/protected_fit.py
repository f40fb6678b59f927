"""What one fit holds from `setup` to `teardown`."""

from collections.abc import Callable
from contextlib import ExitStack

from lightning_preempt._bases import Callback, Trainer
from lightning_preempt._errors import PreemptError, SupersededError
from lightning_preempt._fit.controller import SaveController
from lightning_preempt._fit.sequence import Training
from lightning_preempt._fit.shutdown import Shutdown
from lightning_preempt._fit.watchdog import NOT_BEGUN, Watchdog
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._lightning import launchers
from lightning_preempt._lightning.fit_loop import FitLoop
from lightning_preempt._lightning.private_api import check_lightning
from lightning_preempt._lightning.snapshot import Boundary, TrainerState
from lightning_preempt._lightning.steps import StepRecorder
from lightning_preempt._lightning.strategies import adapter_for
from lightning_preempt._log import log
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._manager.policy import SaveRequest
from lightning_preempt._patches import Patches
from lightning_preempt._platforms import notices
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._settings import Settings

_OUTCOMES = {KeyboardInterrupt: "interrupted", SupersededError: "superseded"}


class ProtectedFit:
    """Owns the ranks' channel, the signal handlers and the patches, and gives them all up in `close`."""

    training: Training  # `auto_resume` sets these, the last once the job is claimed.
    manager: CheckpointManager | None = None
    controller: SaveController | None = None

    def __init__(
        self,
        trainer: Trainer,
        callback: Callback,
        settings: Settings,
        on_restore: Callable[[], None],
        on_boundary: Callable[[Boundary], None],
    ) -> None:
        strategy = adapter_for(trainer)
        check_lightning(trainer)
        strategy.check_settings()
        self.trainer, self.settings, self.save_request = trainer, settings, SaveRequest()
        with ExitStack() as cleanup:
            timeout, device = launchers.collective_timeout(trainer), trainer.strategy.root_device
            self.ranks = Ranks.join(timeout, device) if trainer.world_size > 1 else Ranks()
            cleanup.callback(self.ranks.leave)
            self.cloud = notices.choose_cloud(settings.notices)
            self.monitor = PreemptionMonitor(self.cloud if trainer.local_rank == 0 else None)
            cleanup.callback(self.monitor.close)
            self.shutdown = Shutdown(trainer, self.ranks, self.monitor, settings)
            watchdog = Watchdog(self.ranks, self.monitor, self.shutdown, lambda: self.controller)
            cleanup.callback(watchdog.stop)
            self.patches = cleanup.enter_context(Patches())
            state = TrainerState(trainer, strategy, settings.exclude_state, self.patches)
            self.recorder = StepRecorder(trainer, strategy, settings.exclude_state, self.patches)
            self.loop = FitLoop(trainer, callback, state, self.ranks, self.patches, on_restore, on_boundary)
            launchers.replace_signal_handlers(trainer, self.patches, self.monitor)
            self.cleanup = cleanup.pop_all()

    def stop_if_preempted(self) -> None:
        """For the training thread to call when it can, between boundaries."""
        if self.controller:
            self.controller.stop_if_saved()
        elif (level := self.monitor.level()) >= PreemptionLevel.REQUEUE and self.ranks.size == 1:
            self.shutdown.exit(level, NOT_BEGUN)

    def close(self, exception: BaseException | None) -> None:
        self.cleanup.close()
        if self.manager and isinstance(exception, PreemptError | KeyboardInterrupt | None):
            self.manager.withdraw()
        if self.controller and exception:
            self.training.note_failure(exception)
            # The type alone, since a message may hold a secret.
            self.controller.record_end(_OUTCOMES.get(type(exception), f"failed with {type(exception).__name__}"))
        if isinstance(exception, SystemExit | KeyboardInterrupt):
            return
        # Either the signal came after the last boundary, or it took away a rank or a process that this one needed.
        if self.shutdown.has_begun or self.monitor.level() is PreemptionLevel.STOP:
            if exception and not self.shutdown.has_begun:
                log.warning(f"Training failed after the signal, with {exception!r}.")
            raise SystemExit(self.settings.exit_code) from None
