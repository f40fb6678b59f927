"""The wall time of one training under a seeded schedule of SIGTERMs and SIGKILLs, behind the link."""

import itertools
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import fsspec

from benchmarks.arms import OURS
from benchmarks.preempted_job import STEPS
from benchmarks.tools import bucket
from lightning_preempt._manager.policy import automatic_interval
from tests.support.commands import ROOT

LIFETIME_SECONDS, GRACE_SECONDS, HOUR = (22, 30), 30, 3600
WARM_UP_STEPS = 5
# In steps. The first of each gives the parts that are scaled to an hour.
INTERVALS = {OURS: [40], "ModelCheckpoint": [100, 200], "AsyncCheckpointIO": [100, 50]}


def attempt(arm, url, every, lifetime, number):
    """Returns when it was launched, when it was gone, and what it reported."""
    environment = {
        **os.environ,
        "FSSPEC_S3": json.dumps(fsspec.config.conf["s3"]),
        "PYTHONPATH": f"{ROOT}/tests/support/guard:{ROOT}",
    }
    with tempfile.TemporaryFile("w+") as out:
        began, command = time.time(), [sys.executable, "-m", "benchmarks.preempted_job", arm, url, str(every)]
        process = subprocess.Popen(command, env=environment, stdout=out, stderr=subprocess.DEVNULL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(lifetime)
        process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        process.kill()
        process.wait()
        out.seek(0)
        return began, time.time(), [json.loads(line) for line in out if line.startswith("[")], number


def job(arm, url, every):
    chance, attempts = random.Random(1), []
    for number in itertools.islice(itertools.cycle([signal.SIGKILL, signal.SIGTERM]), 10):
        lifetime = None if arm == "undisturbed" else chance.uniform(*LIFETIME_SECONDS)
        attempts.append(attempt(arm, url, every, lifetime, number))
        if any(event == "finished" for event, _, _ in attempts[-1][2]):
            return attempts
    raise RuntimeError(f"{arm} did not finish in 10 attempts.")


def account(attempts, step_seconds=None):
    """Splits the wall time. Saving is all that is left once the steps are counted at their undisturbed length."""
    start_up, restore, starts, leaving, steps_run = [], [], [], [], 0
    for began, ended, events, number in attempts:
        fit = next((at for event, at, _ in events if event == "fit begins"), ended)
        starts = [at for event, at, _ in events if event == "step begins"]
        start_up.append(fit - began)
        restore.append((starts[0] if starts else ended) - fit)
        steps_run += len(starts)
        leaving += [ended - starts[-1]] if starts and number == signal.SIGTERM else []
    wall = sum(ended - began for began, ended, _, _ in attempts)
    step_seconds = step_seconds or (starts[-1] - starts[0]) / (STEPS - 1)
    return {
        "attempts": len(attempts),
        "wall s": wall,
        "start-up s": sum(start_up),
        "restore s": sum(restore),
        "repeated steps s": (steps_run - STEPS) * step_seconds,
        "saving and exit s": wall - sum(start_up) - sum(restore) - steps_run * step_seconds,
        "step s": step_seconds,
        "one start-up s": statistics.median(start_up),
        "one restore s": statistics.median(restore[1:] or restore),
        "first start s": restore[0],
        "one exit on SIGTERM s": max(leaving, default=0),
        "weights": attempts[-1][2][-1][2],
    }


def cost_of_save(attempts, every):
    """The time by which the steps from an attempt's first save on exceed those before it, for each save.

    Each attempt is its own baseline, because a step's length varies between processes by more than a save costs.
    """
    added, saves = 0.0, 0
    for _, _, events, _ in attempts:
        starts = [(step, at) for event, at, step in events if event == "step begins"][WARM_UP_STEPS:]
        steps = [(step, at - before) for (_, before), (step, at) in itertools.pairwise(starts)]
        quiet = [seconds for _, seconds in itertools.takewhile(lambda each: each[0] % every, steps)]
        if len(quiet) >= WARM_UP_STEPS:
            added += sum(seconds - statistics.mean(quiet) for _, seconds in steps[len(quiet) :])
            saves += sum(step % every == 0 for step, _ in steps)
    return max(0.0, added / saves)


def useful_shares(arm, parts, cost):
    """Derived, for one preemption an hour, half of them by SIGKILL."""
    lag = parts["one exit on SIGTERM s"]  # That exit is about as long as an upload.

    def at(interval):
        lost = parts["one start-up s"] + parts["one restore s"] + (lag + (interval / 2 + lag)) / 2
        return {"interval s": interval, "useful percent": 100 * (1 - lost / HOUR) * interval / (interval + cost)}

    default = {"default": at(automatic_interval(cost, lag, HOUR))} if arm == OURS else {}
    return {"one save s": cost, "best": at(max(lag, math.sqrt(4 * cost * HOUR))), **default}


def whole_job():
    with bucket("s3") as root:
        calm = account(job("undisturbed", root, 1))
        results = {"undisturbed": calm}
        for arm, intervals in INTERVALS.items():
            for every in intervals:
                attempts = job(arm, f"{root}/{arm}-{every}", every)
                parts = results[f"{arm}, every {every} steps"] = account(attempts, calm["step s"])
                parts["same bits"] = parts.pop("weights") == calm["weights"]
                if every == intervals[0]:
                    parts["at one preemption an hour"] = useful_shares(arm, parts, cost_of_save(attempts, every))
                print(arm, every, parts, flush=True)
    return results
