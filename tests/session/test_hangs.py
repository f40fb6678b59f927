"""A job that gets no further ends, and says where. One that is only slow does not."""

import ctypes
import os
import threading
import time
from unittest.mock import Mock

import pytest

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._session.hangs import HangWatch, Stuck, awaited_ranks, describe
from tests.cli.test_command import run
from tests.session.test_shutdown import requeues  # noqa: F401
from tests.support.internals import Folder, set_limits, settle
from tests.support.processes import Launch
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, loader

SOON = {"hang_timeout": 2}


def wait_for_nothing(trainer):
    settle(trainer)
    threading.Event().wait()


def sleep_with_the_gil(trainer):
    settle(trainer)
    ctypes.PyDLL(None).sleep(600)


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), pytest.param(2, 0, marks=pytest.mark.core), (3, 2)])
def test_hang_is_placed_and_recorded_and_the_retry_goes_on(tmp_path, ranks, rank):
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    hung = script.launch(tmp_path, At(7, wait_for_nothing, rank=rank), every_n_train_steps=5, **SOON).ends_with(143)
    assert hung.output.count("no progress for hang_timeout=2.0 s") == 1
    assert (f"The others wait for rank {rank}." in hung.output) == (ranks > 1)
    assert min(ranks, 2) <= hung.output.count("The stack of rank") <= ranks  # Equal stacks are shown once.
    report = run("status", tmp_path / JOB, "--json")
    assert (report["state"], report["attempts"][0]["ended"]) == ("hung", "hung")
    assert "wait_for_nothing" in report["error"]["traceback"]
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 5, ranks)


@pytest.mark.parametrize(("rank", "answers"), [(0, [0]), (1, [])])
def test_rank_that_finds_the_mailbox_gone_does_not_blame_the_one_that_has_reported(rank, answers):
    ranks = Mock(rank=rank, size=2, announced=Mock(side_effect=RuntimeError))
    assert list(HangWatch(2, ranks).gather()) == answers


@pytest.mark.parametrize("ranks", [1, 2])
def test_call_that_holds_the_gil(tmp_path, monkeypatch, ranks):
    set_limits(monkeypatch, LAST_RESORT_SECONDS=1 if ranks == 1 else 6)
    hung = Script(ranks=ranks).launch(tmp_path, At(3, sleep_with_the_gil), every_n_train_steps=2, **SOON).wait()
    assert hung.codes == [1, 143][:ranks]
    assert "sleep_with_the_gil" in hung.output
    if ranks > 1:
        assert "rank 0, from which there is no answer" in run("status", tmp_path / JOB, "--json")["error"]["message"]


def test_hang_before_the_first_step_and_in_a_test(tmp_path):
    forever = lambda _: threading.Event().wait()  # noqa: E731
    Script().launch(tmp_path, At(0, forever, "on_train_start"), exit_code=0, **SOON).ends_with(1)
    assert run("status", tmp_path / JOB, "--json")["state"] == "hung"
    callbacks = At(0, forever, "on_test_batch_end"), PreemptCheckpoint(tmp_path, **SOON)
    assert (
        "no progress" in Launch(lambda: Script().make_trainer(*callbacks).test(Model(), loader())).ends_with(143).output
    )


def test_slurm_job_that_hangs_is_requeued_until_that_gets_it_nowhere(tmp_path, requeues, monkeypatch):  # noqa: F811
    monkeypatch.setenv("SHOWN", "Requeue=1 BatchFlag=1")
    for _ in range(4):
        Script().launch(tmp_path, At(1, wait_for_nothing), every_n_train_steps=9, hang_timeout=0.7).ends_with(143)
    assert requeues() == ["requeue 7_2"] * 3


def test_long_validation_on_one_rank_and_a_slow_upload_are_no_hang(tmp_path, monkeypatch):
    class Slow(Model):
        def validation_step(self, batch, batch_idx):
            time.sleep(0.2)

    write = Folder._write
    monkeypatch.setattr(
        Folder, "_write", lambda self, path, data: (time.sleep(3 * ("rank0-state" in path)), write(self, path, data))
    )
    script = Script(
        Slow,
        val=lambda: loader(60 if os.environ["LOCAL_RANK"] == "1" else 4),
        trainer={"use_distributed_sampler": False, "max_epochs": 1, "num_sanity_val_steps": 0},
        ranks=2,
    )
    script.launch(tmp_path, every_n_train_steps=99, **SOON).ok()


@pytest.mark.parametrize(
    ("states", "awaited"),
    [
        ([(9, False, "reduce"), (8, False, "read"), (9, False, "reduce")], [1]),
        ([(8, False, "read"), (9, False, "reduce"), (8, False, "read")], [0, 2]),
        ([(9, False, "export"), (9, True, "meet")], [0]),
        ([(0, False, "reduce"), (0, False, "reduce"), (0, False, "read")], [2]),
        ([(9, False, "reduce"), None, (9, False, "reduce")], [1]),
        ([(9, False, "reduce"), (9, False, "reduce")], []),
    ],
)
def test_who_is_waited_for(states, awaited):
    known = {rank: Stuck(*state) for rank, state in enumerate(states) if state}
    assert awaited_ranks(known, len(states)) == awaited
    assert ("The others wait" in describe(known, len(states), 60).message) == bool(awaited)
