"""A script without the callback is protected through the environment."""

import json
import os
import signal
import subprocess
import sys

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy
from lightning.pytorch.tuner import Tuner

from lightning_preempt import ConfigurationError, PreemptCheckpoint
from lightning_preempt._lightning import private_api
from lightning_preempt._variables import arguments_from_variables
from tests.support.commands import TRAIN, Command
from tests.support.internals import preempt_of
from tests.support.marks import launchers
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, kill_at, loader, steps


@pytest.fixture
def variables(tmp_path, monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"LIGHTNING_PREEMPT_{name}", str(value))

    monkeypatch.chdir(tmp_path)
    set_variables(DIRPATH=tmp_path / "store", JOB_ID=JOB, EVERY_N_TRAIN_STEPS=2)
    return set_variables


def unprotected():
    del os.environ["LIGHTNING_PREEMPT_DIRPATH"]


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_script_without_the_callback_resumes_exactly(variables, ranks):
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    script.launch(None, kill_at(7)).killed()
    assert_continues(script.launch().ok(), script.launch(before=unprotected).ok(), 6, ranks)


@pytest.mark.parametrize(
    ("package", "settings"),
    [
        ("pytorch_lightning", {}),
        pytest.param("lightning.pytorch", {"devices": 2, "strategy": "ddp_spawn"}, marks=launchers),
    ],
)
def test_real_command(variables, tmp_path, package, settings):
    Command(TRAIN, json.dumps(settings), cwd=tmp_path, PACKAGE=package, FATE="term").process.wait(200)
    assert Command(TRAIN, json.dumps(settings), cwd=tmp_path, PACKAGE=package).ok()["start"] == [6]


@launchers
def test_rehearse(variables, tmp_path):
    run = Command("-m", "lightning_preempt._cli", "rehearse", "--", sys.executable, TRAIN, "{}", cwd=tmp_path).ok()
    assert "Exact" in run.output
    assert not (tmp_path / "store").exists()


def test_without_the_variable_a_trainer_imports_next_to_nothing():
    code = """
import sys, lightning
assert not any("Preempt" in type(each).__name__ for each in lightning.Trainer(logger=False).callbacks)
print(sorted(name.removeprefix("lightning_preempt") for name in sys.modules if name.startswith("lightning_preempt")))
"""
    done = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert done.stdout.strip() == "['', '._entry_point', '._errors']"


@pytest.mark.parametrize("through_module", [False, True])
def test_scripts_own_callback_wins_whatever_the_variables_say(variables, tmp_path, through_module):
    class Configuring(Model):
        def configure_callbacks(self):
            return PreemptCheckpoint(tmp_path / "own")

    variables(KEEP_LAST="many")
    (Script(Configuring).launch() if through_module else Script().launch(tmp_path / "own")).ok()
    assert (steps(tmp_path / "own")[0], (tmp_path / "store").exists()) == (12, False)


def test_variables_give_what_the_arguments_would(variables, tmp_path):
    variables(
        NAME=7,
        AUTO_RESUME=" False ",
        KEEP_LAST="5.0",
        ON_CORRUPT="Restart",
        EXIT_CODE=0,
        GRACE_PERIOD="1m 30s",
        MAX_OUTAGE="None",
        HANG_TIMEOUT=600,
        SYNC_ARTIFACTS=0,
        SYNC_DIRS="a, b:c",
        EXCLUDE_STATE="*.cache,*.port",
        STORAGE_OPTIONS='{"anon": true}',
        MAX_ROLLBACK_STEPS="",
        SERVICE_HOST="10.0.0.1",
    )
    wanted = PreemptCheckpoint(
        tmp_path / "store",
        every_n_train_steps=2,
        name=7,
        auto_resume=False,
        keep_last=5,
        on_corrupt="restart",
        exit_code=0,
        grace_period=90,
        max_outage=None,
        hang_timeout="10m",
        sync_artifacts=False,
        sync_dirs=["a", "b", "c"],
        exclude_state=["*.cache", "*.port"],
        storage_options={"anon": True},
    )
    found = preempt_of(L.Trainer(logger=False))
    assert {**vars(found._settings), "callback": None} == {**vars(wanted._settings), "callback": None}


