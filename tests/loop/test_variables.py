"""A variable of the block does not come back, so a resume names those that carry something, and no others."""

import copy
import gc
import re
import signal
import time
import weakref

import pytest
import torch

from tests.loop.scripts import launch, loss_of, make_model
from tests.loop.test_exact import first_step
from tests.support.processes import note
from tests.support.training import loader

pytestmark = pytest.mark.core
calls = 0


def count_call():
    global calls
    calls += 1


def forgetful(run):
    model, train, best = make_model(), loader(), 1e9
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.protect({"model": model, "optimizer": optimizer}) as loop:
        for _ in loop.epochs(3):
            teacher, total = copy.deepcopy(model).eval(), 0.0
            for _, batch in loop.enumerate(train):
                loss = loss_of(model, batch) + (model(batch[:, :4]) - teacher(batch[:, :4])).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
                count_call()
                run.stepped()
            best = min(best, total)


def tidy(run):
    """Its variables are set before they are read, are the same in each attempt, or hold a time."""
    model, train, frozen = make_model(), loader(), make_model().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batch = next(iter(train))
    loss, began, precision = loss_of(model, batch), time.time(), torch.autocast("cpu", enabled=False)

    def forward():
        return loss_of(model, batch) + frozen(batch[:, :4]).mean()

    with run.protect({"model": model, "optimizer": optimizer}) as loop:
        for epoch in loop.epochs(3):
            weight, tick = 0.5**epoch, time.perf_counter()
            for _, batch in loop.enumerate(train):  # noqa: B007
                with precision:
                    loss = weight * forward()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.stepped()
            print(loss, time.perf_counter() - tick, time.time() - began)


@pytest.mark.parametrize(
    ("step", "excluded", "named"),
    [
        (2, [], "calls, teacher, total"),
        (6, [], "best, calls, teacher, total"),
        (6, ["total", "calls"], "best, teacher"),
    ],
)
def test_variables_that_carry_something_are_named(tmp_path, step, excluded, named):
    options = {"exclude_state": ["run", *excluded]}
    launch(forgetful, 1, tmp_path, step, signal.SIGTERM, **options).ends_with(143)
    run = launch(forgetful, 1, tmp_path, **options).ok()
    assert (first_step(run), re.findall("is partial: .* but (.*) did not come back", run.output)) == (step + 1, [named])


@pytest.mark.parametrize("step", [3, 6, 9])
def test_other_variables_are_not_named(tmp_path, step):
    launch(tidy, 1, tmp_path, step).killed()
    run = launch(tidy, 1, tmp_path).ok()
    assert (first_step(run), "is verified" in run.output) == (step, True), run.output


def test_no_variable_is_kept_alive(tmp_path):
    def script(run):
        model, last = make_model(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with run.protect({"model": model, "optimizer": optimizer}) as loop:
            for _ in loop.epochs(3):
                outputs = torch.zeros(3)
                note("alive", [each() is not None for each in last])
                last[:] = [weakref.ref(outputs)]
                optimizer.step()
        after, first = torch.zeros(3), weakref.ref(model)
        del model, optimizer, loop, run.loop
        gc.collect()
        note("alive", [first() is not None])
        return weakref.ref(after)

    def main(run):
        gc.disable()
        note("alive", [script(run)() is not None])

    assert [value for key, value in launch(main, 1, tmp_path).ok().events() if key == "alive"] == [[]] + [[False]] * 4


@pytest.mark.parametrize("way", ["locals", "vars"])
def test_scripts_own_dict_of_locals_stays_as_it_is(tmp_path, way):
    source = f"""
def script(run):
    model, rate = make_model(), 1.0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    config = {way}()
    with run.protect(dict(model=model, optimizer=optimizer)) as loop:
        for _ in loop.epochs(3):
            rate = config["rate"] / 2
            optimizer.step()
    note("rate", rate)
"""
    exec(source, names := dict(globals()))
    assert launch(names["script"], 1, tmp_path).ok()["rate"] == 0.5
