"""A job saves and stops before its time limit, and leaves an evaluation at once on a signal."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._platforms import schedulers, time_limit
from tests.cli.test_command import run
from tests.session.test_shutdown import requeues  # noqa: F401
from tests.support.internals import has_had_notice
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, loader, steps
from tests.support.waiting import wait_until


@pytest.mark.parametrize("ranks", [1, 2])
def test_job_saves_and_stops_with_no_signal(tmp_path, ranks, requeues, monkeypatch, slow_steps):  # noqa: F811
    def near_the_end(trainer):
        time_limit.time = SimpleNamespace(time=lambda: end - 5)
        wait_until(lambda: has_had_notice(trainer))

    monkeypatch.delenv("SLURM_NTASKS")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(end := int(time.time()) + 1000))
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    stopped = script.launch(tmp_path, At(5, near_the_end), every_n_train_steps=99, grace_period=0.1).ends_with(143)
    assert "Step 5 is committed. Exiting with 143, before the time limit" in stopped.output
    assert (requeues(), run("status", tmp_path / JOB, "--json")["state"]) == ([], "out of time")
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 5, ranks)


@pytest.mark.parametrize(
    ("at_start", "by_now", "now", "seconds_to_stop", "is_up"),
    [
        (3600, 3600, 3580, 1, False),
        (3600, 3600, 3590, 1, True),
        (3600, 3600, 3400, 100, True),
        (3600, 7200, 3590, 1, False),  # The limit has been raised.
        (None, 3600, 3590, 1, True),  # An older SLURM has no variable.
        (7200, 3600, 3590, 1, True),  # It has been lowered.
        (60, 60, 20, 100, False),  # A short job trains for half of its time.
        (60, 60, 31, 100, True),
        (60, 60, 61, 1, False),
        (None, None, 3590, 1, False),
    ],
)
def test_when_the_time_is_up(monkeypatch, at_start, by_now, now, seconds_to_stop, is_up):
    began = 1e9
    monkeypatch.setattr(schedulers, "time_limit_at_start", lambda: at_start and began + at_start)
    monkeypatch.setattr(schedulers, "time_limit", lambda: by_now and began + by_now)
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(time=lambda: began))
    limit = time_limit.TimeLimit()
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(time=lambda: began + now))
    assert (limit.seconds_left_if_up(seconds_to_stop) is not None) == is_up


def evaluate(tmp_path, stage, action, ranks=1, rank=0):
    def main():
        hook = f"on_{stage.replace('validate', 'validation')}_batch_end"
        callbacks = At(0, action, hook, rank), PreemptCheckpoint(tmp_path, job_id=JOB, exit_code=7)
        waiting = LambdaCallback(on_test_end=lambda trainer, module: trainer.strategy.barrier())
        try:
            getattr(Script(ranks=ranks).make_trainer(waiting, *callbacks), stage)(Model(), loader(32, shuffle=False))
            note("result")
        finally:
            note("finally")

    return Launch(main, ranks)


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.core
@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_sigterm_in_an_evaluation_exits_with_exit_code(tmp_path, stage):
    stopped = evaluate(tmp_path, stage, terminate).ends_with(7)
    assert ("result" in stopped, "finally" in stopped) == (False, True)
    assert f"`{stage}` has not finished. Exiting with 7" in stopped.output
    assert steps(tmp_path) == []


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_sigterm_does_not_wait_for_an_evaluations_batch(tmp_path, ranks, rank):
    stuck = evaluate(tmp_path, "test", lambda t: (terminate(t), threading.Event().wait()), ranks, rank).ends_with(7)
    assert "result" not in stuck


def test_evaluation_leaves_the_handlers_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    Script().make_trainer(PreemptCheckpoint(tmp_path)).test(Model(), loader())
    assert signal.getsignal(signal.SIGTERM) is before
