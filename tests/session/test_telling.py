"""No wait is silent, and the figures that a job reports are right."""

import csv
import os
import pty
import signal
import sys
import time

import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from lightning_preempt._waits import Wait
from tests.cli.test_command import run
from tests.support.internals import Folder, set_limits, settle
from tests.support.processes import Launch
from tests.support.training import JOB, At, Samples, Script, kill_at
from tests.support.waiting import wait_until


def slow_down(monkeypatch, method, word, seconds):
    original = getattr(Folder, method)
    monkeypatch.setattr(
        Folder, method, lambda self, path, *a: (time.sleep(seconds * (word in path)), original(self, path, *a))[1]
    )


@pytest.mark.parametrize(("ranks", "line"), [(1, "Got SIGTERM."), (2, "Another rank has got a signal.")])
def test_signal_is_logged_while_the_step_still_runs(tmp_path, ranks, line):
    def long_step(trainer):
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until((tmp_path / "seen").exists)

    job = Script(ranks=ranks).launch(tmp_path / "store", At(2, long_step, rank=ranks - 1))
    wait_until(lambda: line in job.output)
    (tmp_path / "seen").touch()
    assert job.ends_with(143).output.count("The job saves after this step") == 1


def test_long_transfers_and_replays_say_how_far_they_are(tmp_path, monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            for sample in Samples(16).features:
                time.sleep(0.05)
                yield sample

    set_limits(monkeypatch, QUIET_SECONDS=0.1)
    slow_down(monkeypatch, "_write", "safetensors", 0.4)
    slow_down(monkeypatch, "_write", "_files", 0.4)
    slow_down(monkeypatch, "_read_into", "safetensors", 0.4)
    slow_down(monkeypatch, "get", "_files", 0.4)
    (out := tmp_path / "out").mkdir()
    script = Script(train=lambda: DataLoader(Stream(), 4), val=None, trainer={"max_epochs": 1})
    options = {"every_n_train_steps": 3, "sync_dirs": out}
    write = At(1, lambda _: (out / "notes").write_text("x" * 2000))
    first = script.launch(tmp_path / "store", write, kill_at(4), **options).killed().output
    (out / "notes").unlink()
    second = script.launch(tmp_path / "store", **options).ok().output
    assert f"Syncing {out}: 0 bytes of 2.0 kB after" in first
    for words in [
        "Loading step 3: 0 bytes of",
        f"Restoring {out}: 0 bytes of 2.0 kB",
        "Replaying a stream: ",
        "Saving step 4: ",
    ]:
        assert words in second


def test_terminal_gets_a_bar_and_no_line(monkeypatch):
    def main():
        os.dup2(theirs, 2)
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
        with Wait("Loading [bold]x", 2000).shown() as advance:
            advance(1000)
            time.sleep(0.6)

    set_limits(monkeypatch, QUIET_SECONDS=0)
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    Launch(main).ok()
    shown = os.read(ours, 1 << 16).decode()
    assert all(words in shown for words in ("Loading [bold]x", "━", "1.0 kB of 2.0 kB"))
    assert "lightning-preempt:" not in shown


def test_first_save_gives_its_figures_once(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    (line,) = [each for each in Script().launch(tmp_path).ok().output.splitlines() if "The first save took" in each]
    assert all(words in line for words in ("kB, at ", "B/s", "of host memory", "fits the 30 s that Kubernetes allows"))


@pytest.mark.parametrize("is_preempted", [False, True])
def test_metrics_hold_every_commit(tmp_path, is_preempted):
    stop = [At(7, lambda trainer: (settle(trainer), os.kill(os.getpid(), signal.SIGTERM)))] * is_preempted
    script = Script(trainer=lambda: {"logger": CSVLogger(tmp_path, "logs", 0)})
    script.launch(tmp_path / "store", *stop, keep_last=99).ends_with(143 * is_preempted)
    with open(tmp_path / "logs/version_0/metrics.csv") as file:
        logged = [row for row in csv.DictReader(file) if row["preempt/durable_seconds"]]
    assert (
        len(logged) == len(run("ls", tmp_path / "store" / JOB, "--json")["checkpoints"]) == (7 if is_preempted else 12)
    )


def test_saving_time_holds_the_waits_for_uploads(tmp_path, monkeypatch):
    slow_down(monkeypatch, "_write", "manifest", 0.5)
    Script(val=None, trainer={"max_epochs": 1}).launch(tmp_path).ok()
    (attempt,) = run("status", tmp_path / JOB, "--json")["attempts"]
    # Training goes on during the first upload at most, and each of the four saves sleeps for half a second.
    assert 1.5 < attempt["saving_seconds"] < attempt["seconds"]
