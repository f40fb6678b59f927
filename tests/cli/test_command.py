"""ls, status, verify, export and prune."""

import json
import os
import shutil
import signal
import time
from dataclasses import dataclass
from fractions import Fraction

import fsspec
import pytest
import torch
from click.testing import CliRunner
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from safetensors.torch import load_file

from lightning_preempt import ShardedCheckpointIO
from lightning_preempt._cli.main import main
from tests.lightning.test_strategies import Zero
from tests.support.commands import Command
from tests.support.damage import contents, flip, folders, truncate
from tests.support.internals import Folder
from tests.support.training import JOB, At, Model, Script, digest, kill_at, steps

SHARD = "rank0-shared0.safetensors"


@dataclass
class Strict:
    """Checks each assignment, as a transformers config does."""

    activation: str

    def __setattr__(self, name, value):
        assert isinstance(value, str)
        super().__setattr__(name, value)


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """`job` was killed at step 5, warned at 7 and killed at 11. `done` has finished."""
    root, options = tmp_path_factory.mktemp("stored"), {"every_n_train_steps": 2}
    Script().launch(root, kill_at(5), **options).killed()
    Script().launch(root, At(7, lambda _: os.kill(os.getpid(), signal.SIGTERM)), **options).ends_with(143)
    Script().launch(root, kill_at(11), **options).killed()
    return root, Script().launch(root, job_id="done", name="a", **options).ok()["result"][2]


@pytest.fixture
def root(stored, tmp_path):
    return shutil.copytree(stored[0], tmp_path / "[bold]root")


def test_ls(root):
    jobs = run("ls", root, "--json")["jobs"]
    assert [(job["job"], job["step"], job["epoch"], job["state"]) for job in jobs] == [
        ("done/a", 12, 3, "finished"),
        (JOB, 10, 2, "not finished"),
    ]
    truncate(folders(root)[1] / SHARD)
    found = run("ls", root / JOB, "--json")["checkpoints"]
    assert [(each["step"], each["state"]) for each in found] == [(10, "committed"), (8, "damaged"), (7, "committed")]
    assert found[0]["bytes"] == sum(map(len, contents(folders(root)[0]).values()))
    assert str(folders(root)[0]) in run("ls", root / JOB)
    assert "done/a" in run("ls", root)


def test_status(root):
    report = run("status", root / JOB, "--json")
    keys = ("first_step", "last_step", "ended", "steps_lost", "is_estimate")
    assert [tuple(map(row.get, keys)) for row in report["attempts"]] == [
        (0, 5, "killed", 1, True),
        (4, 7, "preempted", 0, False),
        (7, 11, "killed", 1, True),
    ]
    assert (report["finished"], report["resumes_from"]["step"]) == (False, 10)
    assert 0 < report["useful_share"] < 1
    assert "~ is an estimate" in run("status", root / JOB)
    assert "State:        finished" in (shown := run("status", root / "done/a"))
    assert "~" not in shown


def test_status_tells_of_damage_and_bears_odd_records(root):
    for folder in folders(root):
        flip(folder / "manifest.json")
    for path, text in zip(sorted((root / JOB / "_attempts").glob("*.json")), ["[1]", '{"step": 1}'], strict=False):
        path.write_text(text)
    assert "Damaged:      3 checkpoints" in run("status", root / JOB)


def test_copied_checkpoints_are_told_from_jobs(root, tmp_path):
    copy = shutil.copytree(folders(root)[0], tmp_path / "copies/best")
    assert [result["url"] for result in run("verify", copy.parent, "--json")] == [str(copy)]
    assert "is one checkpoint" in run("ls", copy, code=2)
    (copy / "COMMITTED").unlink()
    assert [result["damage"] for result in run("verify", copy, "--json")] == [[]]
    (copy / "manifest.json").unlink()
    assert "no committed checkpoint" in run("verify", copy, code=4)


def best_by_loss(folder):
    return {
        "callbacks": lambda: [ModelCheckpoint(folder, monitor="val_loss")],
        "trainer": {"enable_checkpointing": True},
    }


def test_verify_of_one_checkpoint_reads_its_synced_files(tmp_path):
    Script(**best_by_loss(tmp_path / "best")).launch(tmp_path, keep_last=1).ok()
    (newest,) = folders(tmp_path)
    run("verify", newest)
    flip(max((tmp_path / JOB / "_files").iterdir(), key=os.path.getsize))
    assert "_files/" in run("verify", newest, code=1)


