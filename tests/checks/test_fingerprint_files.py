"""When fingerprints are taken, stored and deleted, and that none of it can harm the job."""

import os
import time

import pytest
from torch.utils.data import DataLoader

from lightning_preempt._session import recorder, resume_check
from lightning_preempt._store.backends import Folder
from tests.checks.test_resume_check import Hidden, fingerprints, interrupt, verdict
from tests.cli.test_command import run as command
from tests.support.damage import flip, truncate
from tests.support.processes import note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Samples, Script, steps

EVERY = {"every_n_train_steps": 6}


@pytest.mark.parametrize("damage", [flip, truncate, os.remove])
def test_torn_or_missing_fingerprint_is_no_damage(tmp_path, damage):
    interrupt(Script(), tmp_path)
    for path in fingerprints(tmp_path):
        damage(path)
    command("verify", tmp_path)
    assert "There is nothing to compare" in verdict(Script(), tmp_path)
    assert command("status", tmp_path / JOB, "--json")["attempts"][1]["check"] == "unchecked"


def test_fingerprints_go_with_their_checkpoints(tmp_path):
    def left():
        return sorted({int(path.name.split("step")[1].split("-")[0]) for path in fingerprints(tmp_path)})

    Script().launch(tmp_path, every_n_train_steps=2).ok()
    assert left() == [8, 10]
    command("prune", tmp_path, "--keep=2", "--yes")
    assert left() == [10]
    command("prune", tmp_path / JOB, "--delete-job", "--yes")
    assert not (tmp_path / JOB).exists()


def test_only_the_step_after_a_save_is_looked_at(tmp_path):
    def count_digests():
        digest = recorder.digest_batch
        recorder.digest_batch = lambda *arguments: (note("digest"), digest(*arguments))[1]

    keys = [
        key for key, _ in Script(val=None).launch(tmp_path, before=count_digests, every_n_train_steps=5).ok().events()
    ]
    assert [keys[at + 1] for at, key in enumerate(keys) if key == "digest"] == ["batch 1.1", "batch 2.2"]


def failing_fingerprints():
    write = Folder._write
    Folder._write = lambda *args: os.mkdir("/") if "_fingerprints" in args[1] else write(*args)


@pytest.mark.parametrize("fault", [failing_fingerprints, lambda: setattr(recorder, "digest_batch", None)])
def test_fingerprint_that_fails_does_not_touch_training(tmp_path, fault):
    assert_continues(Script().launch(tmp_path, before=fault, **EVERY).ok(), Script().launch().ok(), 0, 1)
    assert steps(tmp_path) == [12, 6]


@pytest.mark.parametrize("fate", ["hangs", "fails"])
def test_preemption_commits_before_it_fetches_and_bears_a_loader_that_is_gone(tmp_path, fate):
    class Gone(Samples):
        def __getitem__(self, index):
            while Hidden.count:
                note("committed", steps(tmp_path))
                if fate == "fails":
                    raise RuntimeError
                try:
                    time.sleep(1000)
                except Exception:
                    continue
            return super().__getitem__(index)

    def be_impatient():
        resume_check.FETCH_SECONDS = 0.3

    script = Script(
        train=lambda: DataLoader(Gone(), 4), callbacks=lambda: [At(6, lambda _: setattr(Hidden, "count", 1))]
    )
    run = interrupt(script, tmp_path, "term", before=be_impatient)
    assert run["committed"] == [6]
    assert "Traceback" not in run.output
    assert "nothing to compare" in verdict(Script(train=lambda: DataLoader(Samples(), 4)), tmp_path)
