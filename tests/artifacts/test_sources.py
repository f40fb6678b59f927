"""The rest of the run comes back, on an empty machine and on the same one."""

import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_preempt import PreemptCheckpoint, ShardedCheckpointIO
from tests.support.damage import flip, folders
from tests.support.internals import Folder
from tests.support.processes import Launch, kill_job, note
from tests.support.training import JOB, At, Model, Script, kill_at, loader


def train_then_test(store, disk, *callbacks, ranks=1, plugin=False, between=lambda: None, **options):
    def main():
        L.seed_everything(0)
        best = ModelCheckpoint(monitor="val_loss", mode="max", save_top_k=2, save_last=True)
        ours = [PreemptCheckpoint(store, job_id=JOB, every_n_train_steps=1, **options)] if store else []
        settings = {"logger": CSVLogger(disk), "enable_checkpointing": True, "max_epochs": 5}
        script = Script(ranks=ranks, trainer={**settings, "plugins": [ShardedCheckpointIO()] * plugin})
        trainer, model = script.make_trainer(best, *callbacks, *ours), Model()
        trainer.fit(model, **script.data())
        between()
        note("files", sorted(os.listdir(best.dirpath)))
        note("top", {Path(path).name: float(score) for path, score in best.best_k_models.items()})
        note("best", trainer.test(model, loader(shuffle=False), ckpt_path="best"))

    return Launch(main, ranks)


