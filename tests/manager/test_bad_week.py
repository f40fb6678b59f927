"""Sequences of attempts that end badly: nothing good is lost, the store stays bounded, and the user is told."""

import math
import shutil

import pytest
import torch
from omegaconf import OmegaConf

from lightning_preempt import (
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    ShardedCheckpointIO,
    StoreError,
    load_checkpoint,
)
from lightning_preempt._store.backends import Folder
from lightning_preempt._store.chunks import ChunkStore
from lightning_preempt._store.fingerprints import FingerprintStore
from tests.cli.test_command import run
from tests.support.attempts import open_job, save, start_attempt, weights
from tests.support.damage import contents, flip, folders, truncate
from tests.support.training import JOB, At, Script, kill_at, steps

SHARD = "rank0-shared0.safetensors"


def drop_empty_files(dirpath):
    for path, data in contents(dirpath).items():
        if not data:
            path.unlink()


def die_in_save(manager, step):
    """Leaves what a kill just before the manifest would: shards, a synced file's chunk and a fingerprint."""
    folder = manager.job.folder(name := save_urgently(manager, step))
    for file in ("COMMITTED", "manifest.json"):
        folder.delete(file)
    chunks = ChunkStore(manager.job.store)
    chunks.begin_round(manager.attempt, lambda: None)
    chunks.put(lambda *_: b"x", 1)
    FingerprintStore(manager.job.store).put(name, 0, "batch", {})


def save_urgently(manager, step, value=0.0):
    weight = torch.tensor([value])
    pending = manager.save({"global_step": step, "weights": weights(step), "w": weight}, {"step": step}, [weight])
    pending.hurry()
    pending.start()
    manager.wait()
    return manager.status().committed


def test_copy_without_empty_files_resumes_and_keeps_its_older_checkpoints(tmp_path):
    save(start_attempt(tmp_path)[0], 2, 4, 6)
    drop_empty_files(tmp_path)
    assert run("status", tmp_path / JOB, "--json")["resumes_from"]["step"] == 6
    assert load_checkpoint(folders(tmp_path)[1])["global_step"] == 4
    flip(folders(tmp_path)[0] / SHARD)
    manager, step = start_attempt(tmp_path)
    save(manager, 5)
    assert (step, steps(tmp_path)) == (4, [5, 4, 2])


