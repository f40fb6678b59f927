"""The demo: runs `demo_job` undisturbed, then again with two kills and a damaged shard, and compares."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import click

from lightning_preempt._errors import PreemptError
from lightning_preempt._store import urls
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store

STEPS = 300
EVERY = 25
KILLS = (90, 210)
_COMMIT_SECONDS = 60


@dataclass
class Run:
    """What one launch of the training job reported."""

    losses: dict[int, float] = field(default_factory=dict)
    weights: str = ""

    @property
    def began_at(self) -> int:
        return min(self.losses) - 1


def run_demo(dirpath: str | None, devices: int) -> bool:
    calm, attempts = run_all(dirpath, devices)
    repeated = {step: loss for attempt in attempts for step, loss in attempt.losses.items()}
    expected_starts = [0, KILLS[0] // EVERY * EVERY, (KILLS[1] // EVERY - 1) * EVERY]
    starts = [attempt.began_at for attempt in attempts]
    click.echo(f"\nUndisturbed run  final loss {calm.losses[STEPS]:.6f}  weights {calm.weights[:32]}")
    click.echo(f"Killed twice     final loss {repeated[STEPS]:.6f}  weights {attempts[-1].weights[:32]}")
    if starts != expected_starts:
        click.secho(f"FAILED: the attempts began at steps {starts}, not {expected_starts}.", fg="red", bold=True)
    elif attempts[-1].weights != calm.weights or repeated != calm.losses:
        click.secho("FAILED: the two runs differ.", fg="red", bold=True)
    else:
        click.secho(f"Identical: all {STEPS} losses, and every bit of the final weights.", fg="green", bold=True)
        return True
    return False


def run_all(dirpath: str | None, devices: int) -> tuple[Run, list[Run]]:
    """The undisturbed run, and the three attempts of the other."""
    with _scratch_job(dirpath) as (root, job_id, job):
        arguments = [root, job_id]
        _heading(f"1. Train {STEPS} steps undisturbed, without the callback.")
        calm = _train(devices, [], job)
        _heading(f"2. Train with the callback, saving every {EVERY} steps. SIGKILL at step {KILLS[0]}.")
        attempts = [_train(devices, arguments, job, kill_at=KILLS[0])]
        _heading(f"3. Run the same command again. SIGKILL at step {KILLS[1]}.")
        attempts.append(_train(devices, arguments, job, kill_at=KILLS[1]))
        _heading("4. Flip one bit in the newest checkpoint, and run the same command again.")
        _flip_a_bit(job)
        attempts.append(_train(devices, arguments, job))
    return calm, attempts


def _heading(text: str) -> None:
    click.secho(text, bold=True)


@contextmanager
def _scratch_job(dirpath: str | None) -> Iterator[tuple[str, str, Job]]:
    """A job that nobody else has, which is gone afterwards."""
    with ExitStack() as cleanup:
        if dirpath is None:
            dirpath = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lightning-preempt-demo-"))
        root = urls.normalize(dirpath, "--dirpath")
        job_id = f"demo-{secrets.token_hex(4)}"
        store = Store.open(root).with_few_retries()
        job = Job(store / job_id)
        if not urls.scheme_of(root) and not os.path.exists(root):
            cleanup.callback(store.delete_if_empty)
        job.store.put("_probe")  # Fails now, and not after the first run.
        job.store.delete("_probe")
        cleanup.callback(job.delete)
        yield root, job_id, job


def _train(devices: int, arguments: list[str], job: Job, kill_at: int | None = None) -> Run:
    run = Run()
    with _ranks(devices, arguments) as ranks:
        assert ranks[0].stdout
        assert ranks[0].stdin
        for line in ranks[0].stdout:
            kind, *values = line.split() or [""]
            if kind == "weights":
                run.weights = values[0]
            elif kind == "step":
                run.losses[int(values[0])] = float(values[1])
                if int(values[0]) == kill_at:
                    _await_commit(job, kill_at // EVERY * EVERY)
                    return run
                print(file=ranks[0].stdin, flush=True)
        if ranks[0].wait() or not run.weights:
            raise PreemptError("The demo's training job failed. Its output is above.")
    return run


@contextmanager
def _ranks(devices: int, arguments: list[str]) -> Iterator[list["subprocess.Popen[str]"]]:
    """Starts every rank, as a cluster's launcher would, and sends SIGKILL to those that are left at the end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0"}
    environment.pop("LIGHTNING_PREEMPT_DIRPATH", None)  # The undisturbed run is to have no callback.
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-m", "lightning_preempt._cli.demo_job", *map(str, (devices, STEPS, EVERY)), *arguments]
    with ExitStack() as cleanup:
        ranks = []
        for rank in range(devices):
            pipe = subprocess.PIPE if rank == 0 else subprocess.DEVNULL
            process = subprocess.Popen(
                command, env={**environment, "LOCAL_RANK": str(rank)}, stdin=pipe, stdout=pipe, text=True
            )
            ranks.append(cleanup.enter_context(process))
        try:
            yield ranks
        finally:
            for process in reversed(ranks):
                process.kill()


def _await_commit(job: Job, step: int) -> None:
    """The demo's steps take a millisecond, so without this it would be chance which checkpoint is the newest."""
    deadline = time.monotonic() + _COMMIT_SECONDS
    while not any(name.step == step for name in job.history().committed):
        if time.monotonic() > deadline:
            raise PreemptError(f"The checkpoint at step {step} was not committed within {_COMMIT_SECONDS} s.")
        time.sleep(0.05)


def _flip_a_bit(job: Job) -> None:
    history = job.history()
    folder = job.folder(history.committed[0])
    sizes = history.files[history.committed[0]]
    shard = max((name for name in sizes if name.endswith(".safetensors")), key=sizes.__getitem__)
    data = bytearray(folder.get(shard))
    data[len(data) // 2] ^= 1
    folder.put(shard, data)
