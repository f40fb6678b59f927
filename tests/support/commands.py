"""Runs real commands, each in a session of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRAIN = str(ROOT / "tests/support/train.py")


def reports(text):
    return [json.loads(line.removeprefix("REPORT ")) for line in text.splitlines() if line.startswith("REPORT ")]


def reported(text, key):
    return [report[key] for report in reports(text) if key in report]


class Command:
    def __init__(self, *arguments, cwd, **environment):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, "MASTER_ADDR": "127.0.0.1", **environment},
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 24, 0).decode(errors="replace")

    def __getitem__(self, key):
        return reported(self.output, key)

    def ends_with(self, code, then=lambda: None):
        try:
            assert self.process.wait(200) == code, self.output
            then()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return self

    def ok(self):
        return self.ends_with(0)
