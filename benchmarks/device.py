"""python -m benchmarks.device: the stall and the peak memory on a GPU, or on the CPU where there is none."""

import json
import logging
import os
import statistics
import tempfile
import warnings
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Each measurement is forked.

import tests.support.guard.sitecustomize  # noqa: F401  # isort: skip

import torch  # isort: skip
from torch.utils._pytree import tree_map  # isort: skip

from benchmarks import arms, fits  # isort: skip
from benchmarks.tools import MIB, in_own_process, timed  # isort: skip
from lightning_preempt import PreemptCheckpoint  # isort: skip
from tests.support import stand_in  # isort: skip

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def stall(rounds=3):
    """The median milliseconds until training could go on, after a round that warms each arm up."""
    state = tree_map(lambda tensor: tensor.to(DEVICE), arms.gpt2() if DEVICE == "cuda" else arms.small_gpt2())
    medians = {}
    for name, make in arms.ARMS.items():
        arm, seconds = make(), []
        for _ in range(rounds + 1):
            with tempfile.TemporaryDirectory() as root:
                arms.change(state)
                getattr(torch, DEVICE).synchronize()
                seconds.append(timed(arm.save, state, str(Path(root, "state"))))
                arm.wait()
        medians[name] = 1000 * statistics.median(seconds[1:])
    return {"state MiB": arms.size(state) / MIB, "stall ms": medians}


def peak_of_fit(root, steps):
    where = {"accelerator": "cuda"} if DEVICE == "cuda" else stand_in.trainer_settings()
    ours = [PreemptCheckpoint(root, every_n_train_steps=2)] if root else []
    fits.fit(fits.Stack(8, 4096 if DEVICE == "cuda" else 512), *ours, max_steps=steps, **where)
    return (torch.cuda.max_memory_allocated() if DEVICE == "cuda" else stand_in.memory.peak) / MIB


def peak_memory():
    """Of the device, over a whole fit with Adam. Without a GPU, that of the tests' stand-in."""
    with tempfile.TemporaryDirectory() as root:
        runs = {"without the callback": (None, 5), "saving": (root, 5), "resuming": (root, 10)}
        return {f"{name}, MiB": in_own_process(peak_of_fit, *run) for name, run in runs.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(json.dumps({"device": DEVICE, "peak memory": peak_memory(), **in_own_process(stall)}, indent=1))
