"""Crashes at, or fails, the Nth storage operation, for every N, across a resume, two saves and their pruning."""

import errno
import itertools
import re
import shutil

import pytest

from lightning_preempt._io.writer import Writer
from lightning_preempt._store import checkpoint, names
from lightning_preempt._store.backends import Folder
from tests.support import marks
from tests.support.damage import contents, flip, folders
from tests.support.operations import before_each_operation
from tests.support.processes import Launch, kill_job, note
from tests.support.training import Script, kill_at, steps

SCRIPT = Script(val=None, trainer={"max_epochs": 2})
OPTIONS = {"every_n_train_steps": 2, "keep_last": 2}
pytestmark = pytest.mark.usefixtures("impatient")


def crash(number, target, tear):
    if number == target:
        note("hit")
        tear()
        kill_job()


def fail_once(number, target, tear):
    if number == target:
        note("hit")
        tear()
        raise OSError(errno.EIO, "Input/output error")


def fail_for_good(number, target, tear):
    if number >= target:
        note("hit")
        raise OSError(errno.EIO, "Input/output error")


def run_with_fault(dirpath, fault, target):
    def main():
        write = Folder._write

        def noting_commits(self, path, chunks):
            write(self, path, chunks)
            if path.endswith(names.MARKER):
                note("committed", int(path.split("-step")[-1].split("/")[0]))

        Folder._write = noting_commits
        with before_each_operation(lambda number, tear: fault(number, target, tear)):
            SCRIPT.main(dirpath, **OPTIONS, max_outage=0.2 if fault is fail_for_good else "1h")

    return Launch(main).wait()


def assert_resumes_from(dirpath, step, result):
    run = SCRIPT.launch(dirpath, **OPTIONS).ok()
    assert f"from step {step}," in run.output, "it did not resume from the newest commit"
    assert run["result"] == result, "the weights differ"
    return run


def what_is_left(dirpath):
    """The same after two faults between which nothing was written. Tokens and times differ from run to run."""
    files = contents(dirpath).items()
    return frozenset(
        (re.sub("[0-9a-f]{8}", "", str(path.relative_to(dirpath))), is_whole(path, data)) for path, data in files
    )


def is_whole(path, data):
    return data.rstrip().endswith(b"}") if path.suffix == ".json" else len(data)


def sweep(folder, fault):
    result = SCRIPT.result()
    SCRIPT.launch(folder / "base", kill_at(5), **OPTIONS).killed()
    resumed = set()
    for target in itertools.count():
        dirpath = shutil.copytree(folder / "base", folder / str(target))
        run = run_with_fault(dirpath, fault, target)
        if "hit" not in run:
            return target
        assert dict(run.events()).get("start", 4) == 4, "a fault looked like damage, or like no checkpoint"
        if fault is fail_once:
            assert (run.codes, steps(dirpath)[0]) == ([0], 8), run.output
        newest = steps(dirpath)[0]
        assert run.codes != [0] or newest == 8, "a failed final save went unreported"
        assert newest >= dict(run.events()).get("committed", 4)
        assert "damaged" not in run.output
        if (left := what_is_left(dirpath)) not in resumed or marks.IS_SOAK:
            assert "damaged" not in assert_resumes_from(dirpath, newest, result).output
        resumed.add(left)
    return None


@pytest.mark.parametrize("fault", [crash, pytest.param(fail_once, marks=marks.soak), fail_for_good])
def test_job_resumes_from_its_newest_commit(tmp_path, fault):
    operations = sweep(tmp_path, fault)
    print(f"{fault.__name__}: {operations} operations")
    assert operations > 40


@marks.soak
def test_sweep_catches_a_marker_written_too_early(tmp_path, monkeypatch):
    upload = Writer._upload

    def marker_first(self, shards, folder, *rest):
        folder.put(names.MARKER)
        return upload(self, shards, folder, *rest)

    monkeypatch.setattr(Writer, "_upload", marker_first)
    with pytest.raises(AssertionError, match="did not resume from the newest commit"):
        sweep(tmp_path, crash)


def test_damage_check_catches_a_skipped_checksum(tmp_path, monkeypatch):
    def check(dirpath):
        SCRIPT.launch(dirpath, kill_at(5), **OPTIONS).killed()
        flip(folders(dirpath)[0] / "rank0-shared0.safetensors")
        assert_resumes_from(dirpath, 2, SCRIPT.result())

    check(tmp_path / "sound")
    monkeypatch.setattr(checkpoint, "read_file_into", lambda folder, name, file, into: folder.get_into(name, into))
    with pytest.raises(AssertionError, match="did not resume from the newest commit"):
        check(tmp_path / "broken")