@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.parametrize(
    "case", [pytest.param("mid-run", marks=pytest.mark.core), "before test", "two ranks", "plugin"]
)
def test_best_models_come_back(tmp_path, is_empty, case):
    store, disk = tmp_path / "store", tmp_path / "disk"
    options = {"ranks": 2 if case == "two ranks" else 1, "plugin": case == "plugin"}
    reference = train_then_test(None, tmp_path / "calm", **options).ok()
    if case == "before test":
        train_then_test(store, disk, between=kill_job).killed()
    else:
        train_then_test(store, disk, kill_at(18 // options["ranks"] + 1), **options).killed()
    if is_empty:
        shutil.rmtree(disk)
    run = train_then_test(store, disk, **options).ok()
    assert "Resuming" in run.output
    assert "dirpath has changed" not in run.output
    assert [run[key] for key in ("files", "top", "best")] == [reference[key] for key in ("files", "top", "best")]


def test_each_version_is_uploaded_once_and_goes_with_its_last_checkpoint(tmp_path, monkeypatch):
    write = Folder._write
    monkeypatch.setattr(Folder, "_write", lambda self, path, data: (note("put", path), write(self, path, data))[1])
    runs = [
        train_then_test(tmp_path, tmp_path / "a", kill_at(10)).killed(),
        train_then_test(tmp_path, tmp_path / "b", keep_last=1).ok(),
    ]
    digests = [path[-32:] for run in runs for key, path in run.events() if key == "put" and "_files" in path]
    assert len(digests) == len(set(digests)) > 5
    (folder,) = folders(tmp_path)
    synced = json.loads((folder / "manifest.json").read_text())["manifest"]["synced"]
    files = [file for held in synced.values() for file in held.values()]
    assert len(files) == len(["top 1", "top 2", "last", "metrics.csv"])
    assert set(os.listdir(tmp_path / JOB / "_files")) == {chunk for file in files for chunk in file[1]}


def test_restore_keeps_another_runs_model_and_bounds_what_it_sets_aside(tmp_path):
    folder = tmp_path / "models"
    script = Script(callbacks=lambda: [ModelCheckpoint(folder, "best")], trainer={"enable_checkpointing": True})
    script.launch(tmp_path / "store", kill_at(6)).killed()
    stored = (folder / "best.ckpt").read_bytes()
    for text in ("first", "second", "third"):
        (folder / "best.ckpt").write_text(text)
        need = At(0, lambda _: os.stat(folder / "best.ckpt"))
        assert "has been moved to" in script.launch(tmp_path / "store", need, kill_at(6)).killed().output
    assert (folder / "best.ckpt").read_bytes() == stored
    assert [path.read_text() for path in sorted(folder.glob("*before-resume*"))] == ["first", "third"]


def test_sync_artifacts_off(tmp_path):
    train_then_test(tmp_path, tmp_path / "disk", sync_artifacts=False).ok()
    assert not (tmp_path / JOB / "_files").exists()


def history(folder):
    with open(folder / "metrics.csv") as file:
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    curves = [sorted((event.step, event.value) for event in events.Scalars(tag)) for tag in ("loss_step", "val_loss")]
    return [row for row in rows if "preempt/stall_seconds" not in row], curves


@pytest.mark.parametrize(
    "machine", [pytest.param("empty", marks=pytest.mark.core), "same", "same, with a pinned version"]
)
def test_loggers_show_one_history(tmp_path, machine):
    def script(disk):
        def loggers():
            version = "pinned" if "pinned" in machine else CSVLogger(disk).version
            return {
                "logger": [kind(disk, version=version) for kind in (CSVLogger, TensorBoardLogger)],
                "log_every_n_steps": 1,
            }

        return Script(trainer=loggers)

    store, disk = tmp_path / "store", tmp_path / "disk"
    script(tmp_path / "calm").launch().ok()
    for step in (1, 5, 6, 11):
        script(disk).launch(store, kill_at(step), every_n_train_steps=2).killed()
        if machine == "empty":
            shutil.rmtree(disk)
    flip(folders(store)[0] / "manifest.json")
    assert script(disk).launch(store).ok()["start"] == 8
    newest = max((disk / "lightning_logs").iterdir())
    assert history(newest) == history(next((tmp_path / "calm/lightning_logs").iterdir()))
    ours = {"preempt/stall_seconds", "preempt/durable_seconds", "preempt/checkpoint_age_seconds"}
    assert ours <= set(EventAccumulator(str(newest)).Reload().Tags()["scalars"])


@pytest.fixture
def outputs(tmp_path, monkeypatch):
    """A job with a checkpoint at step 4 that holds outputs/log.txt and outputs/deep/a b.txt."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "outputs"

    def write(trainer):
        (folder / "deep").mkdir(parents=True)
        (folder / "log.txt").write_text("stored")
        (folder / "deep/a b.txt").write_text("")
        (folder / "link").symlink_to("/etc/hostname")

    Script().launch("store", At(2, write), kill_at(5), sync_dirs=["outputs/"]).killed()
    return folder


def resume():
    run = Script().launch("store", sync_dirs="./outputs").ok()
    assert run["start"] == 4
    return run


def tree(folder):
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in folder.rglob("*")
        if path.is_file() and not path.is_symlink()
    }


def test_named_folder_comes_back(outputs):
    shutil.rmtree(outputs)
    resume()
    assert tree(outputs) == {"log.txt": "stored", "deep/a b.txt": ""}
    assert not (outputs / "link").exists()


def test_restore_destroys_no_local_file(outputs):
    (outputs / "log.txt").write_text("newer")
    (outputs / "mine").write_text("mine")
    resume()
    assert tree(outputs) == {"log.txt": "stored", "log.txt.before-resume": "newer", "mine": "mine", "deep/a b.txt": ""}


def test_log_that_is_open_during_the_restore_goes_on(outputs):
    shutil.rmtree(outputs)
    outputs.mkdir()
    with open(outputs / "log.txt", "a", buffering=1) as log:
        Script().launch("store", At(6, lambda _: print(", then more", file=log)), sync_dirs="outputs").ok()
    assert (outputs / "log.txt").read_text() == "stored, then more\n"


def test_folder_comes_back_at_another_path(outputs, tmp_path):
    Script().launch("store", sync_dirs=tmp_path / "scratch/outputs").ok()
    assert tree(tmp_path / "scratch/outputs") == {"log.txt": "stored", "deep/a b.txt": ""}


def test_folder_that_one_attempt_does_not_sync_stays_stored(outputs):
    shutil.rmtree(outputs)
    run = Script().launch("store", kill_at(10), sync_dirs="other", keep_last=1).killed()
    assert "Not restoring 2 files of folder:outputs" in run.output
    assert Script().launch("store", sync_dirs="outputs").ok()["start"] == 9
    assert tree(outputs) == {"log.txt": "stored", "deep/a b.txt": ""}


def test_loggers_within_a_named_folder(tmp_path):
    def script(disk):
        def settings():
            loggers = [kind(disk, version=CSVLogger(disk).version) for kind in (CSVLogger, TensorBoardLogger)]
            return {"logger": loggers, "log_every_n_steps": 1, "enable_checkpointing": True}

        return Script(trainer=settings)

    store, disk = tmp_path / "store", tmp_path / "disk"
    script(tmp_path / "calm").launch().ok()
    sample = At(1, lambda trainer: Path(trainer.log_dir, "sample.png").write_text("picture"))
    script(disk).launch(store, sample, kill_at(6), sync_dirs=disk).killed()
    script(disk).launch(store, kill_at(10), sync_dirs=disk).killed()
    shutil.rmtree(disk)
    assert script(disk).launch(store, sync_dirs=disk).ok()["start"] == 9
    assert history(disk / "lightning_logs/version_0") == history(tmp_path / "calm/lightning_logs/version_0")
    assert (disk / "lightning_logs/version_0/sample.png").read_text() == "picture"


def test_restore_follows_no_link_out_of_the_folder(outputs, tmp_path):
    shutil.rmtree(outputs / "deep")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "target").write_text("untouched")
    (outputs / "deep").symlink_to(elsewhere)
    (outputs / "log.txt").unlink()
    (outputs / "log.txt").symlink_to(elsewhere / "target")
    assert "a link leads out of" in resume().output
    assert tree(elsewhere) == {"target": "untouched"}


def test_damaged_file_is_named_and_training_goes_on(outputs, tmp_path):
    shutil.rmtree(outputs)
    flip(next((tmp_path / "store" / JOB / "_files").iterdir()))
    assert f"Cannot restore {outputs}/log.txt" in resume().output
    assert tree(outputs) == {"deep/a b.txt": ""}


def test_folder_over_the_limit_loses_its_largest_files_and_never_holds_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_preempt._artifacts.folders.MAX_FOLDER_BYTES", 100)
    (tmp_path / "small").write_text("s")
    (tmp_path / "large").write_text("l" * 100)
    run = Script().launch(tmp_path / "store", sync_dirs=[tmp_path]).ok()
    assert run.output.count("Left out: the largest 1 file") == 1
    assert [path.read_text() for path in (tmp_path / "store" / JOB / "_files").iterdir()] == ["s"]


def test_earlier_run_in_a_synced_folder_makes_way_for_the_logger(tmp_path):
    def files(version):
        folder = disk / "lightning_logs" / version
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    disk = tmp_path / "disk"
    settings = {"logger": True, "enable_checkpointing": True, "default_root_dir": disk}
    script = Script(callbacks=lambda: [ModelCheckpoint(save_last=True)], trainer=settings)
    replace(script, seed=4).launch().ok()
    earlier = files("version_0")
    for stop in (kill_at(3), kill_at(7)):
        script.launch(tmp_path / "store", stop, sync_dirs=[disk]).killed()
        shutil.rmtree(disk)
    assert script.launch(tmp_path / "store", sync_dirs=[disk]).ok()["start"] == 6
    assert files("version_0.before-resume") == earlier
    assert sorted(os.listdir(disk / "lightning_logs/version_0/checkpoints")) == ["epoch=2-step=12.ckpt", "last.ckpt"]