def test_each_training_of_such_a_copy_is_found_after_another_has_gone_on(tmp_path):
    save(start_attempt(tmp_path)[0], 2)
    drop_empty_files(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_preempt._store.job.Job.put_back_markers", lambda *_: None)
        second = open_job(tmp_path)
        assert second.load_latest(fit=2) is None
        second.claim({})
        save(second, 9)
    assert start_attempt(tmp_path)[1] == 2


def test_such_a_copy_with_nothing_whole_stops_and_deletes_nothing(tmp_path):
    save(start_attempt(tmp_path)[0], 2)
    drop_empty_files(tmp_path)
    flip(folders(tmp_path)[0] / SHARD)
    before = contents(tmp_path)
    with pytest.raises(DamagedCheckpointError):
        start_attempt(tmp_path)
    assert before.items() <= contents(tmp_path).items()


def test_first_save_with_a_torn_manifest_is_only_unfinished(tmp_path):
    save(start_attempt(tmp_path)[0], 2)
    truncate(folders(tmp_path)[0] / "manifest.json")
    drop_empty_files(tmp_path)
    assert (steps(tmp_path), start_attempt(tmp_path)[1]) == ([], 0)


@pytest.mark.parametrize("error", [MemoryError, ImportError, TypeError, KeyError, RuntimeError, RecursionError])
@pytest.mark.parametrize(
    "where", ["omegaconf.OmegaConf.create", "lightning_preempt._io.assembly._allocate", "json.loads"]
)
def test_failure_of_the_environment_is_no_damage(tmp_path, error, where, monkeypatch):
    def fail(*_, **__):
        raise error

    manager, _ = start_attempt(tmp_path)
    for step in (1, 2):
        manager.save({"config": OmegaConf.create({"step": step}), "w": weights(step)}, {"step": step}).start()
    manager.wait()
    before, again = contents(tmp_path), open_job(tmp_path, on_corrupt="restart")
    with monkeypatch.context() as patch:
        patch.setattr(where, fail)
        with pytest.raises((IncompatibleCheckpointError, error)):
            again.load_latest()
    assert before.items() <= contents(tmp_path).items()
    assert again.load_latest().state["config"].step == 2


def test_torn_saves_do_not_pile_up(tmp_path):
    save(start_attempt(tmp_path)[0], 2)
    for _ in range(6):
        manager, step = start_attempt(tmp_path)
        die_in_save(manager, 4)
    held = {name: len(list((tmp_path / JOB / name).iterdir())) for name in ("_checkpoints", "_files", "_fingerprints")}
    assert (step, held) == (2, {"_checkpoints": 3, "_files": 2, "_fingerprints": 2})


def test_save_that_the_previous_attempt_is_still_making_is_left_alone(tmp_path):
    die_in_save(start_attempt(tmp_path)[0], 1)
    before = contents(tmp_path)
    start_attempt(tmp_path)
    assert before.items() <= contents(tmp_path).items()


def test_saves_on_a_signal_alone_are_pruned(tmp_path):
    for step in range(1, 7):
        save_urgently(start_attempt(tmp_path, keep_last=2)[0], step)
    assert steps(tmp_path) == [6, 5, 4]


def test_job_that_diverges_in_every_attempt_keeps_its_healthy_checkpoint_in_bounded_room(tmp_path, caplog):
    save(start_attempt(tmp_path)[0], 1)
    for _ in range(7):
        manager, step = start_attempt(tmp_path, keep_last=2)
        save_urgently(manager, 9, math.nan)
    assert (step, steps(tmp_path)) == (1, [9, 9, 9, 1])
    assert "their weights are not finite" in caplog.text
    assert "their weights are not finite" in run("status", tmp_path / JOB)


def test_plugins_torn_saves_do_not_pile_up(tmp_path, monkeypatch):
    io, write = ShardedCheckpointIO(), Folder._write

    def torn(self, path, chunks):
        if path.endswith("manifest.json"):
            raise PermissionError
        write(self, path, chunks)

    monkeypatch.setattr(Folder, "_write", torn)
    for _ in range(5):
        io.save_checkpoint({"w": weights(1)}, tmp_path)
        with pytest.raises(StoreError):
            io.wait()
    assert len(list((tmp_path / "_checkpoints").iterdir())) == 2


def crash(dirpath):
    start_attempt(dirpath)[0].record_end("failed with OutOfMemoryError", 7, {"seconds": 1, "saving_seconds": 0})


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda dirpath: open_job(dirpath).load_latest(), "before their first step"),
        (start_attempt, "before their first save"),
        (crash, "failed with OutOfMemoryError at step 7"),
        (lambda dirpath: die_in_save(start_attempt(dirpath)[0], 4), "too slow for the time between two kills"),
    ],
)
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_three_attempts_in_vain_get_a_warning_with_the_cause(tmp_path, attempt, cause, has_checkpoint, caplog):
    if has_checkpoint:
        save(start_attempt(tmp_path)[0], 2)
    attempt(tmp_path)
    attempt(tmp_path)
    assert run("status", tmp_path / JOB, "--json")["no_progress"] is None
    attempt(tmp_path)
    assert "progress" not in caplog.text
    warning = run("status", tmp_path / JOB, "--json")["no_progress"]
    assert "no progress: 3 attempts" in warning
    assert cause in warning
    assert warning in run("status", tmp_path / JOB)
    manager, _ = start_attempt(tmp_path)
    assert caplog.text.count(warning) == 1
    save_urgently(manager, 5)
    assert run("status", tmp_path / JOB, "--json")["no_progress"] is None
    assert not manager.job.history().launches


def test_launch_that_dies_in_a_start_hook_counts_and_one_that_finds_the_job_finished_does_not(tmp_path):
    for _ in range(3):
        Script().launch(tmp_path, At(0, lambda _: 1 / 0, "on_fit_start")).ends_with(1)
    assert "before their first step" in Script().launch(tmp_path).ok().output
    before = contents(tmp_path)
    assert "progress" not in Script().launch(tmp_path).ok().output
    assert contents(tmp_path) == before


def test_retry_that_finds_no_trace_of_the_job_speaks_of_the_mount(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_BATCH_JOB_ATTEMPT", "1")
    assert "has run before" not in Script().launch(tmp_path, kill_at(2)).killed().output
    monkeypatch.setenv("AWS_BATCH_JOB_ATTEMPT", "2")
    assert "has run before" not in Script().launch(tmp_path, kill_at(3)).killed().output
    shutil.rmtree(tmp_path / JOB)
    assert "that its mount is there" in Script().launch(tmp_path, kill_at(2)).killed().output
