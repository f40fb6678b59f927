"""Drives a session from Lightning's fit loop. Every public hook lies in the middle of something, so this steps in."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from lightning_preempt import _activity
from lightning_preempt._bases import Callback, Trainer
from lightning_preempt._errors import UnsupportedError
from lightning_preempt._io.keys import StateTree, without_our_keys
from lightning_preempt._io.read_ahead import ReadAhead
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._lightning import launchers
from lightning_preempt._lightning.private_api import check_lightning
from lightning_preempt._lightning.strategies import adapter_for
from lightning_preempt._lightning.training import Fit
from lightning_preempt._lightning.workarounds import repeat_last_averaging
from lightning_preempt._patches import Patches
from lightning_preempt._session.session import Session
from lightning_preempt._session.training import Boundary, BoundaryKind
from lightning_preempt._settings import Settings

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher


class FitLoop:
    """Lasts from the callback's `setup` to its `teardown`, and leaves the Trainer as it was."""

    def __init__(
        self,
        trainer: Trainer,
        callback: Callback,
        settings: Settings,
        io: ShardedIO,
        ahead: ReadAhead | None,
        give_up: Callable[[UnsupportedError], None],
    ) -> None:
        """`give_up` raises that error, or closes this and lets the fit go on."""
        strategy = adapter_for(trainer)
        check_lightning(trainer)
        strategy.check_settings()
        self._trainer = trainer
        self._callback = callback
        self._ahead = ahead
        self._give_up = give_up
        self._loaded: StateTree | None = None  # What Lightning was handed, until it has restored that.
        self._has_asked = False  # For a checkpoint.
        self._is_finders_restore = False
        self._has_begun = False
        self.patches = Patches()
        self._ranks = launchers.join_ranks(trainer)
        with ExitStack() as on_failure:
            on_failure.callback(self._ranks.leave)
            on_failure.enter_context(self.patches)
            self._fit = Fit(trainer, strategy, settings, self._ranks, self.patches)
            self._step_in()
            self.session = Session(settings, self._fit, io, self._ranks, launchers.TrainerLauncher(trainer))
            on_failure.pop_all()

    def open(self) -> None:
        session = self.session
        launchers.replace_signal_handlers(self._trainer, self.patches, session.monitor)
        session.open()
        launchers.allow_saved_config(self._trainer, self._ranks, session.has_earlier_attempt)

    def close(self, error: BaseException | None) -> None:
        with self.patches:
            self.session.close(error)

    # In the order in which Lightning calls them. Each gets the method that it stands in for.

    def _resume_start(self, load: Callable[..., None], checkpoint_path: object = None, **options: object) -> None:
        """Lightning is about to load `ckpt_path`. The job's newest valid checkpoint takes its place."""
        self._is_finders_restore = self._has_asked
        self._has_asked = True
        checkpoint = None
        if not self._is_finders_restore:
            try:
                self._fit.model.check_model()
                if self._trainer.strategy.restore_checkpoint_after_setup:  # Otherwise they are an earlier fit's.
                    self._fit.optimizers.note_setup()
                checkpoint = self.session.auto_resume(checkpoint_path, self._ahead)
            except UnsupportedError as error:
                self._give_up(error)
        if checkpoint is None:
            load(checkpoint_path, **options)
            return
        self._loaded = without_our_keys(checkpoint.state)
        self._trainer._checkpoint_connector._ckpt_path = checkpoint.folder.url
        self._trainer._checkpoint_connector._loaded_checkpoint = self._loaded

    def _restore_callbacks(self, restore: Callable[[], None]) -> None:
        restore()
        if not self._is_finders_restore:
            self.session.after_load()

    def _restore_training_state(self, restore: Callable[[], None]) -> None:
        if self._is_finders_restore:
            self._is_finders_restore = False
            restore()
            return
        if self._loaded and self._fit.progress.is_resuming:
            # A finder that ran in `on_fit_start` has dropped what was loaded.
            self._trainer._checkpoint_connector._loaded_checkpoint = self._loaded
            self._fit.optimizers.hand_to_lightning(self._loaded)
        restore()
        self._loaded = None
        self._fit.note_setup()
        self.session.after_set_up()
        if self._fit.progress.is_resuming:
            self._trainer.fit_loop.epoch_loop.val_loop._restarting = True  # Skips the sanity check.

    def _run(self, run: Callable[[], None]) -> None:
        if self._is_finder_running():
            with self._fit.data.lent_to_finder():
                run()
            return
        self._fit.progress.rewind()
        run()
        if not self._has_begun and self._fit.progress.boundary is BoundaryKind.END and self.session.has_to_end:
            self._trainer.fit_loop.on_run_start()
            repeat_last_averaging(self._trainer)
            self._begin()
            self._trainer.fit_loop.on_run_end()
        if not self._has_begun:
            self._begin(trains_on=False)
        self._boundary(BoundaryKind.END)

    def _start_training(self, start_training: Callable[[], None]) -> None:
        with (
            self.session.repeatable("training"),
            self._fit.optimizers.watching_start(),
            self._fit.modes.watching_start(),
        ):
            start_training()
        self._fit.trainer_settings.note_start()

    def _start_epoch(self, start_epoch: Callable[[], None]) -> None:
        if not self._has_begun and self._fit.progress.boundary is BoundaryKind.END:
            self._begin()  # A finished job goes on under a higher limit, and this epoch is a new one.
        self._trainer.fit_loop.setup_data()  # Lightning's first step in there, which a resume does not repeat.
        with self.session.repeatable("epoch"):
            start_epoch()

    def _start_batch(self, advance: Callable[[object], None], fetcher: object) -> None:
        if not self._has_begun:
            self._begin()
            if self._fit.progress.boundary is BoundaryKind.VALIDATION:
                return  # That batch has been trained on, and Lightning goes on to what follows it.
        self._boundary(BoundaryKind.BATCH)
        advance(fetcher)

    def _end_batch(self, end_batch: Callable[[object], None], fetcher: "_PrefetchDataFetcher") -> None:
        trainer = self._trainer
        epoch_loop = trainer.fit_loop.epoch_loop
        if epoch_loop._should_check_val_fx(fetcher):
            self._boundary(BoundaryKind.VALIDATION)
        end_batch(fetcher)
        is_stopping = trainer.should_stop or self._is_at_max_steps()
        if is_stopping and not epoch_loop._num_ready_batches_reached() and epoch_loop.done:
            self._fit.progress.boundary = BoundaryKind.BATCH
            self.session.note_cut_short()

    def _end_training(self, end_training: Callable[[], None]) -> None:
        """What the script's `on_train_end` writes goes with the machine, so a retry must be able to run it again."""
        if self._has_begun and self._fit.has_end_hook():
            self._boundary(BoundaryKind.LAST)
        end_training()

    def _begin(self, *, trains_on: bool = True) -> None:
        self._has_begun = True
        self._fit.progress.arrive()
        if trains_on:
            self._fit.data.unpause()
        self.session.begin(trains_on=trains_on)

    def _boundary(self, kind: BoundaryKind) -> None:
        strategy = self._fit.model
        is_accumulating = strategy.is_accumulating()
        can_save = strategy.saves_within_accumulation or not is_accumulating
        self._fit.progress.boundary = BoundaryKind.END if kind is BoundaryKind.LAST else kind
        fit_loop = self._trainer.fit_loop
        done = fit_loop.epoch_loop.batch_progress.current.ready
        left = min(-done % self._trainer.accumulate_grad_batches, fit_loop.max_batches - done) if is_accumulating else 0
        is_over = kind is BoundaryKind.VALIDATION and self._is_after_last_step()
        where = Boundary(kind, fit_loop.total_batch_idx, is_accumulating, can_save, max(1, int(left)), is_over)
        self.session.boundary(where)

    def _is_after_last_step(self) -> bool:
        trainer = self._trainer
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        is_epoch_over = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        return self._is_at_max_steps() or (is_last_epoch and is_epoch_over)

    def _is_at_max_steps(self) -> bool:
        return 0 <= self._trainer.max_steps <= self._trainer.global_step  # It is -1 where there is no limit.

    def _step_in(self) -> None:
        connector = self._trainer._checkpoint_connector
        fit_loop = self._trainer.fit_loop
        wrappers: list[tuple[object, str, Callable[..., None]]] = [
            (connector, "resume_start", self._resume_start),
            (connector, "restore_callbacks", self._restore_callbacks),
            (connector, "restore_training_state", self._restore_training_state),
            (fit_loop, "on_run_start", self._start_training),
            (fit_loop, "on_advance_start", self._start_epoch),
            (fit_loop.epoch_loop, "advance", self._start_batch),
            (fit_loop.epoch_loop, "on_advance_end", self._end_batch),
            (fit_loop, "on_run_end", self._end_training),
        ]
        for owner, name, wrapper in wrappers:
            self.patches.wrap(owner, name, partial(self._unless_finder_runs, wrapper))
        self.patches.wrap(fit_loop, "run", self._run)

    def _is_finder_running(self) -> bool:
        """The learning-rate and batch-size finders run the loop for their own ends, with the callbacks swapped."""
        return not any(callback is self._callback for callback in self._trainer.callbacks)

    def _unless_finder_runs(
        self, wrapper: Callable[..., None], original: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        _activity.note()
        return original(*args, **kwargs) if self._is_finder_running() else wrapper(original, *args, **kwargs)
