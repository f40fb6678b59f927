"""Names a process so that another one can tell whether it is alive."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CLOCK_DRIFT_SECONDS = 2  # A start time is reckoned from the time of the boot, which moves when the clock is set.


class Process(NamedTuple):
    """`machine` tells it from one with the same ID on another machine, after a reboot, or in another container."""

    machine: str
    pid: int
    created: float

    @classmethod
    def this(cls) -> "Process":
        return cls(this_machine(), os.getpid(), psutil.Process().create_time())

    @property
    def is_local(self) -> bool:
        return self.machine == this_machine()

    def is_alive(self) -> bool:
        """Only for one that is local."""
        with suppress(psutil.NoSuchProcess):
            found = psutil.Process(self.pid)
            is_same = abs(found.create_time() - self.created) < _CLOCK_DRIFT_SECONDS
            return bool(is_same and found.status() != psutil.STATUS_ZOMBIE)
        return False


def this_machine() -> str:
    parts = [socket.gethostname()]
    with suppress(OSError):  # Linux alone has these.
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text()[:8])
        parts.append(str(os.stat("/proc/self/ns/pid").st_ino))
    return " ".join(parts)
