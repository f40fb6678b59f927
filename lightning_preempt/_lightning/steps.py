"""Shows a Trainer's next step to the recorder."""

from collections.abc import Callable, Mapping

import torch

from lightning_preempt._bases import Trainer
from lightning_preempt._lightning import metrics
from lightning_preempt._lightning.combined_loader import TrackedLoaders
from lightning_preempt._lightning.strategies import StrategyAdapter
from lightning_preempt._patches import Patches
from lightning_preempt._session.recorder import Scene, StepRecorder


class FitRecorder(StepRecorder):
    """Patches the loop for just that step.

    No hook gets a batch before the script's transforms do, and those cannot run for a job that is stopping. And what a
    hook would see after the step depends on its place among the callbacks.
    """

    def __init__(self, trainer: Trainer, strategy: StrategyAdapter, exclude: tuple[str, ...], patches: Patches) -> None:
        super().__init__(exclude, patches)
        self._trainer = trainer
        self._strategy = strategy

    def fetch_batch(self) -> None:
        fetcher = self._trainer.fit_loop._data_fetcher
        loaders: object = fetcher and fetcher._combined_loader
        if isinstance(loaders, TrackedLoaders):
            for batch in loaders.peek():
                self.note_batch(batch)

    def _watch(self, patches: Patches) -> None:
        trainer = self._trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        patches.wrap(trainer.precision_plugin, "convert_input", self._convert_input)
        patches.wrap(trainer.strategy, "backward", self._backward)
        for optimization in (epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
            patches.wrap(optimization, "run", self._train_on_batch)

    def _convert_input(self, convert: Callable[[object], object], batch: object) -> object:
        if self._trainer.training:
            self.note_batch(batch)
        return convert(batch)

    def _backward(self, backward: Callable[..., object], loss: torch.Tensor, *args: object, **kwargs: object) -> object:
        self.note_backward(loss)
        return backward(loss, *args, **kwargs)

    def _train_on_batch(self, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        outputs = run(*args, **kwargs)
        # With `dataloader_iter`, the batch is known only now.
        self.note_batch(getattr(self._trainer.fit_loop._data_fetcher, "_batch", None))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self.note_end_of_batch(loss, self._strategy.is_accumulating)
        return outputs

    def _scene(self) -> Scene:
        trainer = self._trainer
        counters: dict[str, float] = {
            "global_step": trainer.global_step,
            "current_epoch": trainer.current_epoch,
            **{f"the count of values in {name}": count for name, count in metrics.update_counts(trainer).items()},
        }
        precision = str(trainer.precision)
        dtypes = {each.dtype for each in trainer.lightning_module.parameters() if each.is_floating_point()}
        if "bf16" in precision or "engine" in precision:
            dtypes.add(torch.bfloat16)
        if "16" in precision:
            dtypes.add(torch.float16)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        stepped = self._strategy.stepped_tensors()
        return Scene(trainer.strategy.root_device, trainer.optimizers, schedulers, stepped, counters, dtypes)
