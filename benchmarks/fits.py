"""What the callback costs a real `Trainer.fit`."""

import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from benchmarks.tools import MIB, bucket, in_own_process, peak_memory, timed
from lightning_preempt import PreemptCheckpoint
from lightning_preempt._io.reader import _RankLoad
from lightning_preempt._lightning.optimizers import Optimizers
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._session.attempt import RunningAttempt
from lightning_preempt._store.backends import Folder
from lightning_preempt._store.buckets import Bucket
from tests.support.processes import Launch, note
from tests.support.sharded import DeepSpeed, Fsdp


class Stack(L.LightningModule):
    def __init__(self, layers, width, frozen=0, pause=0.0, rows=2):
        super().__init__()
        self.shape, self.frozen, self.pause, self.rows, self.layers = (layers, width), frozen, pause, rows, None

    def configure_model(self):
        self.layers = torch.nn.Sequential()
        for _ in range(self.shape[0]):
            self.layers.append(torch.nn.Linear(self.shape[1], self.shape[1]))
            if isinstance(self.trainer.strategy, ModelParallelStrategy):
                fully_shard(self.layers[-1], mesh=self.device_mesh["data_parallel"])
        self.layers[: self.frozen].requires_grad_(False)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(1_000_000), batch_size=1)

    def training_step(self, batch):
        time.sleep(self.pause) if self.pause else None
        return self.layers(torch.rand(self.rows, self.shape[1], device=self.device)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], lr=1e-5)


class Clock(L.Callback):
    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, trainer, *_):
        self.ends.append(time.perf_counter())

    def steps(self):
        return [later - earlier for earlier, later in zip(self.ends, self.ends[1:], strict=False)]


def fit(model, *callbacks, ranks=1, **settings):
    L.seed_everything(0, verbose=False)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    settings = {"accelerator": "cpu", "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", **quiet, **settings}
    L.Trainer(callbacks=list(callbacks), **settings).fit(model)


def count_bytes(owner, method, size):
    """Returns a list that gets the path and size of each call."""
    calls, original = [], getattr(owner, method)
    setattr(
        owner, method, lambda self, path, data, t: (calls.append((path, size(data))), original(self, path, data, t))[1]
    )
    return calls


def total(chunks):
    return sum(map(len, chunks))


def step_overhead(ranks, pause):
    """The median step, with the callback and without, in alternating fits that never save."""

    def main():
        medians = {False: [], True: []}
        for number in range(10):
            clock, protected = Clock(), bool(number % 2)
            ours = [PreemptCheckpoint(root, job_id=number, every_n_train_steps=10**9)] * protected
            fit(Stack(1, 4, pause=pause), clock, *ours, ranks=ranks, max_steps=300)
            medians[protected].append(statistics.median(clock.steps()))
        added = statistics.median(ours - plain for plain, ours in zip(*medians.values(), strict=True))
        note("result", {"step ms": 1000 * statistics.median(medians[False]), "added ms": 1000 * added})

    with tempfile.TemporaryDirectory() as root:
        torch.set_num_threads(1)
        return Launch(main, ranks).wait(600).ok()["result"]


def traffic_of_ranks(ranks=4):
    def main():
        puts, gets = count_bytes(Folder, "put", total), count_bytes(Folder, "get_into", total)
        fit(Stack(8, 1024), PreemptCheckpoint(root, every_n_train_steps=100), ranks=ranks, max_steps=2)
        note("bytes", [sum(size for path, size in calls if "-shared" in path) for calls in (puts, gets)])

    with tempfile.TemporaryDirectory() as root:
        saving, loading = Launch(main, ranks).ok(), Launch(main, ranks).ok()
    uploaded, read = (
        [dict(run.events(rank))["bytes"][side] for rank in range(ranks)] for side, run in enumerate((saving, loading))
    )
    return {
        "largest upload over 1/N": ranks * max(uploaded) / sum(uploaded),
        "read over stored": sum(read) / sum(uploaded),
    }


