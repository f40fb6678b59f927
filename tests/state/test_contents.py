"""Awkward things in a checkpoint."""

import argparse
import collections
import decimal
import enum
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from lightning_preempt import PreemptCheckpoint, load_checkpoint
from tests.support import kinds
from tests.support.processes import note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, Model, Script, kill_at, steps


class Own:
    pass


def resumed(script, dirpath, step=6, **options):
    script.launch(dirpath, kill_at(step + 1), **options).killed()
    run = script.launch(dirpath, **options).ok()
    assert run["start"] == step
    return run


@pytest.mark.core
@pytest.mark.parametrize(
    "hyperparameters",
    [
        lambda: OmegaConf.create({"optimizer": {"lr": 1}, "alias": "${optimizer.lr}"}),
        lambda: {
            "args": argparse.Namespace(own=Own()),
            "path": Path("a"),
            "n": np.int64(1),
            "a": np.ones(2),
            "own": Own(),
        },
    ],
)
def test_hyperparameters_never_block_a_resume(hyperparameters, tmp_path):
    def model():
        made = Model()
        made._set_hparams(hyperparameters())
        return made

    assert "differ" not in resumed(Script(model), tmp_path).output
    assert load_checkpoint(tmp_path / JOB)["hyper_parameters"].keys() == hyperparameters().keys()


Phase = enum.Enum("Phase", "EARLY LATE")
Pair = collections.namedtuple("Pair", "low high")


@dataclass(frozen=True, slots=True)
class Bounds:
    pair: Pair
    scale: torch.Tensor


class Config(dict):
    def __init__(self):
        super().__init__(phase=Phase.EARLY)
        self.lock = threading.Lock()

    def __setstate__(self, state):
        note("ran stored code")


class Tracker:
    def __init__(self):
        self.total, self.lock, self.rule = 0, threading.Lock(), lambda step: step / 10


class SavesItsOwnClasses(Model):
    """Its hooks are all that it has: the attributes are excluded."""

    def __init__(self):
        super().__init__()
        self.phase, self.tracker, self.bounds = Phase.EARLY, Tracker(), None

    def training_step(self, batch, batch_idx):
        with self.tracker.lock:
            self.tracker.total += self.tracker.rule(self.global_step)
        factor = self.bounds.pair.high * self.bounds.scale if self.bounds else 1
        self.phase, self.bounds = Phase.LATE, Bounds(Pair(0, 1 + self.tracker.total), torch.rand(()))
        return self.loss(batch) * factor

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = {"phase": self.phase, "tracker": self.tracker, "bounds": self.bounds, "config": Config()}

    def on_load_checkpoint(self, checkpoint):
        assert type(config := checkpoint["mine"].pop("config")) is Config
        assert (config["phase"], checkpoint["mine"]["phase"]) == (Phase.EARLY, Phase.LATE)
        vars(self).update(checkpoint["mine"])


def test_scripts_own_classes_are_filled_in_and_none_of_their_code_runs(tmp_path):
    script = Script(SavesItsOwnClasses)
    run = resumed(script, tmp_path, exclude_state="*")
    assert_continues(run, script.launch().ok(), 6, 1)
    assert "ran stored code" not in run
    assert (
        "checkpoint['mine']['config']['lock'] is a _thread.lock" in run.output
    )  # No instance was there to take it from.
    assert "tracker" not in run.output


def test_class_that_the_script_lacks_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "only_first.py").write_text("class Notes:\n    pass")
    monkeypatch.syspath_prepend(tmp_path)

    class Saves(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["notes"] = __import__("only_first").Notes()
            checkpoint["notes"].seen = 3

    class Loads(Model):
        def on_load_checkpoint(self, checkpoint):
            note("loaded", [checkpoint["notes"].seen, "only_first" in sys.modules])

    Script(Saves).launch(tmp_path, kill_at(4)).killed()
    run = Script(Loads).launch(tmp_path).ok()
    assert (run["start"], run["loaded"]) == (3, [3, False])
    assert "checkpoint['notes'] is a only_first.Notes, which this script has not made" in run.output


class SavesAnObject(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["tracker"] = {"state": decimal.Decimal(1)}


def test_object_that_needs_code_is_reported_at_the_first_save_and_nothing_is_lost(tmp_path):
    run = Script(SavesAnObject).launch(tmp_path, kill_at(5), every_n_train_steps=2).killed()
    assert run.output.count("checkpoint['tracker']['state'] is a decimal.Decimal") == 1
    assert "weights_only=False" in run.output
    Script(SavesAnObject).launch(tmp_path).refused("decimal.Decimal", "weights_only=False")
    assert steps(tmp_path) == [4, 2]
    assert Script(SavesAnObject).launch(tmp_path, weights_only=False).ok()["start"] == 4


def test_credentials_of_a_callback_among_the_hyperparameters_are_not_stored(tmp_path):
    def model():
        made = Model()
        made._set_hparams({"callbacks": [PreemptCheckpoint(tmp_path, storage_options={"secret": "opensesame"})]})
        return made

    Script(model).launch(tmp_path).ok()
    assert load_checkpoint(tmp_path / JOB, weights_only=False)["hyper_parameters"]["callbacks"][0].endswith("loaded>")


class Silent(Model):
    """`self.log` cannot be compiled."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    validation_step = training_step


class Compiled(kinds.WithMetrics):
    def __init__(self):
        super().__init__()
        self.head = torch.compile(self.head, backend="eager")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Compiled, kinds.WithMetrics),
        (kinds.WithMetrics, Compiled),
        (lambda: torch.compile(Silent(), backend="eager"), Silent),
    ],
)
def test_only_one_attempt_is_compiled(first, second, tmp_path):
    Script(first).launch(tmp_path, kill_at(7)).killed()
    assert_continues(Script(second).launch(tmp_path).ok(), Script(second).launch().ok(), 6, 1)


def test_module_among_the_hyperparameters_is_not_stored_twice(tmp_path):
    def model():
        made = Model()
        made._set_hparams({"backbone": made.backbone})
        return made

    Script(model).launch(tmp_path).ok()
    assert load_checkpoint(tmp_path / JOB, weights_only=False)["hyper_parameters"]["backbone"].endswith("not loaded>")
