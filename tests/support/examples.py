"""Runs a script of `examples/` as it is."""

import os
import runpy
import signal
import sys

from lightning_preempt import PreemptCheckpoint
from tests.support.commands import ROOT
from tests.support.processes import Launch


def launch_example(name, *arguments, cwd, sigterm_at_batch=None):
    def main():
        os.chdir(cwd)
        sys.argv, batches = [str(ROOT / "examples" / name), *map(str, arguments)], []

        def count(*_):
            batches.append(1)
            if len(batches) == sigterm_at_batch:
                os.kill(os.getpid(), signal.SIGTERM)

        PreemptCheckpoint.on_train_batch_end = count
        runpy.run_path(sys.argv[0], run_name="__main__")

    return Launch(main)
