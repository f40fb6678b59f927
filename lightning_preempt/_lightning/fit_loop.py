"""Steps into Lightning's fit loop where it has no hook: to supply the checkpoint, restore it, and report boundaries."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lightning_preempt._bases import Callback, Trainer
from lightning_preempt._io.keys import KEY
from lightning_preempt._io.ranks import Ranks
from lightning_preempt._io.reader import Checkpoint
from lightning_preempt._lightning.restore import Report, Restore
from lightning_preempt._lightning.snapshot import Boundary, TrainerState
from lightning_preempt._patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher


class FitLoop:
    """Gives the callback two more hooks.

    `on_restore` runs when Lightning is about to load `ckpt_path`, and may call `restore` to load ours instead.
    `on_boundary` runs wherever the fit can be saved, and by then the restore is complete.
    """

    def __init__(
        self,
        trainer: Trainer,
        callback: Callback,
        state: TrainerState,
        ranks: Ranks,
        patches: Patches,
        on_restore: Callable[[], None],
        on_boundary: Callable[[Boundary], None],
    ) -> None:
        self._trainer, self._callback, self._ranks, self._patches = trainer, callback, ranks, patches
        self._on_restore, self._on_boundary = on_restore, on_boundary
        self.state = state
        self.ckpt_path: object = None  # What `fit` was given.
        self.report: Report | None = None  # Of the restore, once it is complete.
        self.has_ended = False
        self._restore: Restore | None = None
        self._has_asked = self._has_supplied = self._finder_is_restoring = False
        connector, fit_loop = trainer._checkpoint_connector, trainer.fit_loop
        wrappers: list[tuple[object, str, Callable[..., None]]] = [
            (connector, "resume_start", self._resume_start),
            (connector, "restore_callbacks", self._restore_callbacks),
            (connector, "restore_training_state", self._restore_training_state),
            (fit_loop, "on_run_start", self._start_training),
            (fit_loop, "on_advance_start", self._start_epoch),
            (fit_loop.epoch_loop, "advance", self._start_batch),
            (fit_loop.epoch_loop, "on_advance_end", self._end_batch),
        ]
        for owner, name, wrapper in wrappers:
            patches.wrap(owner, name, partial(self._unless_finder_runs, wrapper))
        patches.wrap(fit_loop, "run", self._run)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Hands `checkpoint` to Lightning, and sees to the rest as the loop starts."""
        connector, state, strategy = self._trainer._checkpoint_connector, checkpoint.state, self.state.strategy
        strategy.accept_local_state(state, self._patches)
        if KEY in state:
            strategy.check_resizable(state, self._ranks.size)
            self._restore = Restore(self.state, state, self._patches)
            state = self._restore.checkpoint
        connector._ckpt_path, connector._loaded_checkpoint, self._has_supplied = checkpoint.folder.url, state, True

    def _finder_runs(self) -> bool:
        """The learning-rate and batch-size finders run the loop for their own ends, with the callbacks swapped."""
        return not any(callback is self._callback for callback in self._trainer.callbacks)

    def _unless_finder_runs(
        self, wrapper: Callable[..., None], original: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        return original(*args, **kwargs) if self._finder_runs() else wrapper(original, *args, **kwargs)

    # In the order in which Lightning calls them.

    def _resume_start(
        self, resume_start: Callable[..., None], checkpoint_path: object = None, **options: object
    ) -> None:
        self._finder_is_restoring, self._has_asked = self._has_asked, True
        if not self._finder_is_restoring:
            self.ckpt_path = checkpoint_path
            self.state.note_model()
            self._on_restore()
        if self._finder_is_restoring or not self._has_supplied:
            resume_start(checkpoint_path, **options)

    def _restore_callbacks(self, restore: Callable[[], None]) -> None:
        restore()
        if self._restore and not self._finder_is_restoring:
            self._restore.note_loaded()

    def _restore_training_state(self, restore: Callable[[], None]) -> None:
        if self._finder_is_restoring:
            self._finder_is_restoring = False
            restore()
            return
        if self._restore:
            # A finder that ran in `on_fit_start` has dropped what was loaded.
            self._trainer._checkpoint_connector._loaded_checkpoint = self._restore.checkpoint
            self._restore.prepare_optimizers()
        restore()
        self.state.note_set_up()
        if self._restore:
            self._trainer.fit_loop.epoch_loop.val_loop._restarting = True  # Skips the sanity check.

    def _run(self, run: Callable[[], None]) -> None:
        if self._finder_runs():
            self._run_for_finder(run)
            return
        if self._restore:
            self._restore.rewind()
        run()
        if self._restore:  # There was nothing left to train.
            self.report = self._restore.finish(self._ranks, with_data=False)
            self._restore = None
        self.has_ended = True
        self._on_boundary(Boundary.END)

    def _run_for_finder(self, run: Callable[[], None]) -> None:
        if self._restore is None:
            run()
            return
        self._restore.expect_data(False)
        self._trainer.fit_loop._combined_loader = None
        run()
        self._restore.expect_data(True)

    def _start_training(self, start_training: Callable[[], None]) -> None:
        restore = self._restore
        with self.state.starting_training(
            restore.progress if restore else None, restore.start_effects if restore else {}
        ):
            start_training()

    def _start_epoch(self, start_epoch: Callable[[], None]) -> None:
        if self._restore and self._restore.boundary is Boundary.END:
            self._finish_restore(self._restore)
        self._trainer.fit_loop.setup_data()  # Lightning's first step in there, which a resume does not repeat.
        if self._restore:
            self._restore.prepare_epoch()
        with self.state.starting_epoch(self._restore.progress if self._restore else None):
            start_epoch()

    def _start_batch(self, advance: Callable[[object], None], fetcher: object) -> None:
        if self._restore and self._finish_restore(self._restore) is Boundary.VALIDATION:
            return  # That batch has been trained on, and Lightning goes on to what follows it.
        self._on_boundary(Boundary.BATCH)
        advance(fetcher)

    def _end_batch(self, end_batch: Callable[[object], None], fetcher: "_PrefetchDataFetcher") -> None:
        if self._trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher):
            self._on_boundary(Boundary.VALIDATION)
        end_batch(fetcher)
        self.state.note_batch_end()

    def _finish_restore(self, restore: Restore) -> Boundary:
        self._restore, self.report = None, restore.finish(self._ranks)
        return restore.boundary
