"""python -m tests.support.compiling STORE SIGTERM_AT_BATCH: `examples/compiled.py`, with a report of its first step."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time

from tests.support.commands import ROOT


def launch_on_empty_machine(store, sigterm_at_batch, cache="compile-cache"):
    """Returns the report, and the log. A stored cache comes back only into a folder of the same name."""
    with tempfile.TemporaryDirectory() as disk:
        variables = {"TMPDIR": disk, "TORCHINDUCTOR_CACHE_DIR": f"{disk}/{cache}", "LIGHTNING_PREEMPT_JOB_ID": "job"}
        environment = {
            name: value for name, value in os.environ.items() if "DISABLE" not in name or "TORCH" not in name
        }
        command = [sys.executable, "-m", __name__, str(store), str(sigterm_at_batch)]
        done = subprocess.run(command, cwd=ROOT, env={**environment, **variables}, capture_output=True, text=True)
    assert done.returncode == 143, done.stderr
    return json.loads(done.stdout.partition("REPORT")[2].splitlines()[0]), done.stderr


def main(store, sigterm_at_batch):
    from torch._dynamo.utils import counters

    from lightning_preempt import PreemptCheckpoint

    def after_batch(self, trainer, *_):
        batches.append(1)
        if len(batches) == 1:
            report = {"seconds": time.monotonic() - began, "step": trainer.global_step}
            print("REPORT", json.dumps({**report, "compiled": counters["inductor"]["fxgraph_cache_miss"]}), flush=True)
        if len(batches) == int(sigterm_at_batch):
            os.kill(os.getpid(), signal.SIGTERM)

    batches, began = [], time.monotonic()
    PreemptCheckpoint.on_train_batch_end = after_batch
    sys.argv = [str(ROOT / "examples/compiled.py"), store]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
