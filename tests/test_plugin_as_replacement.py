"""The plugin leaves what Lightning's own would, for each setting of ModelCheckpoint."""

import os
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_preempt import CheckpointNotFoundError, ShardedCheckpointIO
from tests.support.commands import Command
from tests.support.operations import before_each_operation
from tests.support.processes import Launch, kill_job, note
from tests.support.training import Model, Script, loader

BEST = {"monitor": "val_loss"}
SETTINGS = {
    "default": [{}],
    "all": [{"save_top_k": -1}],
    "only last": [{"save_top_k": 0, "save_last": True}],
    "best and last": [{**BEST, "save_top_k": 2, "save_last": True}],
    "link": [{**BEST, "mode": "max", "save_last": "link"}],
    "link to each": [{"save_last": "link", "every_n_train_steps": 3}],
    "one name": [{**BEST, "filename": "best", "save_top_k": 3}],
    "one name, replaced": [{"filename": "best", "enable_version_counter": False, "save_last": True}],
    "folders": [{"filename": "{epoch}/model", "save_top_k": -1, "every_n_epochs": 2}],
    "weights": [{"save_weights_only": True}],
    "two in a folder": [{**BEST, "mode": "max"}, {}],
    "two with last": [{**BEST, "mode": "max", "save_last": True}, {"save_last": True, "every_n_train_steps": 5}],
}


def fit(folder, settings, *, plugin, epochs=3, ckpt_path=None):
    L.seed_everything(0, verbose=False)
    callbacks = [ModelCheckpoint(folder, **each) for each in settings]
    script = Script(trainer={"enable_checkpointing": True, "max_epochs": epochs})
    trainer = script.make_trainer(*callbacks, plugins=[ShardedCheckpointIO()] * plugin)
    trainer.fit(Model(), **script.data(), ckpt_path=ckpt_path)
    return callbacks


def left_in(folder):
    found = Path(folder).rglob("*.ckpt*")
    return {
        str(path.relative_to(folder)): [
            ShardedCheckpointIO().load_checkpoint(path)["global_step"],
            os.readlink(path) if path.is_symlink() else None,
        ]
        for path in found
    }


@pytest.mark.parametrize("name", SETTINGS)
def test_same_files_are_left(tmp_path, name):
    def main():
        for plugin in (False, True):
            folder = tmp_path / str(plugin)
            callbacks = fit(folder, SETTINGS[name], plugin=plugin)
            best = [each.best_model_path and os.path.relpath(each.best_model_path, folder) for each in callbacks]
            note(str(plugin), [left_in(folder), best])

    run = Launch(main).ok()
    assert run["True"] == run["False"]
    assert run["True"][0]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_plugin_takes_over_from_ordinary_files(tmp_path, save_last):
    def main():
        for plugin in (False, True):
            fit(tmp_path / str(plugin), [{"save_last": save_last}], plugin=False, epochs=1)
            fit(tmp_path / str(plugin), [{"save_last": save_last}], plugin=plugin, ckpt_path="last")
            note(str(plugin), left_in(tmp_path / str(plugin)))

    run = Launch(main).ok()
    assert run["start"] == 4
    assert run["True"] == run["False"]


@pytest.mark.parametrize("operation", range(12, 60, 6))
def test_kill_in_a_save_never_loses_the_link(tmp_path, operation):
    settings = [{"save_last": "link"}]

    def killed():
        fit(tmp_path, settings, plugin=True, epochs=1)
        with before_each_operation(lambda number, tear: number == operation and (tear(), kill_job())):
            fit(tmp_path, settings, plugin=True, epochs=6, ckpt_path="last")

    Launch(killed).killed()
    assert Launch(lambda: fit(tmp_path, settings, plugin=True, epochs=7, ckpt_path="last")).ok()["start"] >= 4
    assert ShardedCheckpointIO().load_checkpoint(tmp_path / "epoch=6-step=28.ckpt")["global_step"] == 28


def test_save_to_a_link_leaves_its_target(tmp_path):
    io = ShardedCheckpointIO()
    io.save_checkpoint({"x": torch.ones(1)}, tmp_path / "best.ckpt")
    io.wait()
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    io.save_checkpoint({"x": torch.zeros(1)}, tmp_path / "last.ckpt")
    assert [io.load_checkpoint(tmp_path / name)["x"].item() for name in ("best.ckpt", "last.ckpt")] == [1, 0]
    assert sorted(os.listdir(tmp_path)) == ["best.ckpt", "last.ckpt"]


def test_last_save_that_fails_unseen_fails_the_process(tmp_path):
    (tmp_path / "file").touch()
    code = "import lightning_preempt as p; p.ShardedCheckpointIO().save_checkpoint({}, 'file/last.ckpt')"
    assert "The last save failed" in Command("-c", code, cwd=tmp_path).ends_with(1).output


def test_folder_of_jobs_as_ckpt_path_names_the_job_to_type(tmp_path):
    Script().launch(tmp_path / "runs").ok()
    Script().launch(tmp_path / "other", ckpt_path=tmp_path / "runs").refused(f"such as '{tmp_path}/runs/job'")
    trainer = Script().make_trainer(plugins=[ShardedCheckpointIO()])
    with pytest.raises(CheckpointNotFoundError, match=f"such as '{tmp_path}/runs/job'"):
        trainer.test(Model(), loader(), ckpt_path=tmp_path / "runs")
