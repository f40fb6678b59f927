"""The ranks' farewell after a signal: one message and one requeue, and no rank leaves before all are ready."""

import threading
from contextlib import suppress

from lightning_preempt._durations import format_duration
from lightning_preempt._errors import RankLostError
from lightning_preempt._log import log
from lightning_preempt._manager.committer import LATE_FILES_SECONDS
from lightning_preempt._platforms import schedulers
from lightning_preempt._platforms.monitor import PreemptionLevel, PreemptionMonitor
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._session.training import Launcher

REQUEUE_SECONDS = 30.0
_REPORT_SECONDS = 5.0
_TOPIC = "shutdown"


class Farewell:
    """It is said once. A second thread that comes to say it waits for the first."""

    def __init__(self, ranks: Ranks, monitor: PreemptionMonitor, launcher: Launcher, exit_code: int) -> None:
        self._ranks = ranks
        self._monitor = monitor
        self._launcher = launcher
        self._exit_code = exit_code
        self._lock = threading.Lock()
        self._is_said = False

    def say(self, level: PreemptionLevel, message: str, seconds_left: float) -> None:
        with self._lock:
            if self._is_said:
                return
            self._is_said = True
            self._launcher.before_exit()
            if self._ranks.rank == 0:
                self._lead(level, message, min(_REPORT_SECONDS, seconds_left / 2))
            else:
                with suppress(RankLostError, RuntimeError):
                    self._ranks.send(_TOPIC, 0, (self._monitor.level(), self._monitor.seconds_since_signal()))
                    self._ranks.receive(_TOPIC, 0, REQUEUE_SECONDS + LATE_FILES_SECONDS)
            if level is not PreemptionLevel.INTERRUPT:
                self._launcher.after_farewell()

    def _lead(self, level: PreemptionLevel, message: str, patience: float) -> None:
        others = range(1, self._ranks.size)
        reports = [(max(level, self._monitor.level()), self._monitor.seconds_since_signal())]
        with suppress(RankLostError, RuntimeError):
            reports += [self._ranks.receive(_TOPIC, rank, patience) for rank in others]
        waited = format_duration(max(seconds for _, seconds in reports))
        level = max(each for each, _ in reports)
        leaving = "Leaving" if level is PreemptionLevel.INTERRUPT else f"Exiting with {self._exit_code}"
        when = "before the time limit" if level is PreemptionLevel.TIME_UP else f"{waited} after the signal"
        log.warning(f"{message} {leaving}, {when}.")
        if level is PreemptionLevel.REQUEUE or (level is PreemptionLevel.STOP and schedulers.is_preempted_by_slurm()):
            schedulers.requeue()
        with suppress(RuntimeError):
            for rank in others:
                self._ranks.send(_TOPIC, rank, None)
