"""Several fits in one script."""

import itertools
from contextlib import suppress

import lightning as L
import pytest
import torch

from lightning_preempt import PreemptCheckpoint
from tests.session.test_identity import optimized
from tests.support.processes import Launch, note
from tests.support.training import JOB, At, Model, Script, digest, kill_at, loader, steps


class Pruned(Exception):
    pass


def prune(trainer):
    raise Pruned


def launch(program, dirpath=None, kill=None):
    """`program` gets a function that fits on a new Trainer. `kill` is the number of a fit, and a step."""

    def main():
        numbers = itertools.count(1)

        def fit(model, *callbacks, data=loader, **settings):
            number = next(numbers)
            ours = [PreemptCheckpoint(dirpath, job_id=JOB, every_n_train_steps=1)] if dirpath else []
            ours += [kill_at(kill[1])] if kill and kill[0] == number else []
            began = At(0, lambda trainer: note("began", [number, trainer.global_step]), "on_train_start")
            trainer = Script().make_trainer(began, *callbacks, *ours, **{"max_epochs": 2, **settings})
            trainer.fit(model, data())
            note(f"fit {number}", digest(model.state_dict()))

        L.seed_everything(3)
        program(fit)

    return Launch(main)


def results(run):
    return {key: value for key, value in run.events() if key.startswith("fit")}


def beginnings(run):
    return [tuple(value) for key, value in run.events() if key == "began"]


def refit(fit):
    fit(model := Model())
    fit(model, data=lambda: loader(20))
    fit(model, max_epochs=3)


def folds(fit):
    for _ in range(3):
        L.seed_everything(3)
        fit(Model())


def other_models(fit):
    for width in (4, 8, 6):
        fit(Model(width))


@pytest.mark.core
@pytest.mark.parametrize("program", [refit, folds, other_models])
def test_each_fit_is_a_training_that_a_rerun_meets_again(tmp_path, program):
    expected = results(launch(program).ok())
    assert beginnings(launch(program, tmp_path, (2, 6)).killed()) == [(1, 0), (2, 0)]
    second = launch(program, tmp_path).ok()
    assert (beginnings(second), results(second)) == ([(2, 5), (3, 0)], expected)
    third = launch(program, tmp_path).ok()
    assert (beginnings(third), results(third)) == ([], expected)


@pytest.mark.parametrize(("rate", "began"), [(0.01, (2, 2)), (0.1, (2, 0))])
def test_after_an_unfinished_fit_only_the_same_training_resumes(tmp_path, rate, began):
    def program(fit):
        with suppress(Pruned):
            fit(optimized(lr=0.01)(), At(3, prune))
        L.seed_everything(3)
        fit(optimized(lr=rate)())

    run = launch(program, tmp_path).ok()
    assert (beginnings(run), results(run)) == ([(1, 0), began], results(launch(program).ok()))


def test_fresh_model_with_only_a_higher_limit_goes_on(tmp_path):
    def program(fit):
        for epochs in (1, 3):
            L.seed_everything(3)
            fit(Model(), max_epochs=epochs)

    expected, first = results(launch(program).ok()), launch(program, tmp_path).ok()
    assert (beginnings(first), results(first)) == ([(1, 0), (2, 4)], expected)
    again = launch(program, tmp_path).ok()
    assert (beginnings(again), results(again)) == ([], expected)


def test_training_after_one_that_went_on_keeps_its_place(tmp_path):
    def program(fit):
        for width, epochs in [(8, 1), (8, 2), (9, 2)]:
            L.seed_everything(3)
            fit(Model(width), max_epochs=epochs)

    launch(program, tmp_path, (3, 3)).killed()
    run = launch(program, tmp_path).ok()
    assert (beginnings(run), results(run)) == ([(3, 2)], results(launch(program).ok()))


def test_higher_limit_with_other_trainer_settings_is_the_next_training(tmp_path):
    def program(fit):
        for epochs, clip in [(1, 0.1), (2, 1.0)]:
            L.seed_everything(3)
            fit(Model(), max_epochs=epochs, gradient_clip_val=clip)

    run = launch(program, tmp_path).ok()
    assert (beginnings(run), results(run)) == ([(1, 0), (2, 0)], results(launch(program).ok()))


def test_changed_earlier_training_trains_anew_and_a_later_one_that_starts_alike_goes_on(tmp_path):
    launch(lambda fit: [fit(optimized(lr=0.01)()), fit(Model())], tmp_path, (2, 3)).killed()
    run = launch(lambda fit: [fit(optimized(lr=0.1)()), fit(Model())], tmp_path).ok()
    assert beginnings(run) == [(1, 0), (2, 2)]
    assert "lr was 0.01 and is 0.1" in run.output


def test_refused_fit_takes_no_place(tmp_path):
    def program(fit):
        with suppress(Exception):
            fit(Model(9))
        torch.manual_seed(3)
        fit(Model())

    launch(lambda fit: fit(Model()), tmp_path, (1, 3)).killed()
    assert beginnings(launch(program, tmp_path).ok()) == [(2, 2)]


def test_named_trainings_are_counted_apart(tmp_path):
    Launch(lambda: [Script().main(tmp_path, name=f"fold{fold}") for fold in range(2)]).ok()
    assert steps(tmp_path, "job/fold0") == steps(tmp_path, "job/fold1") == [12, 11, 10]


def test_fits_whose_ranks_are_forked_anew_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    forked = Script(trainer={"devices": 2, "strategy": "ddp_fork"})
    first, second = (Launch(lambda: [forked.main(tmp_path) for _ in range(2)]).ok() for _ in range(2))
    assert [step for key, step in first.events() if key == "start"] == [0] * 4
    assert steps(tmp_path) == [6, 5, 4] * 2
    assert ("start" in second, second["result"]) == (False, first["result"])
