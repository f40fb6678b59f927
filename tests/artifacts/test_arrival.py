"""ModelCheckpoint's files come back behind the training, and whatever needs one waits for it."""

import builtins
import glob
import os
import pickle
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_preempt._artifacts import arrival
from lightning_preempt._artifacts.gate import hold_access
from tests.support.damage import flip
from tests.support.internals import Folder, settle
from tests.support.processes import Launch, note
from tests.support.training import JOB, At, Model, Script, kill_at, steps


class Scored(Model):
    def training_step(self, batch, batch_idx):
        self.log("score", -float(self.global_step))
        return self.loss(batch)


def script(disk, ranks=1):
    """It keeps steps 4 and 8 for good, and decides again at step 12."""

    def best():
        return [ModelCheckpoint(disk, "{step}", "score", mode="max", save_top_k=2, every_n_train_steps=4)]

    settings = {"enable_checkpointing": True, "max_epochs": -1, "max_steps": 16}
    return Script(Scored, val=None, callbacks=best, trainer=settings, ranks=ranks)


def preempt(folder, ranks=1):
    script(folder / "disk", ranks).launch(folder / "store", kill_at(9)).killed()
    shutil.move(folder / "disk", folder / "lost")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    preempt(folder := tmp_path_factory.mktemp("stored"))
    return folder


@pytest.fixture
def resume(stored, tmp_path):
    shutil.copytree(stored / "store", tmp_path / "store")
    return lambda *callbacks, **options: script(tmp_path / "disk").launch(tmp_path / "store", *callbacks, **options)


def before_each_chunk(action):
    get = Folder.get
    Folder.get = lambda self, path, *rest: ("/_files/" in path and action(), get(self, path, *rest))[1]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.core
def test_none_is_read_before_the_first_step_and_all_are_there_after_fit(resume, stored, tmp_path):
    run = resume(before=lambda: before_each_chunk(lambda: note("chunk"))).ok()
    order = [key for key, _ in run.events()]
    assert order[:2] == ["start", "batch 2.0"]
    assert (run["start"], order.count("chunk")) == (8, 2)
    assert files(tmp_path / "disk") == files(stored / "lost")


def test_saves_go_on_meanwhile_and_keep_the_files_in_the_store(resume, stored, tmp_path):
    stop = At(11, lambda trainer: (settle(trainer), os.kill(os.getpid(), signal.SIGTERM)))
    resume(stop, keep_last=1, before=lambda: before_each_chunk(threading.Event().wait)).ends_with(143)
    assert steps(tmp_path / "store")[0] == 11
    shutil.rmtree(tmp_path / "disk")
    assert resume().ok()["start"] == 11
    assert files(tmp_path / "disk") == files(stored / "lost")


