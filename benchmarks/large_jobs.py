"""What it costs that a job holds very many objects, or a folder very many jobs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import fsspec
import lightning as L

from benchmarks.fits import Stack, fit
from benchmarks.tools import in_own_process
from lightning_preempt import PreemptCheckpoint
from lightning_preempt._store.names import CheckpointName
from lightning_preempt._store.store import Store
from tests.support import servers
from tests.support.internals import manager_of

SAVES = 20


def many_objects():
    """On MinIO. It keeps an object as a folder, so a copy of that folder is one more object."""

    def measure(count):
        with tempfile.TemporaryDirectory() as folder:
            server = servers.start("s3", Path(folder))
            try:
                place = server.place("bench")
                fsspec.config.conf["s3"] = place.options
                in_own_process(lambda: fit(Stack(1, 4), callback(place.url), max_steps=1))
                (first,) = Path(folder).glob("data/ckpt/bench/job/_checkpoints/*")
                name = CheckpointName.parse(first.name)
                for number in range(count // len(os.listdir(first))):
                    older = replace(name, attempt=replace(name.attempt, number=0), sequence=number)
                    shutil.copytree(first, first.with_name(str(older)), copy_function=os.link)
                return in_own_process(resume_and_save, place.url)
            finally:
                server.stop()

    return {count: measure(count) for count in (100, 10_000, 100_000)}


def callback(url):
    return PreemptCheckpoint(url, job_id="job", every_n_train_steps=1, keep_every_n_steps=1)


def resume_and_save(url):
    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            manager = manager_of(trainer)
            if not marks:
                figures["seconds to the first step"] = time.perf_counter() - began
            manager.wait()
            manager.await_pruning()
            figures.setdefault("seconds until the job is listed, in the background", time.perf_counter() - began)
            marks.append((time.perf_counter(), len(requests)))

    figures, marks, requests, send = {}, [], [], Store._try
    Store._try = lambda *arguments: (requests.append(None), send(*arguments))[1]
    began = time.perf_counter()
    fit(Stack(1, 4), callback(url), Watch(), max_steps=2 + SAVES)
    for index, name in enumerate(["seconds for a step and its save", "requests for a save"]):
        figures[name] = statistics.median(after[index] - before[index] for before, after in pairwise(marks))
    return figures


def fleet():
    """`status` of a folder of jobs, as a command, on a disk and on MinIO."""

    def measure(count, url, folder, **environment):
        while (present := len(os.listdir(folder))) < count:
            shutil.copytree(folder / "job", folder / f"job{present}", copy_function=os.link)
        command = [sys.executable, "-m", "lightning_preempt._cli", "status", url, "--json"]
        began = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, env={**os.environ, **environment})
        assert len(json.loads(done.stdout)["jobs"]) == count
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        server = servers.start("s3", root)
        try:
            place = server.place("bench")
            fsspec.config.conf["s3"] = place.options
            places = {"disk": (f"{root}/disk", root / "disk"), "MinIO": (place.url, root / "data/ckpt/bench")}
            for url, _ in places.values():
                in_own_process(lambda url=url: fit(Stack(1, 4), callback(url), max_steps=3))
            return {
                kind: {count: measure(count, *where, FSSPEC_S3=json.dumps(place.options)) for count in (300, 3000)}
                for kind, where in places.items()
            }
        finally:
            server.stop()
