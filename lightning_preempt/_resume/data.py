"""All of a fit's data: how its loaders were made, and where they stand."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader

from lightning_preempt._resume.batches import Batches
from lightning_preempt._resume.datamodule import DataModuleState
from lightning_preempt._resume.generators import Generators
from lightning_preempt._resume.leaves import Leaf
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.quirks import in_epoch
from lightning_preempt._resume.tap import Tap

Saved = Mapping[str, Any]


class _Maker:
    """Watches a loop make its loaders.

    `train_dataloader()` may read the epoch, the datamodule or a generator, so a resume calls it with those as they
    were the last time that the interrupted job called it.
    """

    def __init__(self, trainer: Any, loop: Any, stage: str, patches: Patches, made: Callable[[], None]) -> None:
        self.recipe: Saved | None = None
        self.awaiting_resume = False
        self._trainer, self._loop, self._stage, self._made = trainer, loop, stage, made
        self._datamodule = DataModuleState(trainer)
        self._repeated: Any = None
        patches.wrap(loop, "setup_data", self._set_up)

    def repeat(self, recipe: Saved | None) -> None:
        """Until `awaiting_resume` is cleared, the loop's loaders are made by `recipe`, once."""
        self.recipe, self.awaiting_resume = recipe, True

    def _set_up(self, set_up: Callable[[], None]) -> None:
        loop, last_made = self._loop, f"_last_{self._stage}_dl_reload_epoch"
        if not self.awaiting_resume:
            # A hook that ran before ours may have made the loaders, by asking for `estimated_stepping_batches`.
            is_unseen = self.recipe is None and loop._combined_loader is not None
            if is_unseen or loop._combined_loader is None or getattr(loop, f"_should_reload_{self._stage}_dl"):
                recipe, loop._combined_loader = self._conditions(), None
                with self._as_it_was(recipe) if is_unseen else nullcontext():
                    set_up()
                self.recipe = {**recipe, "last_made": getattr(loop, last_made)}
                self._made()
        elif self.recipe and (loop._combined_loader is None or loop._combined_loader is not self._repeated):
            loop._combined_loader = None
            with self._as_it_was(self.recipe):
                set_up()
            setattr(loop, last_made, self.recipe["last_made"])
            self._repeated = loop._combined_loader
            self._made()

    def _conditions(self) -> dict[str, Any]:
        return {
            "epoch": self._trainer.current_epoch,
            "generators": self._generators().capture(),
            "datamodule": self._datamodule.capture(),
        }

    def _generators(self) -> Generators:
        return Generators(module=self._trainer.lightning_module, datamodule=self._trainer.datamodule)

    @contextmanager
    def _as_it_was(self, recipe: Saved) -> Iterator[None]:
        generators = self._generators()
        now = generators.capture()
        with self._datamodule.rewound(recipe["datamodule"]), in_epoch(self._trainer, recipe["epoch"]):
            generators.restore(recipe["generators"])
            yield
            generators.restore(now)


class Data:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer = trainer
        self._fit_loop, self._val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        patches.wrap(self._fit_loop, "setup_data", self._set_up_training)
        self._train = _Maker(trainer, self._fit_loop, "train", patches, lambda: None)
        self._val = _Maker(trainer, self._val_loop, "val", patches, self._tap_validation)
        self._batches: Batches | None = None
        self._val_taps: list[Tap] = []
        self._val_patches = Patches()

    def close(self) -> None:
        self._val_patches.undo()
        if self._batches is not None:
            self._batches.detach()

    def loaders(self) -> list[Any]:
        loops = (self._fit_loop, self._val_loop)
        return [
            loader for loop in loops if loop._combined_loader is not None for loader in loop._combined_loader.flattened
        ]

    def capture(self, *, within_epoch: bool) -> dict[str, Any]:
        batches = self._batches
        assert batches is not None
        return {
            "train_recipe": self._train.recipe,
            "val_recipe": self._val.recipe,
            "shape": batches.shape(),
            "position": batches.position() if within_epoch else None,
            "parked": [idle.park() for idle in self._idle(within_epoch)],
            "val_batches_seen": dict(self._val_loop._seen_batches_per_dataloader),
        }

    def expect(self, saved: Saved | None) -> None:
        """From here to `resume`, loaders are made as they were, and load nothing. `None` calls that off."""
        if saved:
            self._train.repeat(saved["train_recipe"])
            self._val.repeat(saved["val_recipe"])
        else:
            self._train.awaiting_resume = self._val.awaiting_resume = False
            if self._batches is not None:
                self._batches.set_dormant(False)

    def changes(self, saved: Saved) -> list[str]:
        """What has changed so that the saved position no longer names the same samples."""
        assert self._batches is not None
        before, now = saved["shape"], self._batches.shape()
        return [
            f"the {name} was {before[name]} and is {now[name]}"
            for name in now
            if before.get(name, now[name]) != now[name]
        ]

    def resume(self, saved: Saved) -> list[str]:
        """Returns the reasons why what follows may differ from the interrupted job. Disturbs the generators."""
        batches, position = self._wake(saved), saved["position"]
        for idle, parked in zip(self._idle(position is not None), saved["parked"], strict=False):
            idle.unpark(parked)
        if position:
            batches.resume(position)
        return [doubt for leaf in batches.leaves for doubt in leaf.doubts]

    def resume_changed(self, saved: Saved) -> int | None:
        """In place of `resume`, where there are `changes`. See `Batches.deal_anew`."""
        batches = self._wake(saved)
        return batches.deal_anew(saved["position"]) if saved["position"] else None

    def _wake(self, saved: Saved) -> Batches:
        self._val_loop.setup_data()
        self.expect(None)
        self._val_loop._seen_batches_per_dataloader.update(saved["val_batches_seen"])
        assert self._batches is not None
        return self._batches

    def _idle(self, within_epoch: bool) -> list[Leaf | Tap]:
        """The loaders that are between two passes."""
        assert self._batches is not None
        return [*([] if within_epoch else self._batches.leaves), *self._val_taps]

    def _set_up_training(self, set_up: Callable[[], None]) -> None:
        """Lightning makes the loaders and starts on them in one call. We step in at the one method in between."""
        once, before = Patches(), self._batches

        def track(load_states: Callable[[], None]) -> None:
            load_states()
            if before is not None:
                before.detach()
            self._batches = Batches(self._fit_loop._combined_loader, DataModuleState(self._trainer))
            self._batches.set_dormant(self._train.awaiting_resume)
            stack.enter_context(self._batches.showing_leaves())

        with ExitStack() as stack:
            stack.callback(once.undo)
            once.wrap(self._fit_loop, "_load_combined_loader_states", track)
            set_up()
        if self._batches is not None and self._batches is not before:
            self._batches.feed(self._fit_loop._data_fetcher)

    def _tap_validation(self) -> None:
        if self._val_loop._combined_loader is None:
            return
        previous = {id(tap.loader): tap for tap in self._val_taps}
        loaders = [loader for loader in self._val_loop._combined_loader.flattened if isinstance(loader, DataLoader)]
        if [id(loader) for loader in loaders if loader.num_workers] == list(previous):
            return
        self._val_patches.undo()
        self._val_taps = [Tap(loader, self._val_patches, always=True) for loader in loaders if loader.num_workers]
