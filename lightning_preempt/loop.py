"""The protection for a loop that is written by hand. It imports no Lightning."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any, TypeVar

from lightning_preempt import _settings as check
from lightning_preempt._arguments import WithSettings
from lightning_preempt._errors import ConfigurationError
from lightning_preempt._loop.block import read_callers_block
from lightning_preempt._loop.course import Course
from lightning_preempt._platforms.trials import optuna_parameters
from lightning_preempt._visits import this_origin

T = TypeVar("T")

__all__ = ["PreemptLoop"]


class PreemptLoop(WithSettings):
    """Saves a loop in plain PyTorch or Fabric as it runs, and resumes it when the same job runs again.

    ```python
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "tokens": 0}
    with PreemptLoop("s3://my-bucket/runs", state) as loop:
        for epoch in loop.epochs(3):
            for index, batch in loop.enumerate(loader):
                ...
    ```

    Args:
        dirpath: A folder, a mount, or a URL.
        state: All that training changes: modules, optimizers, schedulers, objects with a `state_dict`, and plain
            values. Entering the block restores it in place.
        max_steps: Ends both iterators after this many steps. A finished job goes on when it is raised.
        arguments: Those of `PreemptCheckpoint`.
    """

    def __init__(
        self, dirpath: str | os.PathLike[str], state: dict[str, Any], *, max_steps: int | None = None, **arguments: Any
    ) -> None:
        if not (isinstance(state, dict) and all(isinstance(key, str) for key in state)):
            raise ConfigurationError(
                'state must be a dict with names as keys, as in {"model": model, "optimizer": optimizer}.'
            )
        super().__init__(dirpath, **arguments)
        self._state = state
        self._max_steps = None if max_steps is None else check.whole_number(max_steps, "max_steps", 1)
        self._course: Course | None = None
        self._last_step = 0

    def __enter__(self) -> "PreemptLoop":
        if self._course:
            raise ConfigurationError("This PreemptLoop is running already.")
        settings = replace(self._settings, trial=optuna_parameters(), origin=this_origin())
        self._course = Course(settings, self._state, self._max_steps, read_callers_block())
        try:
            self._course.open()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        course = self._running()
        self._settings = replace(
            self._settings, job_id=(course.session.settings if course.session else self._settings).job_id
        )
        try:
            course.close(error)
        finally:
            self._last_step = course.training.step
            self._course = None

    @property
    def step(self) -> int:
        """The steps so far, over all attempts. Of several optimizers, the one that has taken most counts."""
        return self._course.training.step if self._course else self._last_step

    @property
    def job_url(self) -> str:
        """The job's folder, as `list_checkpoints` and `load_checkpoint` take it."""
        session = self._course and self._course.session
        return (session.settings if session else self._settings).job_url

    def epochs(self, *bounds: int) -> Iterator[int]:
        """As `range(*bounds)`, from the saved epoch on. A loop with no inner one may count its steps with this."""
        return self._running().epochs(range(*bounds))

    def enumerate(self, loader: Iterable[T], start: int = 0) -> Iterator[tuple[int, T]]:
        """As `enumerate(loader, start)`, from the saved batch on. Between two batches, the job is saved."""
        return self._running().enumerate(loader, start)

    def request_save(self) -> None:
        """Saves before the next step, or with several ranks at most two steps later. Any thread of any rank may ask."""
        if self._course and self._course.session:
            self._course.session.request_save()

    def _running(self) -> Course:
        if self._course is None:
            raise ConfigurationError("Enter the loop first: with PreemptLoop(dirpath, state) as loop: ...")
        return self._course
