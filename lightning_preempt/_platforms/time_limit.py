"""Tells when a job must stop in order to be saved before its time limit."""

import os
import time

from lightning_preempt._platforms import schedulers

MARGIN_SECONDS = 10.0
_SECONDS_BETWEEN_QUESTIONS = 1800.0  # SLURM's controller serves a whole cluster.


class TimeLimit:
    """For one rank. It leaves as late as it can, so that a warning signal which the user has asked for comes first."""

    def __init__(self) -> None:
        self._began = time.time()
        self._end = schedulers.time_limit_at_start()
        self._asked_at = self._began if self._end else 0.0

    @staticmethod
    def may_exist() -> bool:
        return "SLURM_JOB_ID" in os.environ or schedulers.time_limit_at_start() is not None

    def seconds_left_if_up(self, seconds_to_stop: float) -> float | None:
        """It may block."""
        if self._is_up(seconds_to_stop) or time.time() - self._asked_at > _SECONDS_BETWEEN_QUESTIONS:
            self._end = schedulers.time_limit()
            self._asked_at = time.time()
        return self._end - time.time() if self._end and self._is_up(seconds_to_stop) else None

    def _is_up(self, seconds_to_stop: float) -> bool:
        """A short job still trains for half of its time. A limit that has passed is none."""
        if self._end is None:
            return False
        return 0 < self._end - time.time() < min(MARGIN_SECONDS + 2 * seconds_to_stop, (self._end - self._began) / 2)
