import os

from tests.support.commands import ROOT, Command


def run_with_ray(module, tmp_path):
    # Without this file in its home, Ray asks the metadata addresses which cloud it is on, usage statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}/.tools/ray",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Takes loopback as its address, without a probe.
        "SLURM_JOB_ID": "1",
    }
    return Command("-m", module, tmp_path, cwd=tmp_path, **environment).ok()


def test_population_based_training_keeps_its_exploits_and_its_paused_trials(tmp_path):
    run = run_with_ray("tests.clusters.population", tmp_path)
    starts = [start for trial in run["starts"] for start in trial]
    handed_in = [start for start in starts if start["handed_in"]]
    assert all(start["began_with"] == start["handed_in"] for start in handed_in)
    assert {start["is_of_other_trial"] for start in handed_in} == {False, True}
    assert [start["began_with"][0] for start in starts if start["was_killed"]] == [14]


def test_killed_trial_falls_back_and_finishes_exactly(tmp_path):
    run = run_with_ray("tests.clusters.tune", tmp_path)
    assert (run["start"], run["exact"]) == ([0, 4], [True, True])
    assert [name.startswith("sweep-") for name in os.listdir(tmp_path / "store")] == [True, True]