@pytest.mark.parametrize("folder", [None, "disk/logs/version_0"])
def test_save_does_not_wait_for_those_in_tensorboards_folder(tmp_path, monkeypatch, folder):
    def launch(*callbacks, **options):
        def best():
            return [ModelCheckpoint(folder, monitor="score", mode="max", every_n_train_steps=4)]

        def trainer():
            return {"enable_checkpointing": True, "logger": TensorBoardLogger("disk", "logs", 0)}

        return Script(Scored, val=None, callbacks=best, trainer=trainer).launch("store", *callbacks, **options)

    def hold_arrival():
        arrival.Arrival._advance = lambda *_: threading.Event().wait()

    monkeypatch.chdir(tmp_path)
    launch(kill_at(6)).killed()
    shutil.rmtree("disk")
    stop = At(7, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    launch(stop, before=hold_arrival, every_n_train_steps=100, grace_period="20s").ends_with(143)
    assert steps("store")[0] == 7


NEEDS = {
    "load": lambda best: torch.load(best)["global_step"] == 4,
    "exists": os.path.exists,
    "glob": lambda best: len(glob.glob(f"{os.path.dirname(best)}/*.ckpt")) == 2,
}


@pytest.mark.parametrize("need", [pytest.param("load", marks=pytest.mark.core), "exists", "glob"])
def test_start_hook_that_needs_one_waits(resume, need):
    look = At(
        0, lambda trainer: note("found", NEEDS[need](trainer.checkpoint_callback.best_model_path)), "on_fit_start"
    )
    assert resume(look).ok()["found"]


def test_another_rank_that_needs_one_waits(tmp_path):
    preempt(tmp_path, ranks=2)
    best = tmp_path / "disk/step=4.ckpt"
    look = At(0, lambda _: note("step", torch.load(best)["global_step"]), "on_train_start", rank=1)
    assert dict(script(tmp_path / "disk", 2).launch(tmp_path / "store", look).ok().events(1))["step"] == 4


def test_damaged_best_gives_way_to_the_next(resume, stored, tmp_path):
    best = (stored / "lost/step=4.ckpt").read_bytes()
    flip(next(path for path in (tmp_path / "store" / JOB / "_files").iterdir() if path.read_bytes() == best))
    run = resume(At(0, lambda trainer: note("best", trainer.checkpoint_callback.best_model_path), "on_fit_end")).ok()
    assert "Cannot restore" in run.output
    assert Path(run["best"]).name == "step=8.ckpt"
    assert sorted(files(tmp_path / "disk")) == ["step=12.ckpt", "step=8.ckpt"]


def test_script_that_catches_an_error_finds_its_best_model(resume, stored, tmp_path):
    def main():
        plain = builtins.open
        with pytest.raises(ZeroDivisionError):
            script(tmp_path / "disk").main(tmp_path / "store", At(0, lambda _: 1 / 0))
        assert builtins.open is plain

    Launch(main).ok()
    assert files(tmp_path / "disk") == files(stored / "lost")


def test_folder_that_is_relative(tmp_path, monkeypatch):
    def launch(*callbacks):
        def best():
            return [ModelCheckpoint(monitor="score", mode="max", save_last=True, every_n_train_steps=4)]

        settings = {"enable_checkpointing": True, "default_root_dir": "disk"}
        return Script(Scored, val=None, callbacks=best, trainer=settings).launch("store", *callbacks)

    monkeypatch.chdir(tmp_path)
    launch(kill_at(7)).killed()
    shutil.rmtree("disk")
    assert launch().ok()["start"] == 6
    assert sorted(os.listdir("disk/checkpoints")) == ["epoch=0-step=4.ckpt", "last.ckpt"]


@pytest.mark.server
def test_script_that_uploads_one_through_fsspec_waits(start_server, tmp_path):
    def publish(trainer):
        bucket = fsspec.filesystem("s3", **place.options)
        bucket.put(str(tmp_path / "disk"), f"{place.url}/published", recursive=True)
        note("published", len(bucket.find(f"{place.url}/published")))

    place = start_server("s3").place(tmp_path.name)
    launch = partial(script(tmp_path / "disk").launch, place.url, storage_options=place.options, every_n_train_steps=4)
    launch(kill_at(9)).killed()
    shutil.rmtree(tmp_path / "disk")
    assert launch(At(0, publish, "on_train_start")).ok()["published"] == 2


USES = {
    "Path.exists": lambda best: best.exists(),
    "Path.read_bytes": lambda best: best.read_bytes(),
    "Path.glob": lambda best: list(best.parent.glob("*.ckpt")),
    "Path.rglob": lambda best: list(best.parent.parent.rglob("*.ckpt")),
    "Path.iterdir": lambda best: list(best.parent.iterdir()),
    "Path.unlink": lambda best: best.unlink() is None,
    "os.access": lambda best: os.access(best, os.R_OK),
    "os.link": lambda best: os.link(best, best.with_name("other")) is None,
    "os.replace": lambda best: os.replace(src=best, dst=best.with_name("other")) is None,
}


@pytest.mark.core
@pytest.mark.parametrize("use", USES)
def test_each_use_of_a_file_waits_for_it(tmp_path, use):
    def arrive():
        gate.close()
        best.write_text("weights")

    best = tmp_path / "models/best.ckpt"
    best.parent.mkdir()
    with hold_access([best.name], [str(best.parent)], arrive) as gate:
        assert USES[use](best)


def test_gate_changes_nothing_else(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/link").symlink_to("nowhere")
    waits = []
    with hold_access(["best.ckpt"], ["models"], lambda: waits.append(1)):
        holder = type("Holder", (), {"opener": open})()
        holder.opener(tmp_path / "other", "w").close()
        shutil.copytree(tmp_path / "source", tmp_path / "copy", symlinks=True)
        pickled = pickle.dumps(open)
        assert not waits
        assert not os.path.exists(os.fsencode(tmp_path / "best.ckpt/shard"))
    holder.opener(tmp_path / "best.ckpt", "w").close()
    assert waits == [1]
    assert pickle.loads(pickled) is open
