"""Files in `sync_dirs` come back as of the checkpoint or later, whatever the script does to them."""

import os
import shutil
import stat
import threading

import numpy as np
import pytest

from lightning_preempt._artifacts import reading, uploader
from lightning_preempt._artifacts.folders import UserFolder
from lightning_preempt._store import chunks
from lightning_preempt._store.backends import Folder
from lightning_preempt._store.names import Attempt
from lightning_preempt._store.store import Store
from tests.support.attempts import start_attempt
from tests.support.damage import contents, truncate
from tests.support.training import JOB, Script, kill_at


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def sync(tmp_path, out):
    """Each call is one save's upload, and returns what it stored."""
    store = chunks.ChunkStore(Store.open(str(tmp_path / "job")))
    files = uploader.ArtifactUploader(store, {"out": UserFolder("out", str(out), (), (), is_for_bucket=False)})

    def sync():
        files.note_commit(synced := files.capture().upload(Attempt(1, 1, "0" * 8), lambda: None, lambda: False))
        return {name: b"".join(map(store.read_chunk, file.chunks)) for name, file in synced["out"].items()}

    return sync


def during_each_upload(monkeypatch, action):
    write = Folder._write
    monkeypatch.setattr(Folder, "_write", lambda *arguments: (action(), write(*arguments)))


@pytest.mark.parametrize("chunk_bytes", [4, 1 << 20])
def test_log_that_grows_during_every_upload(out, sync, monkeypatch, chunk_bytes, caplog):
    for module in (chunks, reading):
        monkeypatch.setattr(module, "CHUNK_BYTES", chunk_bytes)
    with open(out / "log", "ab", buffering=0) as log:
        during_each_upload(monkeypatch, lambda: log.write(b"more"))
        for step in range(3):
            log.write(b"step %d" % step)
            assert (out / "log").read_bytes() == sync()["log"]
    assert caplog.text == ""


def test_file_that_is_rewritten_during_every_upload_is_whole_and_not_stale(out, sync, monkeypatch, caplog):
    during_each_upload(monkeypatch, lambda: (out / "status").write_text("later"))
    for step in range(3):
        (out / "status").write_text(f"step {step}")
        assert sync()["status"] == b"step %d" % step
    assert caplog.text == ""


def test_rewrite_that_has_just_emptied_the_file_is_waited_for(out, sync, monkeypatch):
    (out / "best").write_text("old")
    sync()
    (out / "best").write_text("")
    monkeypatch.setattr(reading, "_QUIET_SECONDS", 0.1)
    threading.Timer(0.05, (out / "best").write_text, ["new"]).start()
    assert sync()["best"] == b"new"


def test_large_file_that_changes_while_it_is_read_gets_one_warning(out, sync, monkeypatch, caplog):
    for module in (chunks, reading):
        monkeypatch.setattr(module, "CHUNK_BYTES", 4)
    during_each_upload(monkeypatch, lambda: os.pwrite(os.open(out / "table", os.O_WRONLY), os.urandom(8), 0))
    for _ in range(2):
        (out / "table").write_bytes(os.urandom(8))
        assert len(sync()["table"]) == 8
    assert caplog.text.count("may be incomplete or mix two moments") == 1


def test_memory_mapped_file_whose_time_stands_still(out, sync):
    table = np.memmap(out / "table", np.uint8, "w+", shape=4)
    for step in range(3):
        table.fill(step)
        os.utime(out / "table", (1e9, 1e9))
        assert sync()["table"] == bytes([step]) * 4
    table.fill(9)
    os.utime(out / "table", (1e9, 1e9))
    del table
    assert sync()["table"] == bytes([9]) * 4


def test_file_that_has_not_changed_is_not_read_again(out, sync, monkeypatch):
    (out / "old").write_text("old")
    os.utime(out / "old", (1e9, 1e9))
    sync()
    monkeypatch.setattr(uploader, "open_between_writes", None)
    assert sync() == {"old": b"old"}


@pytest.mark.parametrize("harm", [os.unlink, truncate])
def test_copy_that_the_store_has_lost_is_stored_again(tmp_path, out, sync, harm):
    (out / "vocabulary").write_text("words")
    os.utime(out / "vocabulary", (1e9, 1e9))
    sync()
    harm(next((tmp_path / "job/_files").iterdir()))
    assert sync() == {"vocabulary": b"words"}


def test_modes_come_back(tmp_path, out):
    modes = {"run.sh": 0o755, "private": 0o600, "frozen": 0o444, "shared": 0o666}
    for name, mode in modes.items():
        (out / name).write_text(name)
        (out / name).chmod(mode)
    Script().launch(tmp_path / "store", kill_at(2), sync_dirs=out).killed()
    shutil.rmtree(out)
    assert Script().launch(tmp_path / "store", kill_at(2), sync_dirs=out).killed()["start"] == 1
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == modes


@pytest.mark.parametrize("dirpath", ["link/store", "out", "link"])
@pytest.mark.parametrize("synced", ["out", "link"])
def test_folder_that_holds_this_store_or_another_jobs_copies_neither(tmp_path, out, dirpath, synced):
    (tmp_path / "link").symlink_to("out")
    (out / "notes").write_text("notes")
    start_attempt(out / "elsewhere", job_id="other")
    Script(val=None).launch(tmp_path / dirpath, kill_at(4), sync_dirs=tmp_path / synced).killed()
    assert list(contents(tmp_path / dirpath / JOB / "_files").values()) == [b"notes"]
