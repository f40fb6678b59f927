"""What a released version stored opens, whole, in this one. Never write a fixture anew."""

import json
import shutil

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_preempt import list_checkpoints, load_checkpoint
from lightning_preempt._store.manifest import FORMAT_VERSION
from tests.support.commands import ROOT
from tests.support.sweep import CAVEAT
from tests.support.training import JOB, Script, digest, loader

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*"))
SCRIPT = Script(
    train=lambda: loader(32, num_workers=1), ranks=2, trainer=lambda: {"logger": CSVLogger("logs", version=0)}
)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_job_loads_and_resumes(fixture, tmp_path, monkeypatch):
    """The job is SCRIPT, killed at step 7, with one file in `outputs`."""
    expected, store = json.loads((fixture / "expected.json").read_text()), shutil.copytree(fixture, tmp_path / "store")
    assert [found.step for found in list_checkpoints(store / JOB)] == [6]
    checkpoint = load_checkpoint(store / JOB)
    assert digest([checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]]) == expected["state"]
    monkeypatch.chdir(tmp_path)
    run = SCRIPT.launch(store, sync_dirs="outputs").ok()
    assert run["start"] == 6
    assert CAVEAT not in run.output
    assert (tmp_path / "outputs/note.txt").read_text() == "kept"
    # Not to the bit, since this may be another processor.
    torch.testing.assert_close(
        [run[key][4]["loss_step"] for key in expected["losses"]], list(expected["losses"].values()), rtol=1e-3, atol=0
    )


def test_job_that_finished_in_format_1_is_recognised_and_trains_no_more(tmp_path):
    fixture = ROOT / "tests/fixtures/finished-format-1"
    run = Script().launch(shutil.copytree(fixture, tmp_path / "store")).ok()
    assert run["result"] == json.loads((fixture / "expected.json").read_text())["result"]
    assert not [key for key, _ in run.events() if key.startswith("batch")]


def test_every_format_version_has_a_fixture():
    versions = [json.loads(next(each.rglob("manifest.json")).read_text())["manifest"]["format"] for each in FIXTURES]
    assert versions == list(range(1, FORMAT_VERSION + 1))
