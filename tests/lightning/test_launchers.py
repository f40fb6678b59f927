"""The same command, run twice, under each way of launching."""

import json
import os
import signal

import pytest

from tests.support import marks
from tests.support.commands import TRAIN, Command
from tests.support.servers import free_port
from tests.support.training import steps
from tests.support.waiting import wait_until

pytestmark = marks.launchers


def settings(**values):
    return json.dumps(values)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Of two ranks, undisturbed and without the callback."""
    return Command(TRAIN, settings(devices=2, strategy="ddp_fork"), cwd=tmp_path_factory.mktemp("calm")).ok()["weights"]


@pytest.mark.parametrize(
    ("strategy", "package", "fate", "code", "step"),
    [
        ("ddp", "lightning.pytorch", "term", 143, 6),
        ("ddp", "pytorch_lightning", "kill all", -signal.SIGKILL, 5),
        ("ddp_spawn", "pytorch_lightning", "term", -signal.SIGTERM, 6),
        ("ddp_spawn", "lightning.pytorch", "term parent", -signal.SIGTERM, 6),
    ],
)
def test_lightnings_launchers(tmp_path, weights, strategy, package, fate, code, step):
    command = [TRAIN, settings(dirpath="store", devices=2, strategy=strategy, plugin=strategy == "ddp_spawn")]
    first = Command(*command, cwd=tmp_path, PACKAGE=package, FATE=fate)
    first.ends_with(
        code, then=lambda: wait_until(lambda: steps(tmp_path / "store", *os.listdir(tmp_path / "store"))[:1] == [step])
    )
    assert "Traceback" not in first.output
    assert not first["after_fit"]
    second = Command(*command, cwd=tmp_path, PACKAGE=package, FATE=fate).ok()
    assert (second["start"], second["weights"], second["after_fit"][:1]) == ([step], weights, weights)


def torchrun(*options):
    return [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        "--rdzv-id=run7",
        *options,
    ]


def test_torchrun_restarts_after_a_rank_is_killed(tmp_path, weights):
    # Where a restart reuses the rendezvous store, gloo may dial a dead rank before any callback has run.
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    launcher = torchrun(*rendezvous, "--nproc-per-node=2", "--max-restarts=1")
    script = [TRAIN, settings(dirpath="store", devices=2, strategy="ddp")]
    run = Command(*launcher, *script, cwd=tmp_path, FATE="kill", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1").ok()
    assert (run["start"], run["weights"]) == ([0, 5], weights)
    assert "Resuming job run7 (torchrun's TORCHELASTIC_RUN_ID)" in run.output


def test_two_nodes_that_share_only_the_store(tmp_path, weights, open_place):
    place = open_place("s3")

    def start_nodes(attempt):
        port, nodes = free_port(), []
        for node in range(2):
            (disk := tmp_path / f"attempt{attempt}-node{node}").mkdir()
            launcher = torchrun(f"--master-port={port}", "--nnodes=2", f"--node-rank={node}")
            script = [TRAIN, settings(dirpath=place.url, devices=1, num_nodes=2, strategy="ddp")]
            environment = {"FSSPEC_S3": json.dumps(place.options), "TMPDIR": str(disk), "FATE": "await signal"}
            nodes.append(Command(*launcher, *script, cwd=disk, **environment))
        return nodes

    first, second = start_nodes(1)
    try:
        wait_until(lambda: second["waiting"] or second.process.poll())
        second.process.terminate()
    finally:
        assert "Step 6 is committed" in first.ends_with(1).output
        second.ends_with(1)
    first, second = start_nodes(2)
    second.ok()
    assert (first.ok()["start"], first["weights"]) == ([6], weights)
