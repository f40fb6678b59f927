"""A session with no Trainer: a loop of a few lines drives it."""

import signal
import subprocess
import sys

import pytest
import torch

from lightning_preempt import IncompatibleCheckpointError, PreemptCheckpoint, SupersededError, list_checkpoints
from tests.support.commands import ROOT
from tests.support.damage import assert_only_a_refusal_was_noted, contents
from tests.support.plain_loop import Crash, Net, train


@pytest.fixture
def settings(tmp_path):
    return lambda **options: (
        PreemptCheckpoint(tmp_path, job_id="job", **{"every_n_train_steps": 2, **options})._settings
    )


def steps(settings):
    return [found.step for found in list_checkpoints(settings().job_url)]


def at(step, action):
    return lambda session, training: training.step == step and action(session)


def crash(session):
    session.manager.wait()
    raise Crash


def outcome(training):
    return training.step, training.module.temperature, [each.tolist() for each in training.module.parameters()]


def test_it_saves_by_the_cadence_and_at_the_end(settings):
    train(settings(keep_last=9), 5)
    assert steps(settings) == [5, 4, 2]
    assert [found.finished for found in list_checkpoints(settings().job_url)] == [True, False, False]


def test_resume_ends_with_the_same_bits(settings, caplog):
    with pytest.raises(Crash):
        train(settings(), 9, at(5, crash))
    resumed = train(settings(), 9)
    assert resumed.first_step == 4
    assert outcome(resumed) == outcome(train(settings(name="undisturbed"), 9))
    assert "Put back what training had changed: module.temperature." in caplog.text


def test_parts_come_back_in_one_order(settings):
    with pytest.raises(Crash):
        train(settings(), 9, at(5, crash))
    seen = train(settings(), 9).seen_by_parts
    # Each sees whether the weights, and whether the attributes, are back by then.
    assert seen == [("optimizers", True, False), ("data", True, False), ("progress", True, True)]


def test_repeated_start_draws_what_it_drew_before(settings):
    first = []
    with pytest.raises(Crash):
        train(settings(), 9, lambda session, training: (first.append(training.drawn_at_start), crash(session))
              if training.step == 3 else None)  # fmt: skip
    resumed = train(settings(), 9, before_start=lambda: torch.rand(7))
    assert (resumed.first_step, resumed.drawn_at_start) == (2, first[0])


def test_request_saves_before_the_next_step(settings):
    train(settings(every_n_train_steps=99), 5, at(3, lambda session: session.request_save()))
    assert steps(settings) == [5, 3]


def test_sigterm_saves_and_exits(settings):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(settings(every_n_train_steps=99), 9, at(3, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert steps(settings) == [3]
    assert signal.getsignal(signal.SIGTERM) is before


def test_other_model_is_refused_and_nothing_is_claimed(settings, tmp_path):
    with pytest.raises(Crash):
        train(settings(), 9, at(3, crash))
    before = contents(tmp_path)
    with pytest.raises(IncompatibleCheckpointError, match="different model"):
        train(settings(), 9, make_module=lambda: Net(width=3))
    assert_only_a_refusal_was_noted(tmp_path, before)


def test_newer_attempt_stops_this_one(settings):
    def take_over(session):
        session.manager.wait()
        job = session.manager.job
        job.claim(job.history().next_attempt(), session.manager.fit, job.start(session.manager.attempt))

    with pytest.raises(SupersededError):
        train(settings(), 99, at(3, take_over))
    assert steps(settings) == [2]


def test_none_of_this_needs_lightning():
    code = "import sys, tests.support.plain_loop; sys.exit('lightning' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
