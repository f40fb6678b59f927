from types import SimpleNamespace

import pytest

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._manager import policy


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(policy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def make(step=0, **options):
    return policy.SavePolicy(PreemptCheckpoint("/runs", **options)._settings, step, 0.0, 1, None)


def test_save_is_due_when_a_multiple_is_crossed():
    every_five = make(step=7, every_n_train_steps=5)
    assert [every_five.is_step_due(step) for step in (7, 9, 10, 11)] == [False, False, True, True]
    every_five.note_save(11, 0.0)
    assert [every_five.is_step_due(step) for step in (14, 15)] == [False, True]


def test_failed_save_is_tried_again_within_a_minute_whatever_the_cadence(clock):
    hourly = make(train_time_interval="1h")
    clock.now = 59
    assert not hourly.is_time_due(has_failed=True)
    clock.now = 60
    assert (hourly.is_time_due(has_failed=True), hourly.is_time_due(has_failed=False)) == (True, False)


def test_automatic_interval():
    assert policy.automatic_interval(2, 10, between_preemptions=40_000) == 400
    assert policy.automatic_interval(2, 900, between_preemptions=40_000) == 900
    assert policy.automatic_interval(0.001, 1, between_preemptions=3600) == 60
    assert policy.seconds_between_preemptions(trained_seconds=36_000, attempts=16) == 3600
    assert policy.slowdown(busy_seconds=5, busy_steps=10, idle_seconds=20, idle_steps=100) == 3