def test_job_that_was_never_finite_has_failed_and_is_exported_only_by_its_checkpoints_url(tmp_path):
    diverge = At(1, lambda trainer: trainer.lightning_module.head[1].weight.data.fill_(torch.nan))
    job = Script(**best_by_loss(tmp_path / "best")).launch(tmp_path, diverge, every_n_train_steps=99).ok()
    assert "There is no earlier checkpoint" in job.output
    assert all(words in run("status", tmp_path / JOB) for words in ("failed, at step 12", "weights that are NaN"))
    assert str(folders(tmp_path)[0]) in run("export", tmp_path / JOB, tmp_path / "out.ckpt", code=1)
    assert "val_loss was never finite" in run("export", tmp_path / JOB, tmp_path / "out.ckpt", "--best", code=4)
    run("export", folders(tmp_path)[0], tmp_path / "out.ckpt")
    assert torch.load(tmp_path / "out.ckpt")["state_dict"]["head.1.weight"].isnan().all()


def test_verify_names_each_damaged_file(root):
    assert run("verify", root).count("ok  ") == 6
    newest, middle, _ = folders(root)
    flip(newest / SHARD)
    (newest / "rank0-state.json").unlink()
    damage = {result["url"]: result["damage"] for result in run("verify", root / JOB, "--json", code=1)}
    assert damage[str(newest)] == [f"{SHARD} does not match its checksum", "rank0-state.json is missing"]
    assert "DAMAGED" in run("verify", newest, code=1)
    run("verify", middle)


@pytest.mark.parametrize("arguments", [["verify"], ["ls"], ["prune", "--keep", 1]], ids=str)
def test_url_is_listed_once(root, arguments, monkeypatch):
    listed, list_folder = [], Folder.list
    monkeypatch.setattr(Folder, "list", lambda self, path, *a: (listed.append(path), list_folder(self, path, *a))[1])
    run(arguments[0], root, *arguments[1:])
    assert listed == [str(root)]


def test_export_opens_without_our_package(root, stored, tmp_path):
    run("export", root / "done/a", tmp_path / "new/model.ckpt")
    assert b"lightning_preempt" not in (tmp_path / "new/model.ckpt").read_bytes()
    assert digest(Model.load_from_checkpoint(tmp_path / "new/model.ckpt").state_dict()) == stored[1]
    run("export", root / "done/a", tmp_path / "weights.safetensors")
    (model := Model()).load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert digest(model.state_dict()) == stored[1]
    assert "--force" in run("export", root / JOB, tmp_path / "weights.safetensors", code=2)
    assert (tmp_path / "weights.safetensors").stat().st_mode == (tmp_path / "new/model.ckpt").stat().st_mode


def test_export_says_what_the_file_lacks(tmp_path):
    class Configured(Zero):
        def __init__(self, share=Fraction(1, 3)):
            super().__init__()
            self.save_hyperparameters()

    Script(Configured, ranks=2).launch(tmp_path).ok()
    said = run("export", tmp_path / JOB, tmp_path / "model.ckpt")
    assert "fractions.Fraction" in said
    assert "ZeRO" in said
    assert "optimizer_states" not in torch.load(tmp_path / "model.ckpt")
    assert "Fraction" not in run("export", tmp_path / JOB, tmp_path / "whole.ckpt", "--no-weights-only")


def test_export_of_configs_resolves_no_secret_and_runs_no_check(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "opensesame")
    whole = {
        "data": {"width": 8, "token": "${oc.env:MY_TOKEN}"},
        "model": {"width": "${data.width}", "key": "${data.token}"},
    }

    class Configured(Model):
        def __init__(self, config, strict):
            super().__init__(config.width)
            self.save_hyperparameters()

    Script(lambda: Configured(OmegaConf.create(whole).model, Strict("relu"))).launch(tmp_path).ok()
    run("export", tmp_path / JOB, tmp_path / "model.ckpt", "--no-weights-only")
    assert not any(b"opensesame" in data for data in contents(tmp_path).values())
    loaded = Configured.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=False).hparams
    assert (dict(loaded.config), loaded.strict) == ({"width": 8, "key": "opensesame"}, Strict("relu"))


def test_prune_shows_before_it_deletes(root):
    before = contents(root)
    assert "Would delete 4 checkpoints" in run("prune", root, "--keep", 1)
    assert contents(root) == before
    run("prune", root, "--keep", 2, "--yes")
    assert (steps(root), steps(root, "done/a")) == ([10, 8], [12, 10])


def test_prune_by_age_spares_the_newest_valid_checkpoint(root, monkeypatch):
    assert run("prune", root, "--older-than", "1d", "--json")["checkpoints"] == []
    flip(folders(root)[0] / SHARD)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 2 * 86400)
    run("prune", root, "--older-than", "1 day", "--yes")
    assert (steps(root), steps(root, "done/a")) == ([8], [12])


