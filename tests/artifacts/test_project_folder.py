"""`sync_dirs="."` keeps what training writes, and leaves the user's own files to the user."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.training import At, Script, kill_at


def write(path, text, mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(mode)


def launch(folder, *callbacks):
    def enter():
        os.chdir(folder / "project")
        sys.argv = ["train.py", "--config=mine.yaml"]
        sys.modules["__main__"].__file__ = "train.py"

    return Script().launch(folder / "store", *callbacks, before=enter, sync_dirs=".")


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def test_resume_replaces_only_what_training_wrote(tmp_path):
    project, names = tmp_path / "project", ["train.py", "mine.yaml", "notes.txt", "log.txt"]
    for name in names:
        write(project / name, "first")
    edits = At(2, lambda _: [write(name, "in training") for name in names if name != "notes.txt"])
    launch(tmp_path, edits, kill_at(6)).killed()
    for step in (8, 10):
        for name in names:
            write(project / name, f"fix {step}")
        assert launch(tmp_path, kill_at(step)).killed()["start"] == step - 3
        assert {name: texts(project)[name] for name in names} == {
            **dict.fromkeys(names, f"fix {step}"),
            "log.txt": "in training",
        }
    shutil.rmtree(project)
    project.mkdir()
    launch(tmp_path).ok()
    assert texts(project)["notes.txt"] == "fix 10"


@pytest.mark.parametrize("is_bucket", [False, True])
def test_hidden_files_stay_on_the_machine_and_private_ones_stay_private(tmp_path, monkeypatch, is_bucket):
    mount = SimpleNamespace(mountpoint=str(tmp_path / "store"), fstype="fuse.gcsfuse" if is_bucket else "nfs")
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: [mount])
    for name, mode in {".env": 0o644, "id_rsa": 0o600, ".ssh/config": 0o644, ".git/HEAD": 0o644}.items():
        write(tmp_path / "project" / name, name, mode)
    writes = At(2, lambda _: (write(".done", "hidden"), write("own", "private", 0o600), write(".git/HEAD", "moved")))
    launch(tmp_path, writes).ok()
    stored = {path.read_text(): path.stat().st_mode & 0o044 for path in tmp_path.glob("store/job/_files/*")}
    assert stored.keys() == {"hidden", "private", *(() if is_bucket else ["id_rsa"])}
    assert stored["private"] == stored.get("id_rsa", 0) == 0
