"""A job and the command on a real FUSE mount of a bucket: s3fs-fuse, over MinIO."""

import os
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import load_file

from lightning_preempt import load_checkpoint
from tests.cli.test_command import run
from tests.support import marks, servers
from tests.support.damage import flip, folders
from tests.support.internals import settle
from tests.support.processes import note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Script, kill_at, loader, steps
from tests.support.waiting import wait_until

pytestmark = marks.mount


class Mount:
    def __init__(self, folder, port):
        self.path, self._keys, self._port = folder / "mount", folder / "keys", port
        self.path.mkdir()
        self._keys.write_text(f"test:{servers.SECRET}")
        self._keys.chmod(0o600)

    def open(self):
        options = f"url=http://127.0.0.1:{self._port},use_path_request_style,passwd_file={self._keys}"
        subprocess.run(["s3fs", servers.BUCKET, self.path, "-o", options], check=True)
        wait_until(self.path.is_mount)

    def close(self):
        if self.path.is_mount():
            subprocess.run(["fusermount", "-uz", self.path], check=True)


@pytest.fixture
def mount(tmp_path, start_server):
    mount = Mount(tmp_path, start_server("s3").port)
    mount.open()
    yield mount
    mount.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_job_and_command(mount, tmp_path, ranks, start_server, slow_steps):
    script, out = Script(train=lambda: loader(16 * ranks), ranks=ranks), tmp_path / "out"
    dirpath, job = mount.path / tmp_path.name, mount.path / tmp_path.name / JOB
    out.mkdir()
    (out / "notes").write_text("notes")
    script.launch(dirpath, kill_at(5), sync_dirs=out).killed()
    mount.close()  # The next machine has no cache.
    mount.open()
    shutil.rmtree(out)
    stop = At(8, lambda trainer: (settle(trainer), os.kill(os.getpid(), signal.SIGTERM)))  # Or save 7 may give way.
    assert script.launch(dirpath, stop, sync_dirs=out).ends_with(143)["start"] == 4
    assert (out / "notes").read_text() == "notes"
    flip(folders(dirpath)[0] / "rank0-shared0.safetensors")
    assert "DAMAGED" in run("verify", job, code=1)
    assert_continues(script.launch(dirpath, sync_dirs=out).ok(), script.launch().ok(), 7, ranks)

    assert [each["step"] for each in run("ls", job, "--json")["checkpoints"]] == [12, 11, 10]
    assert len(os.listdir(job / "_checkpoints")) == 3
    assert [each["ended"] for each in run("status", job, "--json")["attempts"]] == ["killed", "preempted", "finished"]
    run("export", job, exported := dirpath / "model.safetensors")
    url, options = start_server("s3").place(f"{tmp_path.name}/{JOB}")
    direct = load_checkpoint(url, storage_options=options)["state_dict"]
    assert all(direct[name].equal(weight) for name, weight in load_file(shutil.copy(exported, tmp_path)).items())
    run("prune", job, "--delete-job", "--yes")
    assert os.listdir(dirpath) == ["model.safetensors"]


def test_mount_that_goes_and_comes_back(mount, tmp_path):
    def remount(trainer):
        settle(trainer)
        note("left behind", os.listdir(mount.path))
        mount.open()

    unmount, dirpath = At(4, lambda trainer: (settle(trainer), mount.close())), mount.path / tmp_path.name
    job = Script(val=None).launch(dirpath, unmount, At(8, remount), At(10, settle), every_n_train_steps=3).ok()
    assert "the job's folder has vanished" in job.output
    assert job["left behind"] == []
    assert steps(dirpath) == [12, 9, 3]
