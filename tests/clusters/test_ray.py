import os

from tests.support.commands import ROOT, Command


def test_killed_trial_falls_back_and_finishes_exactly(tmp_path):
    # Without this file in its home, Ray asks the metadata addresses which cloud it is on, usage statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}/.tools/ray",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Takes loopback as its address, without a probe.
        "SLURM_JOB_ID": "1",
    }
    run = Command("-m", "tests.clusters.tune", tmp_path, cwd=tmp_path, **environment).ok()
    assert (run["start"], run["exact"]) == ([0, 4], [True, True])
    assert [name.startswith("sweep-") for name in os.listdir(tmp_path / "store")] == [True, True]
