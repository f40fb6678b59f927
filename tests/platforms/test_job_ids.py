import os
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_preempt import ConfigurationError, PreemptCheckpoint, job_id
from lightning_preempt._platforms import command
from lightning_preempt._platforms.job_ids import folder_name
from tests.support.processes import Launch
from tests.support.training import Script, steps

ARRAY = "SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=2"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", None),
        ("LIGHTNING_PREEMPT_JOB_ID=mine SKYPILOT_TASK_ID=sky SLURM_JOB_ID=1", "mine"),
        ("LIGHTNING_PREEMPT_JOB_ID= SLURM_JOB_ID=1", "1"),
        ("SKYPILOT_TASK_ID=sky-managed-1 SLURM_JOB_ID=1", "sky-managed-1"),
        ("AZUREML_RUN_ID=run AZUREML_ROOT_RUN_ID=root AZ_BATCH_JOB_ID=b AZ_BATCH_TASK_ID=t", "run"),
        ("AZ_BATCH_JOB_ID=b AZ_BATCH_TASK_ID=t", "b_t"),
        ("CLOUD_ML_JOB_ID=12", "12"),
        ("CLOUD_ML_JOB_ID=12 CLOUD_ML_TRIAL_ID=3", "12_3"),
        ("BATCH_JOB_UID=u BATCH_TASK_INDEX=1", "u_1"),
        ("BATCH_JOB_UID=u BATCH_TASK_INDEX=1 BATCH_HOSTS_FILE=/etc/cloudbatch-taskgroup-hosts", "u"),
        ("TRAINING_JOB_NAME=sage", "sage"),
        ("AWS_BATCH_JOB_ID=abc#1", "abc"),
        ("AWS_BATCH_JOB_ID=abc:4", folder_name("abc:4")),
        ("SLURM_JOB_ID=8841 TORCHELASTIC_RUN_ID=x", "8841"),
        ("SLURM_JOB_ID=8841 SLURM_CLUSTER_NAME=north", "north-8841"),
        (ARRAY, "7_2"),
        (f"{ARRAY} LIGHTNING_PREEMPT_JOB_ID=mine", "mine-task2"),
        *(
            (f"LIGHTNING_PREEMPT_JOB_ID=mine {variable}=3", "mine-task3")
            for variable in ("AWS_BATCH_JOB_ARRAY_INDEX", "PBS_ARRAY_INDEX", "AZ_BATCH_TASK_ID", "JOB_COMPLETION_INDEX")
        ),
        ("LIGHTNING_PREEMPT_JOB_ID=mine JOB_COMPLETION_INDEX=3 GROUP_WORLD_SIZE=4", "mine"),
        ("LIGHTNING_PREEMPT_JOB_ID=mine AZUREML_RUN_ID=run AZ_BATCH_TASK_ID=t", "mine"),
        ("LSB_JOBID=5 LSB_JOBINDEX=0", "5"),
        ("LSB_JOBID=5 LSB_JOBINDEX=2", "5_2"),
        ("PBS_JOBID=5.server", "5.server"),
        ("TORCHELASTIC_RUN_ID=mine", "mine"),
        ("TORCHELASTIC_RUN_ID=none", None),
        ("TORCHELASTIC_RUN_ID=0", None),
        ("TORCHELASTIC_RUN_ID=3f2a9c1e-0b7d-4c55-9e21-7a6b5c4d3e2f", None),
        ("RAY_JOB_ID=01000000", None),
        ("SLURM_JOB_ID=1 WANDB_SWEEP_ID=s WANDB_RUN_ID=r", "s-r"),
        ("SLURM_JOB_ID=1 WANDB_RUN_ID=new-at-each-launch", "1"),
    ],
)
def test_id_is_detected(environment, expected, monkeypatch):
    expected = expected or job_id()  # The command's.
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    assert job_id() == expected
    assert PreemptCheckpoint("/runs").job_url == f"/runs/{expected}"
    assert PreemptCheckpoint("/runs", job_id="given").job_url == "/runs/given"


def test_id_that_spark_gives_every_job_counts_only_where_the_user_sets_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    (tmp_path / "0/_attempts").mkdir(parents=True)
    with pytest.raises(ConfigurationError, match="No job ID was found"):
        PreemptCheckpoint("s3://bucket/runs")
    monkeypatch.setenv("LIGHTNING_PREEMPT_JOB_ID", "0")
    assert PreemptCheckpoint(tmp_path).job_url == f"{tmp_path}/0"


def test_id_with_an_unexpanded_variable_is_refused_unless_it_is_an_argument_or_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_PREEMPT_JOB_ID", "$(POD_NAME)")
    Script().launch(tmp_path, job_id=None).refused("$(POD_NAME) in the job ID", "Correct LIGHTNING_PREEMPT_JOB_ID")
    assert "$(POD_NAME) in the job ID" in Script().launch(tmp_path, job_id="$(POD_NAME)").ok().output
    assert "where it had finished" in Script().launch(tmp_path, job_id=None).ok().output


def test_log_line_names_the_id_and_its_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINING_JOB_NAME", "sage")
    assert "job sage (SageMaker's TRAINING_JOB_NAME)" in Script().launch(tmp_path, job_id=None).ok().output


def test_rank_zero_decides_the_id(tmp_path):
    def main():
        os.environ["LIGHTNING_PREEMPT_JOB_ID"] = f"rank{os.environ['LOCAL_RANK']}"
        Script(ranks=2).main(tmp_path, job_id=None)

    Launch(main, ranks=2).ok()
    assert os.listdir(tmp_path) == ["rank0"]
    assert steps(tmp_path, "rank0") == [6, 5, 4]


def test_hydra_multirun_keeps_trials_apart(tmp_path):
    program = """import hydra, lightning_preempt
@hydra.main(version_base=None)
def main(config):
    print("ID", lightning_preempt.job_id())
main()"""
    (tmp_path / "sweep.py").write_text(program)
    run = subprocess.run(
        [sys.executable, "sweep.py", "-m", "+lr=1,2"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert re.findall(r"ID sweep-\w{8}-(.*)", run.stdout) == ["hydra0", "hydra1"]


@given(st.text(min_size=1) | st.sampled_from(["..", ".", "../x", "a/b", "_checkpoints", "a.", "x" * 300, "a\n"]))
def test_any_id_is_one_safe_folder_that_no_other_id_gets(key):
    name = folder_name(key)
    assert name[0].isalnum()
    assert len(name) <= 200
    assert set(name) <= set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-=")
    assert name == key or folder_name(name) != name
    assert name != folder_name(f"{key}/")


def test_arguments_of_rays_worker_are_no_part_of_the_command(monkeypatch):
    def digests(script):
        monkeypatch.setattr("__main__.__file__", script, raising=False)
        for number in (1, 2):
            monkeypatch.setattr("sys.argv", [script, f"--worker-launch-time-ms={number}"])
            yield command.digest()

    assert [len(set(digests(each))) for each in ("/lib/ray/_private/workers/default_worker.py", "train.py")] == [1, 2]
