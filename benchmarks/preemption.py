"""The time that one training loses to a SIGKILL and a SIGTERM, behind the link."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import fsspec

from benchmarks.arms import OURS
from benchmarks.tools import bucket
from tests.support.commands import ROOT

SAVES, SCHEDULES = 4, 3


class Job(NamedTuple):
    layers: int
    steps: int
    bytes_per_second: int  # One connection takes 5 s for the state.
    arms: tuple[str, ...]


SMALL = Job(4, 240, 10_000_000, (OURS, "DCP", "AsyncCheckpointIO", "ModelCheckpoint"))
LARGE = Job(40, 100, 100_000_000, (OURS, "DCP", "AsyncCheckpointIO"))


def attempt(arm, url, job, step=None, signum=None):
    """Sends the signal as that step begins. Returns when it was launched, when it was gone, and what it reported."""
    environment = {
        **os.environ,
        "FSSPEC_S3": json.dumps(fsspec.config.conf["s3"]),
        "PYTHONPATH": f"{ROOT}/tests/support/guard:{ROOT}",
    }
    arguments = map(str, [arm, url, job.layers, job.steps, job.steps // SAVES])
    began, events = time.time(), []
    command = [sys.executable, "-m", "benchmarks.preempted_job", *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for line in process.stdout:
            events.append(json.loads(line))
            if signum and events[-1][::2] == ["step begins", step]:
                process.send_signal(signum)
    return began, time.time(), events


def run(arm, url, job, seed):
    chance = random.Random(seed)
    killed_at, stopped_at = (int(job.steps * chance.uniform(*shares)) for shares in [(0.3, 0.6), (0.6, 0.95)])
    schedule = [(killed_at, signal.SIGKILL), (stopped_at, signal.SIGTERM), ()]
    return [attempt(arm, url, job, *each) for each in schedule]


def account(attempts, steps, step_seconds=None):
    """Splits the wall time. Saving is all that is left once the steps are counted at their undisturbed length."""
    start_up, restore, steps_run = 0, 0, 0
    for began, _, events in attempts:
        fit = next(at for event, at, _ in events if event == "fit begins")
        starts = [at for event, at, _ in events if event == "step begins"]
        start_up += fit - began
        restore += starts[0] - fit
        steps_run += len(starts)
    event, _, weights = events[-1]
    assert event == "finished"
    wall = sum(ended - began for began, ended, _ in attempts)
    step_seconds = step_seconds or (starts[-1] - starts[0]) / (steps - 1)
    return {
        "wall s": wall,
        "start-up s": start_up,
        "restore s": restore,
        "repeated steps s": (steps_run - steps) * step_seconds,
        "saving and exit s": wall - start_up - restore - steps_run * step_seconds,
        "step s": step_seconds,
        "weights": weights,
    }


def whole_job(job):
    runs = {arm: [] for arm in job.arms}
    with bucket("s3", job.bytes_per_second) as root:
        calm = account([attempt("undisturbed", root, job)], job.steps)
        for seed in range(SCHEDULES):
            for arm in job.arms:
                runs[arm].append(account(run(arm, f"{root}/{arm}-{seed}", job, seed), job.steps, calm["step s"]))
                print(arm, runs[arm][-1], flush=True)
                fsspec.filesystem("s3", skip_instance_cache=True).rm(f"{root}/{arm}-{seed}", recursive=True)
    results = {"undisturbed": calm}
    for arm, each in runs.items():
        results[arm] = {key: statistics.mean(one[key] for one in each) for key in calm.keys() - {"weights"}}
        results[arm]["lost s"] = [one["wall s"] - calm["wall s"] for one in each]
        results[arm]["same bits"] = all(one["weights"] == calm["weights"] for one in each)
    return results
