"""Tells a rehearsal's witness what a Trainer does."""

from typing import TYPE_CHECKING

import torch

from lightning_preempt._bases import Callback, LightningModule, Trainer
from lightning_preempt._checks.plan import Plan
from lightning_preempt._lightning.fit_loop import FitLoop
from lightning_preempt._lightning.steps import FitRecorder
from lightning_preempt._lightning.strategies import adapter_for
from lightning_preempt._patches import Patches
from lightning_preempt._session.witness import Standing, Witness
from lightning_preempt._settings import Settings

if TYPE_CHECKING:
    import lightning.pytorch as pl


def attend(trainer: Trainer, settings: Settings, plan: Plan, fit: FitLoop | None) -> None:
    """Call in `setup`. Without a `fit`, the callback only watches."""
    strategy = adapter_for(trainer)

    def standing() -> Standing:
        return Standing(
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            step=trainer.global_step,
            epoch=trainer.current_epoch,
            batches=trainer.fit_loop.total_batch_idx + 1,
            is_accumulating=strategy.is_accumulating(),
            steps_in_epoch=trainer.num_training_batches / trainer.accumulate_grad_batches,
            validates=trainer.enable_validation,
        )

    recorder = FitRecorder(trainer, strategy, settings.exclude_state, Patches())
    witness = Witness(plan, settings, fit.session if fit else None, strategy, recorder, standing)
    # First, so that it stops the script before another callback can publish a model.
    trainer.callbacks = [WitnessHooks(witness), *trainer.callbacks]


class WitnessHooks(Callback):
    """Passes Lightning's hooks on."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness

    def __reduce__(self) -> tuple[object, ...]:
        return Callback, ()  # A copy of the Trainer takes no part.

    def on_train_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._witness.record_next()  # Lightning skips the next hook where a `ckpt_path` lies in mid-epoch.

    def on_train_epoch_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._witness.start_epoch()

    def on_train_batch_start(self, *args: object, **kwargs: object) -> None:
        self._witness.report_start()

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._witness.end_batch()

    def on_validation_start(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._witness.report_start()

    def on_validation_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            metrics = trainer.callback_metrics.items()
            self._witness.end_validation(
                {name: str(value.tolist() if torch.is_tensor(value) else value) for name, value in metrics}
            )

    def on_train_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        self._witness.finish()

    def on_fit_end(self, trainer: "pl.Trainer", pl_module: LightningModule) -> None:
        """There was nothing to train."""
        self._witness.finish()

    def on_exception(self, trainer: "pl.Trainer", pl_module: LightningModule, exception: BaseException) -> None:
        self._witness.note_exception(exception)
