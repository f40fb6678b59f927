"""ShardedCheckpointIO as a Trainer's plugin."""

import gc

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lightning_preempt import ShardedCheckpointIO
from tests.support.processes import note
from tests.support.training import At, Script, steps


@pytest.mark.parametrize("kind", ["folder", "azure", "s3"])
def test_plugin_under_model_checkpoint(kind, open_place, monkeypatch):
    place = open_place(kind)
    for protocol in ("az", "abfs") if kind == "azure" else ("s3",):  # ModelCheckpoint has no storage_options.
        monkeypatch.setitem(fsspec.config.conf, protocol, place.options)

    def launch(epochs):
        script = Script(
            callbacks=lambda: [
                ModelCheckpoint(place.url, "{epoch}", monitor="step", mode="max", save_top_k=2, save_last=True)
            ],
            trainer=lambda: {"plugins": [ShardedCheckpointIO()], "enable_checkpointing": True, "max_epochs": epochs},
        )
        return script.launch(ckpt_path="last").ok()

    launch(3)
    assert launch(4)["start"] == 12
    names = ["epoch=0", "epoch=1", "epoch=2", "epoch=3", "last", "last-v1"]
    assert [steps(place.url, f"{name}.ckpt", place.options) for name in names] == [[], [], [12], [16], [16], []]


def test_plugin_with_last_as_a_link(tmp_path):
    def script(epochs):
        return Script(
            callbacks=lambda: [ModelCheckpoint(tmp_path / "new", save_last="link")],
            trainer=lambda: {"plugins": [ShardedCheckpointIO()], "enable_checkpointing": True, "max_epochs": epochs},
        )

    script(2).launch().ok()
    assert script(3).launch(ckpt_path="last").ok()["start"] == 8


def test_last_is_not_a_save_that_never_finished(tmp_path):
    script = Script(
        callbacks=lambda: [ModelCheckpoint(tmp_path, save_last=True)],
        trainer=lambda: {"plugins": [ShardedCheckpointIO()], "enable_checkpointing": True},
    )
    script.launch().ok()
    next(tmp_path.glob("last.ckpt/**/COMMITTED")).unlink()
    assert "start" not in dict(script.launch(ckpt_path="last").ok().events())  # As in a copy without empty files.
    next(tmp_path.glob("last.ckpt/**/manifest.json")).unlink()
    assert script.launch(ckpt_path="last").ok()["start"] == 0


def test_callback_saves_and_loads_through_the_plugins_pipeline(tmp_path, monkeypatch):
    for name in ("copy", "upload", "load_newest"):
        method = getattr(ShardedCheckpointIO, name)
        monkeypatch.setattr(
            ShardedCheckpointIO,
            name,
            lambda *a, name=name, method=method, **k: (note(f"io {name}"), method(*a, **k))[1],
        )
    run = Script(val=None).launch(tmp_path, every_n_train_steps=99).ok()
    assert [key for key, _ in run.events() if key.startswith("io ")] == ["io load_newest", "io copy", "io upload"]


def is_patched():
    gc.collect()
    return "lightning_preempt" in _CheckpointConnector._parse_ckpt_path.__module__


def test_lookup_of_last_is_patched_only_while_a_plugin_lives(tmp_path):
    assert not is_patched()
    first, second = ShardedCheckpointIO(), ShardedCheckpointIO()
    del first
    assert is_patched()
    del second
    assert not is_patched()
    assert not Script().launch(tmp_path, At(1, lambda _: note("patched", is_patched()))).ok()["patched"]