def test_prune_spares_a_checkpoint_while_a_fresh_line_has_none(root):
    Script().launch(root, kill_at(1), auto_resume=False, every_n_train_steps=5).killed()
    run("prune", root / JOB, "--older-than", "1ms", "--yes")
    assert [each["step"] for each in run("ls", root / JOB, "--json")["checkpoints"]] == [10]


def test_prune_keeps_a_finished_stage_of_an_unfinished_job(root):
    Script().launch(root, kill_at(3), job_id="done", name="b").killed()
    assert run("prune", root, "--finished", "--json")["jobs"] == []
    size = sum(len(data) for data in contents(root / "done/a/_checkpoints").values())
    assert run("prune", root / "done/a", "--finished", "--json")["jobs"] == [
        {"url": str(root / "done/a"), "bytes": size, "synced_bytes": 0}
    ]


def test_prune_follows_no_link(root, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "baseline").symlink_to(root / "done/a")
    (mine / "loop").symlink_to(mine)
    run("prune", mine, "--finished", "--yes")
    assert [(job["job"], job["checkpoints"]) for job in run("ls", mine, "--json")["jobs"]] == [("baseline", 3)]


def test_prune_whole_jobs(root):
    (root / JOB / "notes.txt").write_text("mine")
    run("prune", root, "--finished", "--older-than", "1d", "--yes")
    assert steps(root, "done/a")
    run("prune", root, "--finished", "--yes")
    assert (steps(root), contents(root / "done")) == ([10, 8, 7], {})
    run("prune", root / JOB, "--delete-job", "--yes")
    assert os.listdir(root / JOB) == ["notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["ls", "absent"], 4, "no job at or below"),
        (["ls", "s3:/bucket"], 2, "s3://bucket"),
        (["status", "absent"], 4, "no job at or below"),
        (["prune", "."], 2, "Say what to delete"),
        (["prune", ".", "--delete-job", "--yes"], 2, "is not a job"),
        (["prune", ".", "--older-than", "soon"], 2, "length of time"),
        *[(["prune", ".", "--finished", "--older-than", age], 2, "needs a clear unit") for age in ("", "30", "1M")],
        (["export", JOB, "model.bin"], 2, ".ckpt or .safetensors"),
        (["export", "absent", "model.ckpt"], 4, "no committed checkpoint"),
    ],
)
def test_mistake_gets_a_message(root, arguments, code, words, monkeypatch):
    monkeypatch.chdir(root)
    assert words in run(*arguments, code=code)


def test_commands_work_on_a_bucket(open_place, monkeypatch, tmp_path):
    place = open_place("s3")
    Script().launch(place.url, storage_options=place.options).ok()
    monkeypatch.setitem(fsspec.config.conf, "s3", place.options)
    assert run("status", f"{place.url}/{JOB}", "--json")["finished"]
    assert run("verify", place.url).count("ok  ") == 3
    run("prune", place.url, "--finished", "--yes")
    run("ls", place.url, code=4)


def test_looking_imports_no_torch(root):
    code = "import sys; from lightning_preempt._cli.main import main"
    for arguments in (["--help"], ["ls", "."], ["status", JOB]):
        code += f"; main({arguments}, standalone_mode=False)"
    assert "Resumes from: step 10" in Command("-c", f"{code}; sys.exit('torch' in sys.modules)", cwd=root).ok().output


@pytest.mark.parametrize("options", [["out.ckpt"], ["out.ckpt", "--no-weights-only"], ["out.safetensors"]])
def test_stored_interpolations_and_resolvers_stay_text(tmp_path, options, monkeypatch):
    calls, texts = [], {"a": "${spy:1}", "b": ["${oc.env:UNSET}", {"c": "${missing}"}], "d": "???"}
    config, io = OmegaConf.create(texts), ShardedCheckpointIO()
    state = {"hyper_parameters": config, "datamodule_hyper_parameters": {"x": [config]}, "callbacks": {"mine": config}}
    OmegaConf.register_new_resolver("spy", calls.append, replace=True)
    monkeypatch.chdir(tmp_path)
    io.save_checkpoint({**state, "state_dict": {"w": torch.ones(1)}}, "job")
    io.wait()
    run("export", "job", *options)
    assert calls == []
    if "out.ckpt" in options:
        exported = torch.load("out.ckpt", weights_only=False)
        assert OmegaConf.to_container(exported["hyper_parameters"], resolve=False) == texts
