"""A real one-node SLURM."""

import json
import os
import shlex
import socket
import subprocess
import sys

import pytest

from tests.support.commands import TRAIN, Command, reported
from tests.support.training import steps
from tests.support.waiting import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=60
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname()))
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [
        f"--{name}={folder}/{file}"
        for name, file in [("socket", "munge.socket"), ("key-file", "key"), ("pid-file", "pid"), ("seed-file", "seed")]
    ]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    try:
        wait_until((folder / "munge.socket").exists)
        daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle")
        yield
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        del os.environ["SLURM_CONF"]


def submit(folder, *options, ranks=1, fate=""):
    settings = {"dirpath": str(folder / "store"), "devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}
    command = f"FATE='{fate}' MASTER_ADDR=127.0.0.1 srun {shlex.join([sys.executable, TRAIN, json.dumps(settings)])}"
    output = [f"--chdir={folder}", "--output=%j.out", "--open-mode=append"]
    return slurm("sbatch", "--parsable", f"--ntasks-per-node={ranks}", *output, *options, "--wrap", command)


def output(folder):
    return "".join(path.read_text() for path in folder.glob("*.out"))


def await_empty_queue():
    wait_until(lambda: not slurm("squeue", "-h"), 120)


def test_warning_signal_requeues_and_the_job_finishes_exactly(tmp_path):
    job = submit(tmp_path, "--requeue", ranks=2, fate="await signal")
    wait_until(lambda: reported(output(tmp_path), "waiting"))
    slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: slurm("squeue", "-h", "-o", "%T") == "PENDING")
    # Sooner than its two minutes, but not in the second in which its credential was revoked.
    slurm("scontrol", "update", f"jobid={job}", "starttime=now+3")
    await_empty_queue()
    calm = Command(TRAIN, json.dumps({"devices": 2, "strategy": "ddp_fork"}), cwd=tmp_path).ok()
    assert reported(output(tmp_path), "start") == [0, 6]
    assert reported(output(tmp_path), "weights") == calm["weights"]
    assert f"Resuming job test-{job} (SLURM's SLURM_JOB_ID)" in output(tmp_path)
    assert "Restarts=1 " in slurm("scontrol", "show", "job", job)


def test_scancel_saves_and_does_not_requeue(tmp_path):
    job = submit(tmp_path, "--requeue", fate="await signal")
    wait_until(lambda: reported(output(tmp_path), "waiting"))
    slurm("scancel", job)
    await_empty_queue()
    assert steps(tmp_path / "store", f"test-{job}")[0] == 6
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job)


def test_job_that_exits_within_a_preemptions_grace_time_is_requeued(tmp_path):
    job = submit(tmp_path, "--requeue", "--exclusive", fate="await signal")
    wait_until(lambda: reported(output(tmp_path), "waiting"))
    slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap", "true")
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") in ("PENDING", ""))
    slurm("scontrol", "update", f"jobid={job}", "starttime=now+3")
    await_empty_queue()
    assert reported(output(tmp_path), "start") == [0, 6]
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)


def test_job_saves_and_stops_before_its_time_limit_with_no_signal(tmp_path):
    job = submit(tmp_path, "--time=1", fate="await signal")
    await_empty_queue()
    assert "Step 6 is committed. Exiting with 143, before the time limit" in output(tmp_path)
    assert "DUE TO TIME LIMIT" not in output(tmp_path)
    assert steps(tmp_path / "store", f"test-{job}")[0] == 6
    assert "Restarts=0 " in slurm("scontrol", "show", "job", job)


def test_array_tasks_are_kept_apart(tmp_path):
    job = submit(tmp_path, "--array=0-1%1")
    await_empty_queue()
    assert reported(output(tmp_path), "start") == [0, 0]
    assert sorted(os.listdir(tmp_path / "store")) == [f"test-{job}_0", f"test-{job}_1"]
