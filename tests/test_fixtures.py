"""What a released version stored opens, whole, in this one. Never write a fixture anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_preempt import list_checkpoints, load_checkpoint
from tests.fixtures.scripts import SCRIPTS
from tests.support.commands import ROOT
from tests.support.sweep import CAVEAT, assert_continues, assert_no_false_alarm
from tests.support.training import JOB, Script, digest, loader

FORMATS = sorted((ROOT / "tests/fixtures").glob("format-*"))
TWO_RANKS = Script(
    train=lambda: loader(32, num_workers=1), ranks=2, trainer=lambda: {"logger": CSVLogger("logs", version=0)}
)


def stored(*names):
    found = [folder / name for folder in FORMATS for name in names if (folder / name).exists()]
    return [pytest.param(each, id=f"{each.parent.name}-{each.name}") for each in found]


def run_in(folder, script, *arguments, **options):
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return script.launch(*arguments, **options).ok()


def resume(fixture, script, tmp_path):
    return run_in(tmp_path / "resumed", script, shutil.copytree(fixture, tmp_path / "store"), sync_dirs="outputs")


@pytest.mark.parametrize("fixture", stored(*(name for name in SCRIPTS if not name.startswith("finished"))))
def test_stored_job_goes_on_to_the_same_bits(fixture, tmp_path):
    script = SCRIPTS[fixture.name]
    run = resume(fixture, script, tmp_path)
    assert_continues(run, run_in(tmp_path / "undisturbed", script), 6, script.ranks)
    assert run["start"] == 6
    cannot_tell = fixture == FORMATS[0] / "stream"  # Format 1 has no digests of a stream's batches.
    assert (CAVEAT in run.output) == cannot_tell, run.output
    assert_no_false_alarm(run)


@pytest.mark.parametrize("fixture", stored("files"))
def test_synced_files_come_back(fixture, tmp_path):
    def files(folder):
        best = {path.name: digest(torch.load(path)["state_dict"]) for path in folder.glob("best/*")}
        rows = Path(folder, "logs/lightning_logs/version_0/metrics.csv").read_text().splitlines()
        totals = [row.split(",")[rows[0].split(",").index("total_step")] for row in rows[1:]]
        return best, list(filter(None, totals)), (folder / "outputs/steps.txt").read_text()

    resume(fixture, SCRIPTS["files"], tmp_path)
    run_in(tmp_path / "undisturbed", SCRIPTS["files"])
    assert files(tmp_path / "resumed") == files(tmp_path / "undisturbed")


@pytest.mark.parametrize("fixture", stored("finished", "finished-within-an-epoch"))
def test_finished_job_is_recognised_and_trains_no_more(fixture, tmp_path):
    script = SCRIPTS[fixture.name]
    assert resume(fixture, script, tmp_path).events() == [("result", script.result())]


@pytest.mark.parametrize("fixture", stored("finished-within-an-epoch"))
def test_job_that_a_limit_cut_short_goes_on_within_its_epoch(fixture, tmp_path):
    run = resume(fixture, SCRIPTS["finished"], tmp_path)
    assert run["start"] == 6
    assert_continues(run, SCRIPTS["finished"].launch().ok(), 6, 1)


@pytest.mark.parametrize("fixture", stored("two-ranks"))
def test_job_of_two_ranks_with_adam_and_batch_norm(fixture, tmp_path):
    """The job is TWO_RANKS, killed at step 7, with one file in `outputs`."""
    expected = json.loads((fixture / "expected.json").read_text())
    assert [found.step for found in list_checkpoints(fixture / JOB)] == [6]
    checkpoint = load_checkpoint(fixture / JOB)
    assert digest([checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]]) == expected["state"]
    run = resume(fixture, TWO_RANKS, tmp_path)
    assert run["start"] == 6
    assert CAVEAT not in run.output
    assert (tmp_path / "resumed/outputs/note.txt").read_text() == "kept"
    # Not to the bit, since this may be another processor.
    torch.testing.assert_close(
        [run[key][4]["loss_step"] for key in expected["losses"]], list(expected["losses"].values()), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("fixture", stored("finished-with-adam"))
def test_finished_job_with_adam_and_batch_norm(fixture, tmp_path):
    expected = json.loads((fixture / "expected.json").read_text())["result"]
    assert resume(fixture, Script(), tmp_path).events() == [("result", expected)]


def test_every_format_version_has_fixtures(tmp_path):
    def versions(folder):
        return {json.loads(path.read_text())["manifest"]["format"] for path in folder.rglob("manifest.json")}

    SCRIPTS["finished"].launch(tmp_path).ok()
    (current,) = versions(tmp_path)
    assert list(map(versions, FORMATS)) == [{version} for version in range(1, current + 1)]
