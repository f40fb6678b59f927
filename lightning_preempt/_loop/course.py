"""Drives a session from the two iterators of a loop.

A resume lets the script run up to the `enumerate` in which it was saved, and restores everything there. Passes that
have trained already give no batch on the way.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from lightning_preempt._checks.plan import current_plan
from lightning_preempt._errors import ConfigurationError
from lightning_preempt._io.sharded import ShardedIO
from lightning_preempt._loop.batches import Batches, Pairs
from lightning_preempt._loop.block import Block
from lightning_preempt._loop.contents import Contents
from lightning_preempt._loop.data import Pass
from lightning_preempt._loop.own_iterators import OwnIterators
from lightning_preempt._loop.ranks import rank_and_size, require_agreement
from lightning_preempt._loop.training import LoopTraining, Progress
from lightning_preempt._patches import Patches
from lightning_preempt._platforms import schedulers
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.session import Session
from lightning_preempt._session.training import Boundary, BoundaryKind, Launcher
from lightning_preempt._session.witness import Standing, Witness
from lightning_preempt._settings import Settings
from lightning_preempt._state.description import length
from lightning_preempt._values.digest import digest

MAX_BATCHES_TO_FIRST_STEP = 1024
_NOT_REACHED = (
    "The job was saved within a loop.enumerate that the script has not come to again. Whether that runs must depend "
    "only on what is in state."
)
_WRAPPED = (
    "loop.enumerate is wrapped, as by zip, islice or iter. After a resume, such a wrapper would count from 0 again. "
    "Wrap the loader, as in loop.enumerate(zip(first, second)), or break at an index. A bar such as tqdm may stay."
)


class Course:
    """Lasts from the start of the `with` block to its end."""

    def __init__(self, settings: Settings, state: dict[str, Any], max_steps: int | None, block: Block) -> None:
        self._patches = Patches()
        self._repeated = ExitStack()  # The part of the script that is running, and that a resume runs again.
        self._has_begun = False
        self._has_epochs = False
        self._is_in_epoch = False
        self._is_in_batch = False
        self._was_left_by_break = False  # The latest pass.
        self._total_at_fetch = 0  # Of the optimizers' steps.
        self._trained_loader: object = None
        self._handed_out = WeakSet[Batches]()
        self.session: Session | None = None
        self._witness: Witness | None = None
        with ExitStack() as on_failure:
            on_failure.enter_context(self._patches)
            self._patches.callback(block.variables.close)
            rank, size = rank_and_size()
            contents = Contents(state, rank, size)
            self._ranks = Ranks.join(None, contents.device) if size > 1 else Ranks()
            on_failure.callback(self._ranks.leave)
            self._ranks.on_all(contents.check)
            shapes = f"{digest(ascii([[name, list(each.shape)] for name, each in contents.parameters().items()])):x}"
            require_agreement(
                self._ranks,
                {
                    "the keys of state": sorted(state),
                    "the model's shapes": shapes,
                    "max_steps": max_steps,
                    "every_n_train_steps": settings.every_n_train_steps,
                },
            )
            self.training = LoopTraining(contents, block, settings, max_steps, self._ranks, self._patches)
            self._recorders = [self.training.recorder]
            self._own_iterators = OwnIterators(lambda: self._is_in_batch, self._patches)
            plan = current_plan()
            if not plan or plan.is_protected:
                launcher = Launcher(contents.strategy)
                launcher.is_first_on_machine = os.environ.get("LOCAL_RANK", "0") == "0"
                io = ShardedIO(weights_only=settings.weights_only)
                self.session = Session(settings, self.training, io, self._ranks, launcher)
            if plan:
                self._recorders.append(self.training.new_recorder(self._patches))
                self._witness = Witness(plan, settings, self.session, contents, self._recorders[-1], self._standing)
            on_failure.pop_all()

    def open(self) -> None:
        if session := self.session:
            session.monitor.listen(schedulers.warning_signal())
            session.open()
            session.auto_resume()
            session.after_load()
            session.after_set_up()
            self.training.show_saved_values()
            self.training.counter.before_update = session.before_update
            self._repeated.enter_context(session.repeatable("training"))
        self._total_at_fetch = self.training.counter.total

    def close(self, error: BaseException | None) -> None:
        try:
            self._close_passes()
            if error is None and self.training.saved and not self._saved.has_ended:
                raise ConfigurationError(_NOT_REACHED)
            if error is None:
                self._end(has_stopped=self._has_epochs or self._was_left_by_break)
            elif self._witness:
                self._witness.note_exception(error)
        except BaseException as failure:
            error = failure
            raise
        finally:
            with self._patches:
                if self.session:
                    self.session.close(error)

    def epochs(self, numbers: range) -> Iterator[int]:
        training = self.training
        if self._has_epochs or self._progress.trained_passes:
            raise ConfigurationError(
                "loop.epochs comes once, before any step. Give a further stage its own PreemptLoop."
            )
        self._has_epochs = True
        require_agreement(self._ranks, {"the epochs": str(numbers)})
        training.max_epochs = len(numbers)
        if training.saved and not self._goes_on(len(numbers)):
            self._end(has_stopped=False)
            return
        if not (training.saved and training.saved["data"]["current"]):
            self._begin()
            self._progress.has_epochs = True
            self._boundary(BoundaryKind.BATCH)
        for number in numbers[(self._saved if training.saved else self._progress).epoch :]:
            if self._is_at_limit():
                break
            if not (training.saved or self._progress.has_passes):  # The loop counts its steps as epochs.
                self._boundary(BoundaryKind.BATCH)
            self._start_epoch()
            yield number
            self._end_epoch()
        self._end(has_stopped=False)

    def enumerate(self, loader: Iterable[Any], start: int) -> Batches:
        batches = Batches(partial(self._run_pass, loader), start)
        self._handed_out.add(batches)
        return batches

    def _run_pass(self, loader: Iterable[Any], batches: Batches) -> Pairs:
        training = self.training
        if training.data.current:  # An evaluation within a pass.
            yield from self._unprotected(loader)
            return
        number = self._progress.passes
        try:
            if not training.saved:
                is_over = self._progress.has_ended or self._is_at_limit() or self._has_epochs != self._is_in_epoch
                yield from self._after_the_end(loader) if is_over else self._train_on(loader, number, batches)
            elif self._is_place_of_resume(number, loader):
                yield from self._train_on(loader, number, batches)
            elif self._saved.has_epochs != self._has_epochs or number < max(self._saved.trained_passes, default=0):
                is_done = self._saved.has_epochs == self._has_epochs and number in self._saved.trained_passes
                yield from () if is_done else self._unprotected(loader)
            elif number not in self._saved.trained_passes:
                yield from self._after_the_end(loader) if self._saved.has_ended else self._unprotected(loader)
        finally:
            self._progress.passes = number + 1

    @property
    def _progress(self) -> Progress:
        return self.training.progress

    @property
    def _saved(self) -> Progress:
        assert self.training.saved is not None
        return Progress(**self.training.saved["progress"]["loop"])

    def _is_at_limit(self) -> bool:
        return self.training.max_steps is not None and self.training.counter.step >= self.training.max_steps

    # The way back.

    def _goes_on(self, epochs: float, batches: int | None = None) -> bool:
        """Whether the limits leave anything to do of the training that is resumed."""
        saved = self.training.saved
        assert saved is not None
        if not self._saved.has_ended:
            return True
        if self._saved.has_stopped or self._is_at_limit():
            return False
        cut = saved["cut_short"]
        if not cut or cut["progress"]["counts"] != saved["progress"]["counts"]:
            return self._has_epochs and self._saved.epoch < epochs
        then = Progress(**cut["progress"]["loop"])
        if then.epoch >= epochs or not (then.is_at_limit or cut["data"]["current"]["index"] < (batches or 0)):
            return False
        self.training.go_on_where_cut()
        return True

    def _is_place_of_resume(self, number: int, loader: Iterable[Any]) -> bool:
        saved = self._saved
        if saved.has_epochs != self._has_epochs:
            return False
        if saved.has_ended:
            return number == max(saved.trained_passes, default=0) and self._goes_on(math.inf, length(loader))
        return number == saved.passes

    def _begin(self, *, trains_on: bool = True) -> None:
        self._repeated.close()
        if self._has_begun:
            return
        self._has_begun = True
        if self.session:
            self.session.begin(trains_on=trains_on)
        self._total_at_fetch = self.training.counter.total
        if self._witness:
            self._witness.report_start()
            self._witness.record_next()

    # Epochs, passes and batches.

    def _start_epoch(self) -> None:
        training = self.training
        progress = self._progress
        self._repeated.close()
        self._is_in_epoch = True
        progress.passes = 0
        progress.trained_passes = []
        progress.step_at_epoch = training.step
        if training.saved:
            training.shown_step = self._saved.step_at_epoch
            if moment := training.saved["moments"].get("epoch"):
                training.objects().rewind(moment["generators"])
        if not progress.has_passes:
            self._start_batch(None)
        elif self.session:
            self._repeated.enter_context(self.session.repeatable("epoch"))

    def _end_epoch(self) -> None:
        self._close_passes()
        self._repeated.close()
        self._is_in_epoch = False
        if self.training.saved:
            raise ConfigurationError(_NOT_REACHED)
        self._end_batch()
        self._progress.has_passes = bool(self._progress.trained_passes)
        self._progress.epoch += 1

    def _close_passes(self) -> None:
        for batches in list(self._handed_out):
            batches.close()

    def _train_on(self, loader: Iterable[Any], number: int, batches: Batches) -> Iterator[tuple[int, Any]]:
        training = self.training
        self._repeated.close()
        if not training.saved:
            self._end_batch()
        current = training.data.open(loader)
        self._was_left_by_break = True
        try:
            if not training.saved:
                current.start()
            self._begin()
            for pair in self._batches(current, number):
                yield pair
                if batches.is_wrapped and training.counter.total != self._total_at_fetch:
                    raise ConfigurationError(_WRAPPED)
            self._was_left_by_break = False
        finally:
            self._note_steps(current, number)
            training.data.close()

    def _batches(self, current: Pass, number: int) -> Iterator[tuple[int, Any]]:
        """Until it has stepped, a pass may be an evaluation, whose sums a resume from its middle would lose."""
        progress = self._progress
        while True:
            self._note_steps(current, number)
            self._end_batch()
            if self._is_at_limit():
                self._note_cut_short()
                return
            is_first = not progress.trained_passes and torch.is_grad_enabled()
            has_trained = number in progress.trained_passes[-1:]
            if has_trained or (is_first and not current.index):
                is_before_evaluation = self._has_epochs and current.index == current.length
                self._boundary(BoundaryKind.VALIDATION if is_before_evaluation else BoundaryKind.BATCH)
            else:
                self._stop_if_preempted()
            try:
                batch = current.fetch()
            except StopIteration:
                if has_trained and current.position is None and not self._has_epochs:
                    self._note_cut_short()  # A longer range goes on from here.
                return
            if has_trained or is_first:
                self._start_batch(batch)
            yield current.index - 1, batch

    def _unprotected(self, loader: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for pair in enumerate(self.training.data.aside(loader)):
            self._stop_if_preempted()
            yield pair

    def _after_the_end(self, loader: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        """Only an evaluation still runs."""
        is_evaluation = not torch.is_grad_enabled() or (self._has_epochs and loader is not self._trained_loader)
        return self._unprotected(loader if is_evaluation else ())

    def _note_steps(self, current: Pass, number: int) -> None:
        if self.training.counter.total != self._total_at_fetch:
            self._trained_loader = current.given
            if number not in self._progress.trained_passes[-1:]:
                self._progress.trained_passes.append(number)

    def _start_batch(self, batch: object) -> None:
        self._is_in_batch = True
        for recorder in self._recorders:
            recorder.note_batch(batch)

    def _end_batch(self) -> None:
        """Steps that were taken outside any batch count as one."""
        counter = self.training.counter
        progress = self._progress
        has_stepped = counter.total != self._total_at_fetch
        if not (has_stepped or self._is_in_batch):
            return
        self._is_in_batch = False
        self._total_at_fetch = counter.total
        counter.note_fetch()
        self._own_iterators.end_batch()
        progress.batches += 1
        progress.window = progress.batches_in_window + 1 if has_stepped else progress.window
        progress.batches_in_window = 0 if has_stepped else progress.batches_in_window + 1
        if progress.batches_in_window == MAX_BATCHES_TO_FIRST_STEP and not counter.total and self._has_gradients():
            raise _without_steps(f"in {MAX_BATCHES_TO_FIRST_STEP} batches")
        for recorder in self._recorders:
            recorder.note_end_of_batch(None, lambda: not has_stepped)
        if self._witness:
            self._witness.end_batch()

    def _end(self, *, has_stopped: bool) -> None:
        training = self.training
        if self._progress.has_ended:
            return
        if training.saved:
            self._begin(trains_on=not self._saved.has_ended)
        else:
            self._end_batch()
            if not training.counter.total:
                raise _without_steps("before it ended")
            if not self._has_begun:
                raise ConfigurationError("Nothing was protected. Let the loop run over loop.epochs or loop.enumerate.")
            self._progress.has_stopped = has_stopped
        self._repeated.close()
        self._progress.has_ended = True
        if self._witness:
            self._witness.finish()
        self._boundary(BoundaryKind.END)

    # What the session and the other ranks hear.

    def _boundary(self, kind: BoundaryKind) -> None:
        if self.session:
            progress = self._progress
            is_accumulating = progress.batches_in_window > 0
            can_save = not (is_accumulating and self.training.model.is_sharded)  # FSDP2 may hold those gradients back.
            left = max(1, progress.window - progress.batches_in_window)
            is_over = kind is BoundaryKind.VALIDATION and progress.epoch + 1 == self.training.max_epochs
            self.session.boundary(Boundary(kind, progress.batches, is_accumulating, can_save, left, is_over))

    def _stop_if_preempted(self) -> None:
        if self.session:
            self.session.stop_if_preempted()

    def _note_cut_short(self) -> None:
        self._progress.is_at_limit = self._is_at_limit()
        if self.session:
            self.session.note_cut_short()
        self._progress.is_at_limit = False

    def _has_gradients(self) -> bool:
        return any(each.grad is not None for each in self.training.model.module.parameters())

    def _standing(self) -> Standing:
        training = self.training
        progress = self._progress
        current = training.data.current
        steps_in_epoch = (
            current.length / progress.window if current and current.length and self._has_epochs else math.inf
        )
        return Standing(
            rank=self._ranks.rank,
            ranks=self._ranks.size,
            step=training.step,
            epoch=progress.epoch if progress.has_passes else 0,
            batches=progress.batches,
            is_accumulating=progress.batches_in_window > 0,
            steps_in_epoch=steps_in_epoch,
            has_epochs=self._has_epochs and progress.has_passes,
        )


def _without_steps(when: str) -> ConfigurationError:
    return ConfigurationError(
        f"The loop has not stepped an optimizer {when}, so there is nothing to save. Call step() on an optimizer that "
        "is in state."
    )
