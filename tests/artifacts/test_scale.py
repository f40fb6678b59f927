"""Requests, bytes and descriptors grow no faster than the synced files do."""

import os
import resource

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_preempt._store.chunks import ChunkStore, reader_of
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.store import Store
from tests.support.internals import Folder
from tests.support.training import At, Script, kill_at, loader, steps


def test_growing_log_is_sent_a_few_times_and_not_at_each_save(tmp_path, monkeypatch):
    sent, write = [], Folder._write
    monkeypatch.setattr(
        Folder, "_write", lambda self, path, chunks: (sent.append(sum(map(len, chunks))), write(self, path, chunks))
    )
    chunks, stored = ChunkStore(Store.open(str(tmp_path))), None
    with open(tmp_path / "log", "w+b") as log:
        for _ in range(200):
            log.seek(0, os.SEEK_END)
            log.write(os.urandom(1500))
            chunks.begin_round(Attempt(1, 1, "0" * 8), lambda: None)
            stored = chunks.put(reader_of(log), log.tell(), stored)
    assert (stored.size, len(sent)) == (300_000, 200)
    assert sum(sent) < 4 * stored.size
    assert len(stored.chunks) < 24
    chunks.fetch(stored, str(tmp_path / "back"), os.replace)
    assert (tmp_path / "back").read_bytes() == (tmp_path / "log").read_bytes()


def test_more_model_files_than_descriptors(tmp_path):
    def few_descriptors():
        used = len(os.listdir("/proc/self/fd"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (used + 90, used + 90))

    def launch(disk, *callbacks):
        script = Script(
            train=lambda: loader(600),
            val=None,
            callbacks=lambda: [ModelCheckpoint(disk, every_n_train_steps=1, save_top_k=-1, save_weights_only=True)],
            trainer={"max_epochs": 1, "enable_checkpointing": True},
        )
        return script.launch(tmp_path / "store", *callbacks, before=few_descriptors, every_n_train_steps=140)

    launch(tmp_path / "first", kill_at(142)).killed()
    assert launch(tmp_path / "second").ok()["start"] == 140
    assert len(os.listdir(tmp_path / "second")) == 150


def test_name_of_the_greatest_length_comes_back_and_is_set_aside(tmp_path):
    path = tmp_path / "out" / ("n" * 255)
    path.parent.mkdir()
    options = {"sync_dirs": path.parent}
    Script().launch(tmp_path / "store", At(2, lambda _: path.write_text("stored")), kill_at(5), **options).killed()
    path.write_text("local")
    assert Script().launch(tmp_path / "store", **options).ok()["start"] == 4
    assert path.read_text() == "stored"
    assert [each.read_text() for each in path.parent.iterdir() if each != path] == ["local"]
    assert steps(tmp_path / "store")[0] == 12
