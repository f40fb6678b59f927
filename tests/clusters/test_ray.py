import os

from tests.support.commands import ROOT, Command


def test_killed_trial_falls_back_and_finishes_exactly(tmp_path):
    path = f"{os.environ['PYTHONPATH']}:{ROOT}/.tools/ray"
    run = Command("-m", "tests.clusters.tune", tmp_path, cwd=tmp_path, PYTHONPATH=path, SLURM_JOB_ID="1").ok()
    assert (run["start"], run["exact"]) == ([0, 4], [True, True])
    assert [name.startswith("sweep-") for name in os.listdir(tmp_path / "store")] == [True, True]
