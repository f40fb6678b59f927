"""The way back to work for a model that is mostly frozen, and the way to its published weights."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file
from torch import nn

from lightning_preempt import ConfigurationError, PreemptCheckpoint, load_checkpoint
from tests.cli.test_command import run
from tests.support.damage import folders, note_reads
from tests.support.internals import session_of, set_limits
from tests.support.training import JOB, Model, Script, digest, kill_at, loader, steps


class Adapted(Model):
    def __init__(self, seed=0):
        super().__init__()
        source = torch.Generator().manual_seed(seed)
        sizes = [(5 << 20,), (600, 600), (7,)]  # The first is cut into several shards.
        self.base = nn.ParameterList(nn.Parameter(torch.rand(each, generator=source), False) for each in sizes)
        self.base.append(nn.Parameter(torch.rand(9, 3, generator=source).bfloat16().t(), False))

    def loss(self, batch):
        return super().loss(batch) * sum(layer.flatten()[-1] for layer in self.base)


@pytest.mark.parametrize(("ranks", "seed"), [(1, 0), pytest.param(2, 0, marks=pytest.mark.core), (1, 1)])
def test_frozen_weights_are_read_only_if_the_script_holds_others(tmp_path, ranks, seed):
    script = Script(Adapted, lambda: loader(16 * ranks), ranks=ranks)
    script.launch(tmp_path, kill_at(7), every_n_train_steps=5).killed()
    sizes = {path.name: path.stat().st_size for path in folders(tmp_path)[0].glob("*.safetensors")}
    again = Script(partial(Adapted, seed), script.train, ranks=ranks)
    resumed = again.launch(tmp_path, before=note_reads, every_n_train_steps=5).ok()
    assert (resumed["start"], resumed["result"]) == (5, script.result())
    read = [sizes.get(name, 0) for rank in range(ranks) for key, name in resumed.events(rank) if key == "read"]
    assert sum(read) / sum(sizes.values()) == pytest.approx(seed, abs=0.01)


def keeping_files(disk, **options):
    def callbacks():
        return [ModelCheckpoint(disk / "models", monitor="val_loss", mode="max", **options)]

    def trainer():
        return {"enable_checkpointing": True, "logger": CSVLogger(disk, "logs", 0), "log_every_n_steps": 1}

    return Script(callbacks=callbacks, trainer=trainer)


def steps_of_files(disk):
    return {path.name: torch.load(path)["global_step"] for path in disk.rglob("*.ckpt")}


@pytest.mark.core
@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_file_does_not_depend_on_a_preemption(tmp_path, save_last):
    calm, disk = tmp_path / "calm", tmp_path / "disk"
    keeping_files(calm, save_last=save_last).launch().ok()
    script = keeping_files(disk, save_last=save_last)
    script.launch(tmp_path, kill_at(11)).killed()
    shutil.rmtree(disk)
    script.launch(tmp_path).ok()
    assert steps_of_files(disk) == steps_of_files(calm)


@pytest.mark.parametrize(("kind", "endings"), [("logs", {".csv"}), ("models", {".ckpt"})])
def test_sync_artifacts_by_kind(tmp_path, kind, endings):
    keeping_files(tmp_path / "disk").launch(tmp_path, sync_artifacts=kind).ok()
    assert {name[name.rindex(".") :] for name in run("files", tmp_path / JOB, "--json")["bytes"]} == endings
    with pytest.raises(ConfigurationError, match='"logs" or "models"'):
        PreemptCheckpoint(tmp_path, sync_artifacts="log")


@pytest.mark.parametrize(("kinds", "is_disk_lost"), [("logs", True), (False, True), (False, False), (True, True)])
def test_resume_names_the_model_files_that_nothing_has_kept(tmp_path, kinds, is_disk_lost):
    script = keeping_files(tmp_path / "disk")
    script.launch(tmp_path, kill_at(7), sync_artifacts=kinds).killed()
    if is_disk_lost:
        shutil.rmtree(tmp_path / "disk")
    resumed = script.launch(tmp_path, sync_artifacts=kinds).ok()
    assert resumed["start"] == 6
    assert ("not on this machine: epoch=0-step=4.ckpt." in resumed.output) == (is_disk_lost and kinds is not True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    keeping_files(root / "disk").launch(root, every_n_train_steps=3, keep_last=9).ok()
    return root


def test_export_of_a_step(finished, tmp_path):
    run("export", finished / JOB, tmp_path / "early.ckpt", "--step", 6)
    assert torch.load(tmp_path / "early.ckpt")["global_step"] == 6
    assert "It has: 3, 6, 9, 12." in run("export", finished / JOB, tmp_path / "no.ckpt", "--step", 7, code=4)
    assert "not both" in run("export", finished / JOB, tmp_path / "no.ckpt", "--step", 6, "--best", code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["early.ckpt"]


def test_export_of_a_step_that_is_stored_twice_takes_the_later(tmp_path):
    class Rounded(Model):
        def on_train_end(self):
            self.head[1].bias.data.fill_(7)

    Script(Rounded).launch(tmp_path).ok()
    assert steps(tmp_path)[:2] == [12, 12]
    run("export", tmp_path / JOB, tmp_path / "last.ckpt", "--step", 12)
    assert torch.load(tmp_path / "last.ckpt")["state_dict"]["head.1.bias"] == 7


def test_export_of_a_step_that_two_trainings_have_is_refused(tmp_path):
    for auto_resume in (True, False):
        Script().launch(tmp_path, auto_resume=auto_resume).ok()
    assert "Give the URL of one" in run("export", tmp_path / JOB, tmp_path / "no.ckpt", "--step", 12, code=2)


def test_export_of_the_best_with_weights_that_share_memory(tmp_path):
    def model():
        made = Model()
        made.tied = made.head[1].weight
        made.register_buffer("whole", torch.arange(6.0))
        made.register_buffer("part", made.whole[2:])
        return made

    replace(keeping_files(tmp_path / "disk"), model=model).launch(tmp_path).ok()
    run("export", tmp_path / JOB, tmp_path / "best.safetensors", "--best")
    weights = load_file(tmp_path / "best.safetensors")
    assert torch.equal(weights["tied"], weights["head.1.weight"])
    assert weights["part"].tolist() == [2, 3, 4, 5]


def test_export_of_the_best(finished, tmp_path):
    (best,) = map(torch.load, (finished / "disk").rglob("*.ckpt"))
    run("export", finished / JOB, tmp_path / "best.ckpt", "--best")
    run("export", finished / JOB, tmp_path / "head.safetensors", "--best", "--prefix", "head")
    assert best["global_step"] < 12
    assert digest(torch.load(tmp_path / "best.ckpt")["state_dict"]) == digest(best["state_dict"])
    assert torch.equal(load_file(tmp_path / "head.safetensors")["1.bias"], best["state_dict"]["head.1.bias"])


def test_export_in_another_dtype(finished, tmp_path):
    run("export", finished / JOB, tmp_path / "half.safetensors", "--dtype", "bfloat16")
    half, whole = load_file(tmp_path / "half.safetensors"), load_checkpoint(finished / JOB)["state_dict"]
    assert {each.dtype for each in half.values()} == {torch.bfloat16, torch.int64}
    assert torch.equal(half["head.1.weight"], whole["head.1.weight"].bfloat16())


def test_exports_that_would_be_wrong_are_refused(tmp_path):
    def model():
        made = Model()
        made.model = nn.ModuleDict({"q": nn.ModuleDict({"base_layer": nn.Linear(1, 1), "lora_A": nn.Linear(1, 1)})})
        made.register_buffer("large", torch.tensor(1e6))
        return made

    Script(model).launch(tmp_path).ok()
    export = partial(run, "export", tmp_path / JOB, tmp_path / "out.safetensors")
    assert "call save_pretrained" in export("--prefix", "model.", code=2)
    assert "too large for torch.float16" in export("--dtype", "float16", code=2)
    assert "no best model" in export("--best", code=4)


def test_files_are_listed_and_chosen(finished, tmp_path):
    assert all(name in run("files", finished / JOB) for name in ("csv/metrics.csv", "checkpoints/epoch="))
    run("files", finished / JOB, tmp_path, "--match", "*.csv")
    assert [path.name for path in tmp_path.rglob("*.*")] == ["metrics.csv"]
    assert "csv/metrics.csv" in run("files", finished / JOB, tmp_path, "--match", "*.txt", code=4)


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}])
def test_last_step_is_stored_once_where_the_cadence_meets_it(tmp_path, limit):
    class Watched(Model):
        def on_validation_start(self):
            standby = session_of(self.trainer).attempt.standby
            standby.start_if_due(has_notice=False)

    def before():
        set_limits(DUE_VALIDATION_SECONDS=-1, SHORT_VALIDATION_SECONDS=-1)

    script = Script(Watched, trainer={**limit, "num_sanity_val_steps": 0})
    script.launch(tmp_path, before=before, every_n_train_steps=4, keep_last=9).ok()
    assert steps(tmp_path) == [8, 4, 4], "an earlier validation is protected"
