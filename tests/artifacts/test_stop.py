"""A preemption's commit waits neither for the synced files nor for pruning."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support.internals import Folder, settle
from tests.support.processes import note
from tests.support.training import At, Model, Script, steps
from tests.support.waiting import wait_until


def launch(tmp_path, disk, *callbacks, monitor="score", **options):
    best = ModelCheckpoint(
        tmp_path / disk, "{step}", monitor, mode="max", save_top_k=2 if monitor else 1, every_n_train_steps=2
    )

    def note_best(trainer):
        named = {*best.best_k_models, best.best_model_path}
        note("best", [Path(best.best_model_path).name, sorted(Path(path).name for path in named)])
        note("on disk", sorted(os.listdir(best.dirpath)) if os.path.isdir(best.dirpath) else [])

    script = Script(Scored, val=None, trainer={"enable_checkpointing": True})
    callbacks = [best, At(0, note_best, "on_train_start"), *callbacks]
    return script.launch(tmp_path / "store", *callbacks, every_n_train_steps=5, **options)


class Scored(Model):
    def training_step(self, batch, batch_idx):
        self.log("score", float(self.global_step))
        return self.loss(batch)


def hold(method, is_held, until):
    original = getattr(Folder, method)

    def held(self, path, *arguments):
        if is_held(path):
            until()
        return original(self, path, *arguments)

    setattr(Folder, method, held)


def stop_with_files_held(until):
    """ModelCheckpoint writes step 8 after this."""

    def stop(trainer):
        settle(trainer)
        hold("_write", lambda path: "/_files/" in path, until)
        os.kill(os.getpid(), signal.SIGTERM)

    return At(8, stop)


@pytest.mark.parametrize(("monitor", "names"), [("score", ["step=2.ckpt", "step=4.ckpt"]), (None, ["step=4.ckpt"])])
def test_without_time_for_the_files_the_best_are_those_that_exist(tmp_path, monitor, names):
    stop = stop_with_files_held(threading.Event().wait)
    launch(tmp_path, "first", stop, monitor=monitor, grace_period="3s").ends_with(143)
    assert steps(tmp_path / "store")[0] == 8
    shutil.rmtree(tmp_path / "first")
    resumed = launch(tmp_path, "second", monitor=monitor).ok()
    assert (resumed["start"], resumed["best"], resumed["on disk"]) == (8, ["step=4.ckpt", names], names)
    assert f"not in the store: {'step=6.ckpt, ' if monitor else ''}step=8.ckpt. " in resumed.output
    assert sorted(os.listdir(tmp_path / "second")) == ["step=10.ckpt", "step=12.ckpt"][-len(names) :]


def test_older_file_of_the_same_name_does_not_pass_for_the_best(tmp_path):
    def run(*callbacks, **options):
        best = ModelCheckpoint(tmp_path / "disk", "best", "score", mode="max", every_n_train_steps=4)
        script = Script(Scored, val=None, trainer={"enable_checkpointing": True, "max_steps": 9})
        return script.launch(tmp_path / "store", best, *callbacks, every_n_train_steps=5, **options)

    run(stop_with_files_held(threading.Event().wait), grace_period="2s").ends_with(143)
    shutil.rmtree(tmp_path / "disk")
    resumed = run().ok()
    assert (resumed["start"], "not in the store: best.ckpt. " in resumed.output) == (8, True)


def test_files_that_the_disk_has_kept_are_not_forgotten(tmp_path):
    launch(tmp_path, "disk", stop_with_files_held(threading.Event().wait), grace_period="3s").ends_with(143)
    resumed = launch(tmp_path, "disk").ok()
    assert resumed["best"] == ["step=8.ckpt", ["step=6.ckpt", "step=8.ckpt"]]
    assert resumed["on disk"] == ["step=6.ckpt", "step=8.ckpt"]
    assert "ModelCheckpoint" not in resumed.output


def test_file_that_only_the_disk_has_is_stored_while_others_are_arriving(tmp_path):
    def run(*callbacks, **options):
        best = ModelCheckpoint(tmp_path / "disk", "{step}", "score", mode="max", save_top_k=2, every_n_train_steps=4)
        script = Script(Scored, val=None, trainer={"enable_checkpointing": True, "max_steps": 9})
        return script.launch(tmp_path / "store", best, *callbacks, every_n_train_steps=5, **options)

    run(stop_with_files_held(threading.Event().wait), grace_period="2s").ends_with(143)
    assert run().ok()["start"] == 8
    shutil.rmtree(tmp_path / "disk")
    run().ok()
    assert sorted(os.listdir(tmp_path / "disk")) == ["step=4.ckpt", "step=8.ckpt"]


def test_files_follow_the_commit_if_time_is_left(tmp_path):
    stop = stop_with_files_held(lambda: wait_until(lambda: steps(tmp_path / "store")[0] == 8))
    launch(tmp_path, "first", stop).ends_with(143)
    shutil.rmtree(tmp_path / "first")
    assert launch(tmp_path, "second").ok()["best"] == ["step=8.ckpt", ["step=6.ckpt", "step=8.ckpt"]]


def test_pruning_that_hangs_costs_no_step(tmp_path):
    hang = At(2, lambda _: hold("delete", lambda path: "/_checkpoints/" in path, threading.Event().wait))
    stop = At(7, lambda trainer: (wait_until(lambda: 6 in steps(tmp_path)), os.kill(os.getpid(), signal.SIGTERM)))
    Script().launch(tmp_path, hang, stop, every_n_train_steps=3, keep_last=1).ends_with(143)
    assert steps(tmp_path)[0] == 7


def test_slow_listing_at_the_start_costs_no_kept_checkpoint_its_fingerprints(tmp_path):
    def before():
        def list_late(self, path, *rest):
            if path.endswith("_fingerprints"):
                wait_until(lambda: list(tmp_path.rglob("*-step1-rank0-step.json")))
            return list_folder(self, path, *rest)

        list_folder, Folder.list = Folder.list, list_late

    Script(val=None, trainer={"max_steps": 4}).launch(tmp_path, keep_last=9, before=before).ok()
    assert len(list(tmp_path.rglob("*-step1-rank0-*.json"))) == 2
