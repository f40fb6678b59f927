"""Saving and loading a state, against the peers and against its size."""

import gc
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.arms import ARMS, COPY, OURS, change, flush, gpt2, size, small_gpt2
from benchmarks.tools import MIB, bucket, in_own_process, peak_memory, resident, timed, warm_memory
from lightning_preempt import ShardedCheckpointIO, load_checkpoint
from lightning_preempt._io import sharded
from lightning_preempt._io.staging import StagingBuffer


def compare(state, root, rounds, slow=(), names=ARMS):
    """Each round runs every arm once, after a round that warms them up. Arms in `slow` get one round."""
    arms, times = {name: ARMS[name]() for name in names}, defaultdict(lambda: defaultdict(list))
    for number in range(rounds + 1):
        for index, (name, arm) in enumerate(arms.items()):
            if name in slow and number != 1:
                continue
            path = f"{root}/{index}-{number}"
            warm_memory(3 * size(state))
            change(state)
            gc.collect()  # Or a save would pay for the objects of the load before it.
            stall = timed(arm.save, state, path)
            durable = stall + timed(arm.wait) + timed(flush, path)
            if number:
                times[name]["stall"].append(stall)
            if number and arm.load:
                times[name]["durable"].append(durable)
                flush(path, forget=True)
                if "://" not in root or "Async" not in name:  # It loads as the default does.
                    warm_memory(3 * size(state))
                    times[name]["load"].append(timed(arm.load, state, path))
            shutil.rmtree(path, ignore_errors=True) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)
    return {"bytes": size(state), "seconds": times, "ratios": ratios(times)}


def ratios(times):
    def median(name, measure):
        return statistics.median(times[name][measure])

    def speedup(measure):
        peers = [median(name, measure) for name in times if name != OURS and measure in times[name]]
        return min(peers) / median(OURS, measure) if peers else None

    paired = zip(times[OURS]["stall"], times[COPY]["stall"], strict=True)
    stall = statistics.median(ours / copy for ours, copy in paired)
    return {"stall over copy": stall, "durable speedup": speedup("durable"), "load speedup": speedup("load")}


def disk():
    with tempfile.TemporaryDirectory() as root:
        return compare(gpt2(), root, rounds=9)


def stall():
    """Many more pairs than `disk` has time for, and where the time goes."""
    state, copy, ours, seconds = gpt2(), ARMS[COPY](), ARMS[OURS](), defaultdict(list)

    def watch(owner, name):
        def watched(*arguments):
            began = time.perf_counter()
            result = original(*arguments)
            seconds[name].append(time.perf_counter() - began)
            return result

        original = getattr(owner, name)
        setattr(owner, name, watched)

    watch(sharded, "flatten")
    watch(StagingBuffer, "stage")
    with tempfile.TemporaryDirectory() as root:
        for _ in range(41):
            for name, arm in {COPY: copy, OURS: ours}.items():
                change(state)
                seconds[name].append(timed(arm.save, state, root))
                arm.wait()
    paired = [mine / bare for mine, bare in zip(seconds[OURS], seconds[COPY], strict=True)][1:]
    return {
        "median ms": {name: 1000 * statistics.median(times[1:]) for name, times in seconds.items()},
        "quartiles of stall over copy": statistics.quantiles(paired),
    }


def behind_link(kind):
    with bucket(kind) as root:
        return compare(small_gpt2(), root, rounds=2, slow=["DCP async_save"])


def memory_of(root, state):
    io = ShardedCheckpointIO()
    io.save_checkpoint({"loads the client": 1}, f"{root}/first")
    io.wait()
    with peak_memory() as peak:
        for _ in range(2):
            change(state)
            io.save_checkpoint(state, f"{root}/state")
            io.wait()
        saving = peak() - size(state)
    io.teardown()
    gc.collect()  # Azure's client holds on to what it has sent.
    with peak_memory() as peak:
        loaded = load_checkpoint(f"{root}/state")
        loading = peak() - size(loaded)
    return {"saving MiB beyond one copy": saving / MIB, "loading MiB beyond the state": loading / MIB}


def memory(kind):
    if kind == "disk":
        with tempfile.TemporaryDirectory() as root:
            return memory_of(root, gpt2())
    with bucket(kind, bytes_per_second=None) as root:
        return memory_of(root, gpt2(layers=4))


def many_saves():
    state, io, readings = gpt2(layers=1, width=256, vocabulary=8192), ShardedCheckpointIO(), []
    with tempfile.TemporaryDirectory() as root:
        for _ in range(200):
            change(state)
            io.save_checkpoint(state, root)
            io.wait()
            readings.append(resident())
    return {"MiB grown from save 20 to save 200": (readings[-1] - readings[19]) / MIB}


def scaling():
    def measure(count, items):
        state = {f"t{index}": torch.rand(items) for index in range(count)}
        with tempfile.TemporaryDirectory() as root:
            memory = memory_of(root, state)
            seconds = compare(state, root, rounds=3, names=[COPY, OURS])["seconds"][OURS]
        return {**{name: statistics.median(values) for name, values in seconds.items()}, **memory}

    cases = {"0.15 GB": (10, 3_750_000), "1.5 GB": (100, 3_750_000), "5,000 tensors": (5000, 256)}
    return {name: in_own_process(measure, *case) for name, case in {**cases, "50,000 tensors": (50_000, 256)}.items()}
