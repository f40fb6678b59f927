"""`prune` and `export` lose nothing, even when they are interrupted."""

import os
import shutil
import signal
import stat

import pytest
import torch

from tests.cli.test_command import run
from tests.support.damage import contents, flip, folders
from tests.support.internals import Folder, Job, settle
from tests.support.processes import Launch, kill_job
from tests.support.training import JOB, At, Script, kill_at, steps
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Each checkpoint has a version of `out/notes` of its own."""
    root = tmp_path_factory.mktemp("finished")
    (root / "out").mkdir()
    write = lambda trainer: (settle(trainer), (root / "out/notes").write_text(f"{trainer.global_step}"))  # noqa: E731
    writes = [At(step, write) for step in (4, 8, 12)]
    Script().launch(root / "store", *writes, sync_dirs=root / "out", every_n_train_steps=4).ok()
    return root / "store"


@pytest.fixture
def store(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "store")


def die_before_the_claim():
    Job.claim = lambda *_: kill_job()


@pytest.mark.parametrize(
    "launch",
    [
        lambda store: Script(trainer={"max_epochs": 5}).launch(store, before=die_before_the_claim),
        lambda store: Script(trainer={"max_epochs": 5}).launch(store, kill_at(13), every_n_train_steps=99),
    ],
    ids=["launched", "trained"],
)
def test_job_that_is_being_extended_is_not_finished(store, launch):
    assert run("prune", store, "--finished", "--json")["jobs"]
    launch(store).killed()
    assert not run("prune", store, "--finished", "--yes", "--json")["jobs"]
    assert steps(store)[0] == 12


def test_fold_that_has_only_launched_keeps_the_finished_ones(tmp_path):
    Script().launch(tmp_path, name="fold0").ok()
    Script().launch(tmp_path, name="fold1", before=die_before_the_claim).killed()
    assert not run("prune", tmp_path, "--finished", "--yes", "--json")["jobs"]


def test_job_that_is_alive_between_two_stages_is_not_finished(tmp_path):
    between = Launch(lambda: (Script().main(tmp_path), signal.pause()))
    wait_until(lambda: "result" in between)
    assert not run("prune", tmp_path, "--finished", "--json")["jobs"]
    between.kill()
    between.wait()
    assert run("prune", tmp_path, "--finished", "--json")["jobs"]


def test_last_checkpoint_that_verifies_with_its_files_stays(store):
    flip(next(path for path in (store / JOB / "_files").iterdir() if path.read_text() == "12"))
    run("prune", store, "--keep", 1, "--yes")
    assert steps(store) == [12, 8]
    assert run("verify", folders(store)[1], "--json")[0]["damage"] == []


@pytest.mark.parametrize("options", [["--finished"], ["--keep", 1]], ids=["whole", "thinned"])
def test_interrupted_prune_is_finished_by_the_next(finished, tmp_path, options):
    class Interrupted(BaseException):
        pass

    def left(store):
        return sorted(str(path.relative_to(store)) for path in contents(store))

    run("prune", calm := shutil.copytree(finished, tmp_path / "calm"), *options, "--yes")
    for at in range(100):
        store, deletions, delete = shutil.copytree(finished, tmp_path / str(at)), iter(range(at)), Folder.delete

        def counted(*arguments, deletions=deletions, delete=delete):
            if next(deletions, None) is None:
                raise Interrupted
            delete(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Folder, "delete", counted)
            try:
                run("prune", store, *options, "--yes")
                break
            except Interrupted:
                pass
        if contents(store):
            run("prune", store, *options, "--yes")
        assert left(store) == left(calm), at
    assert 5 < at < 99


def test_export_keeps_a_private_file_private(store, tmp_path):
    for name in ("model.ckpt", "model.safetensors"):
        (tmp_path / name).touch(0o600)
        run("export", store / JOB, tmp_path / name, "--force")
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stopped_export_leaves_nothing_behind_for_good(store, tmp_path, number):
    def stopped():
        torch.save = lambda state, file: (file.write(b"half"), os.kill(os.getpid(), number))
        run("export", store / JOB, tmp_path / "out/model.ckpt", code=143)

    Launch(stopped).wait()
    assert bool(os.listdir(tmp_path / "out")) == (number == signal.SIGKILL)
    run("export", store / JOB, tmp_path / "out/model.ckpt")
    assert os.listdir(tmp_path / "out") == ["model.ckpt"]
