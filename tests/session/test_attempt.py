"""When checkpoints are taken, and what becomes of one in flight."""

import threading
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_preempt._manager import policy
from lightning_preempt._store.backends import Folder
from tests.support.internals import set_limits, settle
from tests.support.processes import note
from tests.support.training import At, Model, Script, loader, steps

pytestmark = pytest.mark.core


class Gate:
    """Holds the shards' uploads until it is opened."""

    def __init__(self):
        self.opened = threading.Event()

    def install(self):
        write = Folder._write
        Folder._write = lambda *args: (args[1].endswith(".safetensors") and self.opened.wait(), write(*args))


def steps_taking(seconds):
    """Replaces the policy's clock with one that each step moves on. Saves take no time on it."""
    clock = SimpleNamespace(now=0.0)

    def tick(trainer, *_):
        settle(trainer)
        clock.now += seconds

    callback = At(0, None, "unused")
    callback.on_train_batch_end = tick
    return callback, lambda: setattr(policy, "time", SimpleNamespace(monotonic=lambda: clock.now))


def test_by_steps_and_once_more_at_the_end(tmp_path):
    Script().launch(tmp_path, every_n_train_steps=5, keep_last=10).ok()
    assert steps(tmp_path) == [12, 10, 5]


@pytest.mark.parametrize("ranks", [1, 2])
def test_by_time(tmp_path, ranks):
    ticker, install = steps_taking(200)
    script = Script(train=lambda: loader(16 * ranks), ranks=ranks)
    script.launch(tmp_path, ticker, before=install, train_time_interval="15m", keep_last=10).ok()
    assert steps(tmp_path) == [12, 10, 5]


def test_automatic_cadence_saves_early_and_says_what_it_chose(tmp_path):
    ticker, install = steps_taking(25)
    run = Script().launch(tmp_path, ticker, before=install, every_n_train_steps=None, keep_last=10).ok()
    assert steps(tmp_path)[-1] == 3
    assert "Saving every" in run.output


def test_time_based_save_is_put_off_while_one_is_in_flight(tmp_path):
    gate = Gate()
    opener = At(12, lambda trainer: gate.opened.set())
    Script(val=None).launch(tmp_path, opener, before=gate.install, train_time_interval=1e-9, keep_last=20).ok()
    assert steps(tmp_path) == [12, 1]


def fail(trainer):
    raise RuntimeError("the user's bug")


def interrupt(trainer):
    raise KeyboardInterrupt  # As a script's own handler does.


@pytest.mark.parametrize("trouble", [fail, interrupt])
def test_upload_in_flight_finishes_after_an_error(tmp_path, trouble):
    gate = Gate()
    opener = At(0, lambda trainer: threading.Timer(0.2, gate.opened.set).start(), "on_exception")
    run = Script(val=None).launch(tmp_path, opener, At(4, trouble), before=gate.install, every_n_train_steps=3).wait()
    assert "batch 1.0" not in run
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize("trouble", [fail, interrupt])
def test_hung_upload_does_not_hold_the_exit(tmp_path, trouble, monkeypatch):
    set_limits(monkeypatch, UPLOAD_GRACE_SECONDS=0.1)
    run = Script(val=None).launch(tmp_path, At(4, trouble), before=Gate().install, every_n_train_steps=3).wait(30)
    assert "Leaving the upload in flight unfinished" in run.output
    assert steps(tmp_path) == []


def test_model_checkpoint_keeps_writing_ordinary_files(tmp_path):
    best = ModelCheckpoint(tmp_path / "best", monitor="val_loss")
    report = At(0, lambda trainer: note("best", best.best_model_path), "on_fit_end")
    run = Script(trainer={"enable_checkpointing": True}).launch(tmp_path, best, report).ok()
    assert "lightning_preempt" not in torch.load(run["best"])
    assert isinstance(Model.load_from_checkpoint(run["best"]), Model)