def resume_of_ranks():
    """A load on 2 ranks behind the link: in all, until the last read, and within the exchanges."""

    def main():
        spans = {"load_latest": [], "fetch": [], "pass_on": []}

        def watch(owner, name):
            def watched(*arguments):
                began, result = time.perf_counter(), original(*arguments)
                spans[name].append((began, time.perf_counter()))
                return result

            original = getattr(owner, name)
            setattr(owner, name, watched)

        for owner, name in [(CheckpointManager, "load_latest"), (_RankLoad, "fetch"), (_RankLoad, "pass_on")]:
            watch(owner, name)
        fit(Stack(24, 2048), PreemptCheckpoint(root, job_id=1), ranks=2, max_steps=1)
        (began, ended), last_read = spans["load_latest"][0], max((end for _, end in spans["fetch"]), default=0)
        figures = {
            "load s": ended - began,
            "until the last read s": last_read - began,
            "passing on s": sum(end - start for start, end in spans["pass_on"]),
            "of that, before the last read s": sum(
                max(0, min(end, last_read) - start) for start, end in spans["pass_on"]
            ),
        }
        note("result", figures)

    with bucket("s3") as root:
        Launch(main, 2).wait(600).ok()
        return Launch(main, 2).wait(600).ok()["result"]


def fine_tuning():
    """Three attempts, of 3, 2 and 1 saves."""

    def attempt(steps):
        puts, gets = count_bytes(Bucket, "put", total), count_bytes(Bucket, "get_into", total)
        fit(Stack(58, 1024, frozen=57), PreemptCheckpoint(root, job_id=1, every_n_train_steps=1), max_steps=steps)
        return puts, sum(size for _, size in gets)

    with bucket("s3", bytes_per_second=None) as root:
        attempts = [in_own_process(attempt, steps) for steps in (3, 5, 6)]
    puts = [put for each, _ in attempts for put in each]
    uploaded = [sum(size for path, size in puts if f"-step{step}/" in path) for step in range(1, 7)]
    return {
        "percent of the state uploaded by each save": [100 * size / uploaded[0] for size in uploaded],
        "percent read by each resume": [100 * read / uploaded[0] for _, read in attempts[1:]],
    }


def kept_checkpoints():
    def measure(count):
        with tempfile.TemporaryDirectory() as root:
            options = {"every_n_train_steps": 1, "keep_last": count}
            in_own_process(lambda: fit(Stack(1, 4), PreemptCheckpoint(root, **options), max_steps=count))
            reads.clear()
            seconds = timed(lambda: fit(Stack(1, 4), PreemptCheckpoint(root, **options), max_steps=count + 1))
            assert len(list(Path(root).glob("*/_checkpoints/*"))) == count
        return {
            "seconds to resume, step and save": seconds,
            "manifests read": sum("manifest" in path for path in reads),
        }

    reads, get = [], Folder.get
    Folder.get = lambda self, path, timeout: (reads.append(path), get(self, path, timeout))[1]
    return {count: measure(count) for count in (100, 1000)}


def sharded_memory(strategy, ranks=4):
    """The most memory that a rank takes to save and to load, above what it had just before."""

    strategies = {
        "fsdp2": lambda: ModelParallelStrategy(ranks, 1),
        "fsdp": lambda: Fsdp(auto_wrap_policy={torch.nn.Linear}),
        "zero2": lambda: DeepSpeed(stage=2),
        "zero3": lambda: DeepSpeed(stage=3),
    }

    def main():

        def watched(owner, name):
            def watch(*arguments):
                with peak_memory() as peak:
                    result = original(*arguments)
                    note(name, peak() / MIB)
                return result

            original = getattr(owner, name)
            setattr(owner, name, watch)

        watched(RunningAttempt, "_meet_and_act")
        watched(CheckpointManager, "load_latest")
        watched(Optimizers, "hand_to_lightning")
        fit(Stack(16, 2048), PreemptCheckpoint(root), ranks=ranks, max_steps=1, strategy=strategies[strategy]())

    with tempfile.TemporaryDirectory() as root:
        saving, loading = Launch(main, ranks).ok(), Launch(main, ranks).ok()
        state = sum(path.stat().st_size for path in Path(root).rglob("*.safetensors")) / MIB
    peaks = {
        "saving MiB": (saving, "_meet_and_act"),
        "loading MiB": (loading, "load_latest"),
        "optimizer's own MiB": (loading, "hand_to_lightning"),
    }
    return {
        "state MiB": state,
        **{name: max(dict(run.events(r))[key] for r in range(ranks)) for name, (run, key) in peaks.items()},
    }


