"""Runs a function as a job: one forked process a rank, in a process group of its own."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from tests.support.servers import free_port
from tests.support.waiting import wait_until

_notes = None


def note(key, value=True):
    """Reports from inside a job, in a way that survives SIGKILL."""
    os.write(_notes, (json.dumps([key, value]) + "\n").encode())


def kill_job():
    os.killpg(0, signal.SIGKILL)


class Launch:
    def __init__(self, main, ranks=1):
        self._folder = tempfile.TemporaryDirectory()
        self._path, port = Path(self._folder.name), free_port()
        (self._path / "output").touch()
        self.processes = []
        for rank in range(ranks):
            (self._path / str(rank)).touch()
            group = self.processes[0].pid if rank else 0
            process = multiprocessing.get_context("fork").Process(
                target=self._enter, args=(main, rank, ranks, port, group)
            )
            process.start()
            with suppress(ProcessLookupError):
                os.setpgid(process.pid, group)
            self.processes.append(process)

    def _enter(self, main, rank, ranks, port, group):
        global _notes
        os.setpgid(0, group)
        gc.freeze()  # Or a collection would touch, and so copy, every page of the test process.
        _notes = os.open(self._path / str(rank), os.O_WRONLY | os.O_APPEND)
        sys.stdout = sys.stderr = open(self._path / "output", "a", buffering=1)  # noqa: SIM115
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stdout.fileno(), 2)
        logging.getLogger().handlers.clear()
        warnings.showwarning = lambda message, *_, **__: print("Warning:", message)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Also under nohup.
        if ranks > 1:
            os.environ.update(
                MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks)
            )
        main()

    @property
    def codes(self):
        return [process.exitcode for process in self.processes]

    @property
    def output(self):
        return (self._path / "output").read_text(errors="replace")

    def events(self, rank=0):
        lines = (self._path / str(rank)).read_text().split("\n")[:-1]
        return [tuple(json.loads(line)) for line in lines]

    def __getitem__(self, key):
        return dict(self.events())[key]

    def __contains__(self, key):
        return key in dict(self.events())

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.processes[0].pid, signal.SIGKILL)

    def wait(self, seconds=120):
        try:
            wait_until(lambda: None not in self.codes, seconds)
        except AssertionError:
            raise AssertionError(f"the job hung, with exit codes {self.codes}:\n{self.output}") from None
        finally:
            self.kill()
        return self

    def ends_with(self, code):
        assert self.wait().codes == [code] * len(self.processes), self.output
        return self

    def ok(self):
        return self.ends_with(0)

    def killed(self):
        assert -signal.SIGKILL in self.wait().codes, self.output
        return self

    def refused(self, *words):
        """Every rank failed before the first step, and the message has these words."""
        self.ends_with(1)
        assert not any(key.startswith("batch") for key, _ in self.events()), "it trained"
        assert all(word in self.output for word in words), self.output
        return self
