"""A loop that is killed again and again sees what an unprotected one does, and resumes where it was saved."""

import signal
from functools import partial

import pytest
import torch

from tests.loop import scripts
from tests.loop.scripts import launch
from tests.support.training import Samples, loader, steps

STYLES = [
    pytest.param(scripts.tutorial, 1, marks=pytest.mark.core),
    *((script, 1) for script in [scripts.with_workers, scripts.with_own_generator, scripts.streaming]),
    *((script, 1) for script in [scripts.accumulating, scripts.adversarial, scripts.with_fabric]),
    *((script, 1) for script in [scripts.drawing, scripts.steps_as_epochs, scripts.endless, scripts.own_epochs]),
    *((script, 1) for script in [scripts.in_a_helper, scripts.loader_in_a_bar, scripts.zipped]),
    *((script, 1) for script in [scripts.shuffled_by_hand, scripts.leaving_bars, scripts.preparing_epochs]),
    *((script, 1) for script in [scripts.with_rollouts, scripts.with_lazy_object]),
    (scripts.distributed, 3),
    (scripts.sharded, 2),
    pytest.param(scripts.with_fabric, 2, marks=pytest.mark.core),
]
STREAMS = [scripts.streaming, scripts.loader_in_a_bar, scripts.zipped]


def first_step(run):
    return next(int(key.split()[1]) for key, _ in run.events() if key.startswith("step "))


def assert_same(run, calm, ranks=1):
    for rank in range(ranks):
        expected = dict(calm.events(rank))
        assert [(key, expected.get(key)) for key, _ in run.events(rank)] == run.events(rank), run.output


@pytest.mark.parametrize(("script", "ranks"), STYLES, ids=lambda each: getattr(each, "__name__", each))
def test_chain_of_kills(tmp_path, script, ranks, slow_steps):
    calm, saved, left_record = launch(script, ranks).ok(), 0, False
    for step, by in [(3, signal.SIGKILL), (4, signal.SIGTERM), (7, signal.SIGTERM), (10, signal.SIGKILL), (None, None)]:
        run = launch(script, ranks, tmp_path, step, by)
        run.killed() if by == signal.SIGKILL else run.ends_with(143 if by else 0)
        assert first_step(run) == saved + 1
        assert_same(run, calm, ranks)
        assert "verified" in run.output or not left_record, run.output
        assert not any(words in run.output for words in ("bit-identical", "lr_scheduler.step()")), run.output
        # A stop cannot look at the next batch at an epoch's end, or in a stream.
        left_record = by == signal.SIGKILL or (step == 7 and script not in STREAMS)
        saved = step and step - (by == signal.SIGKILL)
    assert run["result"] == calm["result"]
    again = launch(script, ranks, tmp_path).ok()
    assert (again.events(), "Nothing will be trained" in again.output) == ([("result", calm["result"])], True)


@pytest.mark.parametrize(
    ("script", "short", "long"),
    [
        (scripts.tutorial, {"max_steps": 6}, {"max_steps": 11}),
        (scripts.tutorial, {"max_steps": 4}, {}),
        (scripts.steps_as_epochs, {"max_steps": 5}, {}),
        (scripts.own_epochs, {"max_steps": 4}, {}),
        (scripts.endless, {"max_steps": 5}, {}),
    ],
)
def test_higher_max_steps_goes_on_exactly(tmp_path, script, short, long):
    assert launch(script, 1, tmp_path, **short).ok()["result"] == launch(script, **short).ok()["result"]
    run, calm = launch(script, 1, tmp_path, **long).ok(), launch(script, **long).ok()
    assert (first_step(run), run["result"]) == (short["max_steps"] + 1, calm["result"])


def test_more_epochs_go_on_exactly_and_fewer_are_refused(tmp_path):
    def with_epochs(epochs):
        return partial(scripts.with_own_generator, epochs=epochs)

    launch(with_epochs(2), 1, tmp_path).ok()
    run = launch(with_epochs(3), 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (9, launch(with_epochs(3)).ok()["result"])
    launch(with_epochs(1), 1, tmp_path).refused("the number of epochs was 3 and is 1")


@pytest.mark.core
def test_annealing_of_averaged_weights_resumes(tmp_path):
    """In older torch, its state holds a function."""

    def script(run):
        model = scripts.make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.swa_utils.SWALR(optimizer, 0.01, anneal_epochs=3)
        with run.protect({"model": model, "optimizer": optimizer, "schedule": schedule}) as loop:
            for _ in loop.epochs(3):
                scripts.train_one_epoch(run, model, optimizer, loop.enumerate(loader()))
                schedule.step()
        return model.state_dict()

    launch(script, 1, tmp_path, 7).killed()
    run = launch(script, 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (7, launch(script).ok()["result"])


def test_longer_range_goes_on_exactly(tmp_path):
    def script(run, count):
        model, data = scripts.make_model(), Samples(64).features
        optimizer = torch.optim.Adam(model.parameters())
        with run.protect({"model": model, "optimizer": optimizer}) as loop:
            for _, _ in loop.enumerate(range(count)):
                optimizer.zero_grad()
                scripts.loss_of(model, data[torch.randint(64, (4,))]).backward()
                optimizer.step()
                run.stepped()
        return model.state_dict()

    launch(partial(script, count=5), 1, tmp_path).ok()
    run = launch(partial(script, count=9), 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (6, launch(partial(script, count=9)).ok()["result"])


@pytest.mark.parametrize(("script", "before", "after"), [(scripts.distributed, 2, 1), (scripts.sharded, 2, 3)])
def test_other_number_of_ranks_trains_on_each_sample_once(tmp_path, script, before, after, slow_steps):
    runs = {before: launch(script, before, tmp_path, 3, signal.SIGTERM).ends_with(143)}
    assert steps(tmp_path)[0] == 3
    runs[after] = launch(script, after, tmp_path).ok()
    events = [each for ranks, run in runs.items() for rank in range(ranks) for each in run.events(rank)]
    samples = [sample for key, batch in events if key.startswith("samples 0.") for sample in batch]
    assert (first_step(runs[after]), len(samples), len(set(samples))) == (4, 48, 48)
