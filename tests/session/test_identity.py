"""One training never continues from another's checkpoint, or counts as finished because another did."""

import os
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.damage import assert_only_a_refusal_was_noted, contents
from tests.support.training import Model, Script, kill_at, loader


def script(**hyperparameters):
    def model():
        made = Model()
        made.save_hyperparameters(
            {"lr": 1, "data_dir": "a", "where": Path("/a"), "from": "s3://a/b", **hyperparameters}
        )
        return made

    return Script(model)


def test_different_model_is_refused_and_disturbs_nothing(tmp_path):
    Script().launch(tmp_path, kill_at(3)).killed()
    before = contents(tmp_path)
    Script(lambda: Model(9)).launch(tmp_path).refused("job job", "backbone.0.weight was [8, 4] and is [9, 4]", "name=")
    assert_only_a_refusal_was_noted(tmp_path, before)
    assert Script(lambda: Model(9)).launch(tmp_path, name="wider").ok()["start"] == 0


def test_finished_job_with_other_hyperparameters_is_refused(tmp_path):
    script().launch(tmp_path).ok()
    script(lr=2).launch(tmp_path).refused("job job has finished", "lr was 1 and is 2", "name=")


def test_paths_may_change(tmp_path):
    script().launch(tmp_path).ok()
    moved = script(data_dir="b", where=Path("/b"), **{"from": "/mnt/b"})
    assert "start" not in moved.launch(tmp_path).ok()


def test_changed_hyperparameters_in_mid_run_are_shown_but_secrets_are_not(tmp_path):
    script(api_key="first secret").launch(tmp_path, kill_at(3)).killed()
    run = script(lr=2, api_key="second secret", extra={"depth": [3]}).launch(tmp_path).ok()
    assert run["start"] == 2
    assert "takes effect from step 2: lr was 1 and is 2; extra.depth[0] was absent and is 3." in run.output


def optimized(**options):
    return type(
        "Optimized", (Model,), {"configure_optimizers": lambda self: torch.optim.Adam(self.parameters(), **options)}
    )


def shifted():
    data = loader()
    data.dataset.features += 0.01
    return data


def initialised_otherwise():
    model = optimized(lr=0.01)()
    torch.nn.init.orthogonal_(model.backbone[0].weight)
    return model


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    Script(optimized(lr=0.01)).launch(store := tmp_path_factory.mktemp("finished")).ok()
    return store


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 4}, "the seed was 3 and is 4"),
        ({"model": optimized(lr=0.1)}, "lr was 0.01 and is 0.1"),
        ({"model": optimized(lr=0.01, betas=(0.5, 0.9))}, "betas was (0.9, 0.999) and is (0.5, 0.9)"),
        ({"train": lambda: loader(20)}, "the length of train_dataloader.dataset was 16 and is 20"),
        ({"train": shifted}, "train_dataloader.dataset.features has changed"),
        ({"train": lambda: loader(noisy=True)}, "dataset.noisy was 0 and is 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_finished_job_is_not_handed_to_another_training(finished, changes, words):
    before = contents(finished)
    replace(Script(optimized(lr=0.01)), **changes).launch(finished).refused(words, "name=", "export")
    assert_only_a_refusal_was_noted(finished, before)


def test_other_starting_weights_alone_are_no_other_training(finished):
    """A script that caches its split draws other numbers on its second launch."""
    assert Script(initialised_otherwise).launch(finished).ok().events() == [
        ("result", Script(optimized(lr=0.01)).result())
    ]


def test_what_differs_at_each_launch_does_not_make_another_training(tmp_path):
    def data():
        made = loader()
        vars(made.dataset).update(pid=os.getpid(), opened=time.time(), scratch=str(uuid.uuid4()), _id=id(made))
        made.dataset.files = [f"/mnt/{os.getpid()}/{index}.png" for index in range(16)]
        made.dataset.features *= 1 + 1e-7 * (os.getpid() % 2)  # Another processor's rounding.
        return made

    Script(train=data).launch(tmp_path).ok()
    assert "start" not in Script(train=data).launch(tmp_path).ok()


def test_unseeded_script_gets_its_finished_job_back(tmp_path):
    script = Script(train=lambda: DataLoader(torch.randn(16, 5), 4), seed=None)
    assert script.launch(tmp_path).ok()["result"] == script.launch(tmp_path).ok()["result"]


def test_difference_is_an_edit_where_training_goes_on(tmp_path):
    Script(optimized(lr=0.01)).launch(tmp_path, kill_at(3)).killed()
    run = Script(optimized(lr=0.1)).launch(tmp_path).ok()
    assert (run["start"], run["batch 0.2"][3]) == (2, [0.1])
    assert "lr was 0.01 and is 0.1" in run.output