@pytest.mark.parametrize("name", ["STORAGE_OPTIONS", "SYNC_DIRS", "EXCLUDE_STATE", "INCLUDE_STATE"])
def test_none_is_no_value(variables, name):
    variables(**{name: "none"})
    assert not getattr(preempt_of(L.Trainer(logger=False))._settings, name.lower())


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("KEEP_LSAT", 5, "KEEP_LSAT is no argument of the callback. Did you mean LIGHTNING_PREEMPT_KEEP_LAST?"),
        ("KEEP_LAST", "many", "keep_last must be a whole number of at least 1, not 'many'. See LIGHTNING_PREEMPT_KEEP"),
        ("DIRPATH", "none", "dirpath is the text 'none'"),
        ("AUTO_RESUME", "maybe", "auto_resume must be True or False"),
        ("TRAIN_TIME_INTERVAL", "1m", "not both"),
    ],
)
def test_wrong_variable_is_named_before_training(variables, name, value, words):
    variables(**{name: value})
    Script().launch().refused(words)


def test_options_that_are_no_json_are_not_shown(variables):
    variables(STORAGE_OPTIONS="{secret: hunter22}")
    with pytest.raises(ConfigurationError, match="must be JSON") as caught:
        arguments_from_variables(["dirpath", "job_id", "notices", "every_n_train_steps", "storage_options"])
    assert "hunter22" not in str(caught.value)


def test_misspelt_dirpath_is_named(monkeypatch, caplog):
    monkeypatch.setenv("LIGHTNING_PREEMPT_DIR_PATH", "runs")
    L.Trainer(logger=False)
    assert "LIGHTNING_PREEMPT_DIR_PATH protects nothing" in caplog.text


def test_trainer_that_cannot_be_protected_runs_as_without_us(variables, tmp_path, monkeypatch):
    members = {name: each for name, each in vars(SingleDeviceStrategy).items() if not name.startswith(("__", "_abc"))}
    Other = type("Other", (Strategy,), {**members, "global_rank": 0, "local_rank": 0, "world_size": 1})
    Other._root_device = SingleDeviceStrategy().root_device
    Other.setup = Strategy.setup
    run = Script(trainer=lambda: {"strategy": Other()}).launch().ok()
    assert run.output.count("runs without protection. PreemptCheckpoint cannot protect a run under Other") == 1
    assert run["result"] == Script().launch(before=unprotected).ok()["result"]
    monkeypatch.setitem(private_api.PRIVATE_NAMES, "Trainer.fit_loop", "gone")
    assert "runs without protection" in Script().launch().ok().output
    assert not (tmp_path / "store").exists()


def test_trainer_whose_files_would_leak_a_secret_runs_as_without_us(variables, open_place):
    class WithToken(Model):
        def __init__(self, token="hunter22"):
            super().__init__()
            self.save_hyperparameters()

    url, options = open_place("s3")
    variables(DIRPATH=url, STORAGE_OPTIONS=json.dumps(options))
    script = Script(WithToken, callbacks=lambda: [ModelCheckpoint()], trainer={"enable_checkpointing": True})
    handler = At(1, lambda _: note("handler", repr(signal.getsignal(signal.SIGTERM))))
    run = script.launch(None, handler).ok()
    assert ("runs without protection" in run.output, "lightning_preempt" in run["handler"]) == (True, False)
    assert run["result"] == script.launch(before=unprotected).ok()["result"]
    assert steps(url, storage_options=options) == []


@pytest.mark.parametrize("dirpath", ["store", "s3://bucket/needs-an-id"])
def test_trainer_that_only_tunes_or_predicts_gets_one_line(variables, tmp_path, monkeypatch, dirpath):
    def main():
        trainer, model = Script().make_trainer(), Model()
        model.lr = 0.1
        note("predictions", len(trainer.predict(model, loader()) + trainer.predict(model, loader())))
        Tuner(Script().make_trainer()).lr_find(model, loader(), num_training=3)

    variables(DIRPATH=dirpath)
    monkeypatch.delenv("LIGHTNING_PREEMPT_JOB_ID")
    run = Launch(main).ok()
    assert run["predictions"] == 8
    assert [run.output.count(f"nothing to save in {what}") for what in ("`predict`", "a trial run")] == [1, 1]
    assert not (tmp_path / "store").exists()
