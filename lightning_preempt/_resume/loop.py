"""Steps into Lightning's fit loop: to supply the checkpoint, to carry out the resume, and to report boundaries."""

from collections.abc import Callable
from typing import Any, Protocol

from lightning_preempt._resume import model, quirks, strategies
from lightning_preempt._resume.data import Data
from lightning_preempt._resume.keys import KEY
from lightning_preempt._resume.patches import Patches
from lightning_preempt._resume.restoration import Restoration
from lightning_preempt._resume.snapshot import Boundary, Snapshots
from lightning_preempt._transfer.ranks import Ranks
from lightning_preempt._transfer.reader import Loaded


class Listener(Protocol):
    def choose_checkpoint(self, ckpt_path: Any) -> Loaded | None:
        """`None` leaves `ckpt_path` to Lightning."""

    def on_resumed(self, doubts: list[str]) -> None: ...

    def on_boundary(self, boundary: Boundary) -> None: ...


class Loop:
    def __init__(self, trainer: Any, callback: object, ranks: Ranks, listener: Listener, patches: Patches) -> None:
        self._trainer, self._callback, self._ranks, self._listener = trainer, callback, ranks, listener
        self._patches = patches
        self._data = Data(trainer, patches)
        self.snapshots = Snapshots(trainer, self._data)
        self._restoration: Restoration | None = None
        self._has_chosen = self._finder_is_restoring = False
        connector, fit_loop = trainer._checkpoint_connector, trainer.fit_loop
        wrappers: list[tuple[object, str, Callable[..., None]]] = [
            (connector, "resume_start", self._resume_start),
            (connector, "restore_training_state", self._restore_training_state),
            (fit_loop, "on_run_start", self._start_training),
            (fit_loop, "on_advance_start", self._start_epoch),
            (fit_loop, "on_advance_end", self._end_epoch),
            (fit_loop.epoch_loop, "advance", self._start_batch),
            (fit_loop.epoch_loop, "on_advance_end", self._end_batch),
        ]
        for owner, name, wrapper in wrappers:
            patches.wrap(owner, name, self._unless_borrowed(wrapper))
        patches.wrap(fit_loop, "run", self._run)

    def close(self) -> None:
        quirks.suspend_max_steps(self._trainer, False)
        self._data.close()

    def _is_borrowed(self) -> bool:
        """The learning-rate and batch-size finders run the loop for their own ends, with the callbacks swapped."""
        return not any(callback is self._callback for callback in self._trainer.callbacks)

    def _unless_borrowed(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_borrowed() else wrapper(original, *args, **kwargs)

        return choose

    def _resume_start(self, resume_start: Callable[..., None], checkpoint_path: Any = None, **options: Any) -> None:
        self._finder_is_restoring, self._has_chosen = self._has_chosen, True
        loaded = None if self._finder_is_restoring else self._listener.choose_checkpoint(checkpoint_path)
        if loaded is None:
            resume_start(checkpoint_path, **options)
            return
        connector = self._trainer._checkpoint_connector
        checkpoint = loaded.state
        model.align_compiled_names(checkpoint, self._trainer.lightning_module)
        strategies.load_plainly(self._trainer, self._patches)
        if KEY in checkpoint:
            strategies.check_resizable(checkpoint, self._ranks.size)
            self._restoration = Restoration(self._trainer, checkpoint, self._data, self.snapshots)
            checkpoint = self._restoration.for_lightning()
        connector._ckpt_path, connector._loaded_checkpoint = loaded.folder.url, checkpoint

    def _restore_training_state(self, restore: Callable[[], None]) -> None:
        connector = self._trainer._checkpoint_connector
        if self._restoration is None or self._finder_is_restoring:
            self._finder_is_restoring = False
            restore()
            return
        # A finder that ran in `on_fit_start` has dropped what was loaded.
        connector._loaded_checkpoint = connector._loaded_checkpoint or self._restoration.for_lightning()
        self._restoration.arrange_optimizers()
        restore()
        self._trainer.fit_loop.epoch_loop.val_loop._restarting = True  # Skips the sanity check.

    def _run(self, run: Callable[[], None]) -> None:
        if self._is_borrowed():
            self._run_borrowed(run)
            return
        if self._restoration:
            self._restoration.rewind()
        run()
        if self._restoration:  # There was nothing left to train.
            self._restoration.land(self._ranks, with_data=False)
            self._restoration = None
        self._listener.on_boundary(Boundary.END)

    def _run_borrowed(self, run: Callable[[], None]) -> None:
        if self._restoration is None:
            run()
            return
        self._restoration.expect_data(False)
        self._trainer.fit_loop._combined_loader = None
        run()
        self._restoration.expect_data(True)

    def _start_training(self, start_training: Callable[[], None]) -> None:
        self.snapshots.note_start("training", self._restoration.progress if self._restoration else None)
        start_training()

    def _start_epoch(self, start_epoch: Callable[[], None]) -> None:
        if self._restoration and self._restoration.boundary is Boundary.END:
            self._land(self._restoration)
        self.snapshots.note_start("epoch", self._restoration.progress if self._restoration else None)
        start_epoch()

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        self.snapshots.note_epoch_end()
        end_epoch()

    def _start_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        landed_at = self._land(self._restoration) if self._restoration else None
        if landed_at is Boundary.VALIDATION:
            return  # That batch has been trained on, and Lightning goes on to what follows it.
        self._listener.on_boundary(Boundary.BATCH)
        advance(fetcher)

    def _end_batch(self, end_batch: Callable[[Any], None], fetcher: Any) -> None:
        if self._trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher):
            self._listener.on_boundary(Boundary.VALIDATION)
        end_batch(fetcher)

    def _land(self, restoration: Restoration) -> Boundary:
        self._restoration = None
        self._listener.on_resumed(restoration.land(self._ranks))
        return restoration.boundary
