"""`files`, and `export` of weights alone."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from lightning_preempt import ShardedCheckpointIO
from lightning_preempt._cli.files import _folder_name
from lightning_preempt._io import plan
from lightning_preempt._store.backends import Folder
from tests.cli.test_command import run
from tests.support.damage import contents, flip, folders
from tests.support.processes import Launch
from tests.support.training import JOB, Model, Script


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    top = tmp_path_factory.mktemp("files")
    for path in ("a/samples/run.sh", "b/samples/deep/[red]é.txt"):
        (top / path).parent.mkdir(parents=True)
        (top / path).write_text(path)
    (top / "a/samples/run.sh").chmod(0o755)
    script = Script(
        callbacks=lambda: [ModelCheckpoint(top / "models", "best", monitor="val_loss")],
        trainer=lambda: {"enable_checkpointing": True, "logger": CSVLogger(top / "logs")},
    )
    script.launch(top / "store", sync_dirs=[top / "a/samples", top / "b/samples"]).ok()
    return top


@pytest.fixture
def job(stored, tmp_path):
    return shutil.copytree(stored / "store", tmp_path / "store") / JOB


def test_files_are_fetched_and_only_replaced_when_asked(stored, job, tmp_path):
    out = tmp_path / "out"
    wanted = ["checkpoints/best.ckpt", "csv/metrics.csv", "samples-2/deep/[red]é.txt", "samples/run.sh"]
    assert sorted(run("files", job, out, "--json")["files"]) == [str(out / path) for path in wanted]
    assert (out / wanted[0]).read_bytes() == (stored / "models/best.ckpt").read_bytes()
    assert (out / "samples/run.sh").stat().st_mode & 0o100
    assert "Fetched 4 files" in run("files", folders(job.parent)[0], out)
    (out / "samples/run.sh").write_text("mine")
    (out / wanted[0]).unlink()
    before = contents(out)
    assert "--force" in run("files", job, out, code=2)
    assert contents(out) == before
    run("files", job, out, "--force")
    assert (out / "samples/run.sh").read_text() == "a/samples/run.sh"


def test_files_writes_nothing_outside(job, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (out := tmp_path / "out").mkdir()
    (out / "samples").symlink_to(elsewhere)
    assert "out of OUT" in run("files", job, out, "--force", code=2)
    (out / "samples").unlink()
    (out / "samples").mkdir()
    (elsewhere / "mine").write_text("mine")
    (out / "samples/run.sh").symlink_to(elsewhere / "mine")
    run("files", job, out, "--force")
    assert list(contents(elsewhere).values()) == [b"mine"]
    assert [_folder_name(key, ()) for key in ("folder:..", "folder:/", "../..:x")] == ["_", "_", ".._.."]


def test_damaged_file_is_named_and_the_rest_are_fetched(job, tmp_path):
    flip(next(path for path, data in contents(job / "_files").items() if data == b"a/samples/run.sh"))
    assert "run.sh is damaged" in run("files", job, tmp_path / "out", code=1)
    assert len(contents(tmp_path / "out")) == 3


def test_other_trainings_of_the_job_are_named(stored, tmp_path):
    Launch(lambda: [Script().main(tmp_path, sync_dirs=[stored / each / "samples"]) for each in "ab"]).ok()
    said = run("files", tmp_path / JOB, tmp_path / "second")
    run("files", said.split("For its files, give ")[1].strip(), tmp_path / "first")
    assert [list(contents(tmp_path / each).values()) for each in ("first", "second")] == [
        [b"a/samples/run.sh"],
        ["b/samples/deep/[red]é.txt".encode()],
    ]


def test_job_without_synced_files_says_so(tmp_path):
    Script().launch(tmp_path).ok()
    assert "has no synced files" in run("files", tmp_path / JOB, tmp_path / "out", code=4)
    assert "is not a job" in run("files", tmp_path, tmp_path / "out", code=2)


@pytest.mark.parametrize("prefix", ["backbone.", "backbone"])
def test_prefix(job, tmp_path, prefix):
    run("export", job, tmp_path / "all.safetensors")
    run("export", job, tmp_path / "part.safetensors", "--prefix", prefix)
    run("export", job, tmp_path / "part.ckpt", "--prefix", prefix)
    whole = load_file(tmp_path / "all.safetensors")
    for part in (load_file(tmp_path / "part.safetensors"), torch.load(tmp_path / "part.ckpt")["state_dict"]):
        Model().backbone.load_state_dict(part)
        assert all(weight.equal(whole[f"backbone.{name}"]) for name, weight in part.items())


def test_prefix_that_matches_nothing_lists_those_that_exist(job, tmp_path):
    said = run("export", job, tmp_path / "out.safetensors", "--prefix=back", code=2)
    assert "These exist: backbone., head., backbone.0., backbone.1., head.1." in said
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize(("options", "count"), [([], 2), (["--prefix=a."], 1)])
def test_weights_alone_read_only_their_shards(tmp_path, options, count, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 400)
    io, reads, read = ShardedCheckpointIO(), [], Folder._read_into
    weights = {"a.w": torch.rand(100), "b.w": torch.rand(100)}
    io.save_checkpoint({"state_dict": weights, "optimizer_states": [torch.rand(400)]}, tmp_path / "job")
    io.wait()
    monkeypatch.setattr(Folder, "_read_into", lambda *each: (reads.append(each[1]), read(*each))[1])
    run("export", tmp_path / "job", tmp_path / "out.safetensors", *options)
    assert sum(path.endswith(".safetensors") for path in reads) == len(load_file(tmp_path / "out.safetensors")) == count
