"""`lightning-preempt rehearse` on real commands. `make test-launchers` runs those that launch Python many times."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

from lightning_preempt._checks.plan import VARIABLE
from lightning_preempt._cli.rehearsal import interrupts
from tests.cli.test_command import run
from tests.lightning.test_launchers import settings, torchrun
from tests.support import marks
from tests.support.commands import TRAIN
from tests.support.servers import free_port
from tests.support.waiting import wait_until

HYDRA_SCRIPT = """
import hydra, lightning as L
from tests.support.train import Model

@hydra.main(".", "config", version_base=None)
def main(config):
    L.seed_everything(config.seed)
    hydra.utils.instantiate(config.trainer, _convert_="all").fit(Model())

main()
"""


@pytest.fixture
def start(tmp_path):
    """Afterwards, no process of the rehearsal is left, and no file."""
    with tempfile.TemporaryDirectory() as temporary:

        def start(*arguments):
            return subprocess.Popen(
                [sys.executable, "-m", "lightning_preempt._cli", "rehearse", *map(str, arguments)],
                cwd=tmp_path,
                env={**os.environ, "TMPDIR": temporary, "MASTER_ADDR": "127.0.0.1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )

        yield start
        processes = psutil.process_iter(["environ"])
        assert [each for each in processes if temporary in (each.info["environ"] or {}).get(VARIABLE, "")] == []
        assert [name for name in os.listdir(temporary) if not name.startswith("torchinductor")] == []


def assert_exact(start, *command, ranks=1):
    process = start("--steps=3", "--json", "--", sys.executable, *command)
    output, progress = process.communicate()
    assert process.returncode == 0, progress
    result = json.loads(output)
    assert (result["verdict"], result["steps"], result["ranks"]) == ("exact", 3, ranks)
    assert [(each["signal"], each["step"]) for each in result["resumes"]] == [("SIGKILL", 1), ("SIGTERM", 2)]
    assert "5. Resumed, to the end" in progress


@marks.launchers
def test_lightning_cli(start, tmp_path):
    trainer = {
        "max_epochs": -1,
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs", "version": 0}},
        "callbacks": [
            {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "best", "every_n_train_steps": 1}},
            {"class_path": "lightning_preempt.PreemptCheckpoint", "init_args": {"dirpath": "s3://real/runs"}},
        ],
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"trainer": trainer, "seed_everything": 1}))
    assert_exact(start, TRAIN, "fit", "--config", "mine.yaml")
    assert os.listdir(tmp_path) == ["mine.yaml"]


@marks.launchers
@pytest.mark.parametrize(("strategy", "package"), [("ddp", "pytorch_lightning"), ("ddp_spawn", "lightning.pytorch")])
def test_lightnings_launchers(start, tmp_path, strategy, package, monkeypatch):
    monkeypatch.setenv("PACKAGE", package)
    assert_exact(start, TRAIN, settings(dirpath="real", devices=2, strategy=strategy), ranks=2)
    assert os.listdir(tmp_path) == []


@marks.launchers
def test_torchrun(start):
    launcher = torchrun(f"--master-port={free_port()}", "--nproc-per-node=2", "--max-restarts=3")
    assert_exact(start, *launcher, TRAIN, settings(dirpath="real", devices=2, strategy="ddp"), ranks=2)


@marks.launchers
def test_hydra_under_ddp(start, tmp_path):
    callback = {"_target_": "lightning_preempt.PreemptCheckpoint", "dirpath": str(tmp_path / "real")}
    trainer = {"_target_": "lightning.Trainer", "accelerator": "cpu", "max_epochs": -1, "callbacks": [callback]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"seed": 0, "trainer": trainer}))
    (tmp_path / "train.py").write_text(HYDRA_SCRIPT)
    assert_exact(start, "train.py", "seed=5", "+trainer.devices=2", "hydra.job.chdir=true", ranks=2)
    assert sorted(os.listdir(tmp_path)) == ["config.yaml", "outputs", "train.py"]
    assert not list(tmp_path.rglob("lightning_logs"))


def test_endless_script_without_the_callback_is_stopped(start, tmp_path):
    program = "import pytorch_lightning as pl, tests.support.train as t; pl.Trainer(max_epochs=-1).fit(t.Model())"
    process = start(f'PACKAGE=pytorch_lightning {sys.executable} -c "{program}"')
    assert "has no PreemptCheckpoint" in process.communicate()[1]
    assert process.returncode == 6
    assert os.listdir(tmp_path) == []


@marks.launchers
def test_shared_memory_of_a_killed_script_is_freed(start):
    program = """import torch, lightning as L, tests.support.train as t
torch.multiprocessing.set_sharing_strategy("file_system")
shared = torch.ones(9).share_memory_()
print("SHARED", shared.untyped_storage()._share_filename_cpu_()[1].decode())
L.Trainer().fit(t.Model())"""
    name = start("--", sys.executable, "-c", program).communicate()[1].partition("SHARED /")[2].split()[0]
    assert name.startswith("torch_")
    assert not Path("/dev/shm", name).exists()


def test_signal_waits_for_the_clean_up():
    def clean_up():
        with interrupts.as_keyboard_interrupts(), interrupts.deferred():
            signal.raise_signal(signal.SIGTERM)
            done.append(True)

    done = []
    with pytest.raises(KeyboardInterrupt):
        clean_up()
    assert done


def test_failing_command_shows_its_output_as_text(start):
    program = "import sitecustomize; print('\\x1b]0;title\\a', sitecustomize.LeftLoopback); exit(7)"
    process = start("--json", sys.executable, "-c", program, "--steps=none")
    output, errors = process.communicate()
    assert (process.returncode, json.loads(output)["verdict"]) == (5, "failed")
    assert "\\x1b]0;title\\x07 <class 'sitecustomize.LeftLoopback'>" in errors  # The script's own one has run too.
    assert "ended with status 7" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_nothing(start, tmp_path, number):
    orphan = "import os, time; os.fork() and os._exit(0); os.setsid(); open('ready', 'w'); time.sleep(99)"
    process = start(
        "--store=mount", "--", "sh", "-c", f'trap "" TERM INT; "$0" -c "{orphan}"; sleep 99', sys.executable
    )
    wait_until(Path(tmp_path, "ready").exists)
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert os.listdir(tmp_path) == ["ready"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "Missing argument"),
        ([" "], 2, "Give the command"),
        (["--steps=1", "true"], 2, "--steps"),
        (["--store=https://example.com/runs", "true"], 2, "--store is a web address"),
        (["--store=/dev/null/runs", "true"], 3, "Choose another --store"),
        (["no-such-train.py"], 5, "as in: python train.py"),
        (["true"], 6, "without a fit"),
    ],
)
def test_mistakes(arguments, code, words):
    assert words in run("rehearse", *arguments, code=code)