class Corpus(torch.utils.data.Dataset):
    """Holds `samples` records in a list and in a dict, and an array of `size` bytes. It counts what it gives."""

    def __init__(self, samples, size):
        self.records = [(number, "text") for number in range(samples)]
        self.index = dict.fromkeys(range(samples), 0)
        self.tokens, self.given = np.ones(size, np.uint8), 0

    def __len__(self):
        return 1000  # Else the sampler's own cost would hide ours.

    def __getitem__(self, index):
        self.given += 1
        return index


def large_dataset():
    """What the search for changed attributes costs as the dataset grows. The module holds the dataset too."""

    class Times(L.Callback):
        def on_train_batch_start(self, *_):
            starts.append(time.perf_counter())

    def measure(corpus):
        model, began = Stack(1, 4), time.perf_counter()
        model.corpus, model.train_dataloader = corpus, lambda: torch.utils.data.DataLoader(corpus, shuffle=True)
        starts.clear()
        with tempfile.TemporaryDirectory() as root:
            fit(model, Times(), PreemptCheckpoint(root, every_n_train_steps=1, keep_last=1), max_steps=20)
            stored = sum(path.stat().st_size for path in Path(root).glob("*/_checkpoints/*/*"))
        saves = [later - earlier for earlier, later in itertools.pairwise(starts)]
        return 1000 * (starts[0] - began), 1000 * statistics.median(saves), stored / 1024

    starts, results = [], {}
    for name, size in {"1,000 samples, 1 kB": (1000, 1000), "10,000,000 samples, 10 GB": (10**7, 10**10)}.items():
        corpus = Corpus(*size)
        gc.collect()  # Or Python's first pass over the new records would count as ours.
        medians = map(statistics.median, zip(*(measure(corpus) for _ in range(7)), strict=True))
        results[name] = dict(zip(("start ms", "step with a save ms", "checkpoint KiB"), medians, strict=True))
    return results


class Caching(torch.utils.data.Dataset):
    def __init__(self, samples, size):
        self.samples, self.size, self.cache = samples, size, {}

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        self.cache.setdefault(index, np.ones(self.size, np.uint8))
        return index


class Resumable:
    """Its state is an order of all its samples."""

    def __init__(self, samples):
        self.order = list(range(samples))

    def __iter__(self):
        return iter(range(400))

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def large_state_of_data():
    """What the callback adds where the data holds much, at a usual size and at ten times that."""

    def run(make, steps, every):
        model = Stack(1, 4)
        model.train_dataloader = make
        with tempfile.TemporaryDirectory() as root, peak_memory() as peak:
            ours = [PreemptCheckpoint(root, every_n_train_steps=every)] if every else []
            fit(model, clock := Clock(), *ours, max_steps=steps)
            return 1000 * statistics.mean(clock.steps()), peak() / MIB

    def added(make, steps, every=10**9):
        torch.set_num_threads(1)
        pairs = [[in_own_process(run, make, steps, each) for each in (every, None)] for _ in range(3)]
        medians = (statistics.median(ours[at] - plain[at] for ours, plain in pairs) for at in range(2))
        return dict(zip(("ms for each batch", "peak MiB"), medians, strict=True))

    loader = torch.utils.data.DataLoader
    return {
        f"{times} times": {
            "cache, with saves": added(lambda n=times: loader(Caching(48 * n, 8 * MIB)), 48 * times, 16),
            "cache in a worker": added(lambda n=times: loader(Caching(800 * n, 32), 8, num_workers=1), 100 * times),
            "state of a loader": added(lambda n=times: Resumable(50_000 * n), 400),
        }
        for times in (1, 10)
    }
