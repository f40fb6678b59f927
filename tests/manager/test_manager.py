"""A job's checkpoints, with no Trainer."""

import errno
import math
import threading
from pathlib import Path

import pytest
import torch

from lightning_preempt import DamagedCheckpointError, PreemptCheckpoint, StoreError, SupersededError
from lightning_preempt._artifacts.restorer import ArtifactRestorer
from lightning_preempt._store.backends import Folder
from tests.support.attempts import open_job, save, start_attempt, weights
from tests.support.damage import contents, empty, flip, folders, make_newer, truncate
from tests.support.training import JOB, steps

SHARD = "rank0-shared0.safetensors"


@pytest.fixture
def killed(tmp_path):
    """Has checkpoints at steps 6, 4 and 2."""
    save(start_attempt(tmp_path)[0], 2, 4, 6)
    return tmp_path


def test_creating_dirpath_is_logged_once(tmp_path, caplog):
    save(start_attempt(tmp_path / "new")[0], 1)
    open_job(tmp_path / "new", job_id="other")
    assert caplog.text.count("the mount is missing") == 1


def test_numbering_continues_and_nothing_is_overwritten(killed):
    before = contents(killed)
    save(start_attempt(killed, keep_last=50)[0], 8)
    assert before.items() <= contents(killed).items()
    assert [folder.name.split("-")[1::3] for folder in folders(killed)[:2]] == [
        ["attempt2", "seq4"],
        ["attempt1", "seq3"],
    ]


@pytest.mark.parametrize("file", [SHARD, "rank0-state.json", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, truncate, empty, Path.unlink])
def test_damaged_checkpoint_is_named_and_passed_over(killed, file, damage, caplog):
    damage(folders(killed)[0] / file)
    manager, step = start_attempt(killed)
    assert f"Checkpoint at step 6 is damaged: {file}" in caplog.text
    assert (step, manager.search.steps_lost) == (4, 2)


def test_folder_without_its_marker_is_an_unfinished_save(killed, caplog):
    unfinished = folders(killed)[0]
    (unfinished / "COMMITTED").unlink()
    manager, step = start_attempt(killed, keep_last=50)
    save(manager, 5)
    assert step == 4
    assert "damaged" not in caplog.text
    assert not unfinished.exists()


def test_max_rollback_steps(killed):
    for folder in folders(killed)[:2]:
        flip(folder / SHARD)
    with pytest.raises(DamagedCheckpointError, match="max_rollback_steps=3"):
        start_attempt(killed, max_rollback_steps=3)
    assert start_attempt(killed, max_rollback_steps=4)[1] == 2


def test_damaged_checkpoints_do_not_count_as_kept(killed):
    flip(folders(killed)[0] / SHARD)
    save(start_attempt(killed)[0], 5)
    assert steps(killed) == [5, 4, 2]


def test_pruning_spares_newer_formats_and_foreign_files(killed):
    middle, oldest = folders(killed)[1:]
    make_newer(oldest)
    (middle / "notes.txt").write_text("mine")
    (middle.parent / "README").write_text("mine")
    save(start_attempt(killed, keep_last=1)[0], 12)
    assert steps(killed) == [12, 2]
    assert [path.name for path in middle.iterdir()] == ["notes.txt"]
    assert (middle.parent / "README").exists()


def test_jobs_and_names_are_kept_apart(killed):
    for other in ({"job_id": f"{JOB}1"}, {"name": "_checkpoints"}):
        manager, step = start_attempt(killed, **other)
        save(manager, 12)
        assert step == 0
    assert start_attempt(killed)[1] == 6


@pytest.mark.parametrize(
    ("values", "resumed", "kept"),
    [
        ([0, -math.inf], 2, [2, 1]),
        ([0, *[-math.inf] * 3], 4, [4, 3]),
        ([0, -math.inf, math.nan], 1, [3, 2, 1]),
        ([0, *[-math.inf] * 2, *[math.nan] * 3], 3, [6, 5, 3]),
    ],
    ids=str,
)
def test_infinite_weights_are_meant_unless_nan_follows_at_once(tmp_path, values, resumed, kept):
    manager, _ = start_attempt(tmp_path, keep_last=2)
    for step, value in enumerate(values, 1):
        weight = torch.tensor([1, value], dtype=torch.float32)
        manager.save({"step": step, "weight": weight}, {"step": step}, [weight]).start()
    manager.wait()
    assert (open_job(tmp_path).load_latest().state["step"], steps(tmp_path)) == (resumed, kept)


def test_only_a_claim_supersedes_a_live_attempt(tmp_path):
    older, _ = start_attempt(tmp_path)
    open_job(tmp_path).load_latest()
    assert save(older, 1).committed.step == 1
    start_attempt(tmp_path)
    assert isinstance(older.fatal_error(save(older, 2)), SupersededError)
    assert steps(tmp_path) == [1]


def test_save_that_is_never_started_leaves_no_trace(tmp_path):
    manager, _ = start_attempt(tmp_path)
    manager.save({"weights": weights(1)}, {"step": 1})
    assert not manager.status().is_saving
    assert save(manager, 2).committed.sequence == 1
    assert steps(tmp_path) == [2]


def test_outage_lasts_from_the_first_failure_to_the_next_commit(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    manager, _ = start_attempt(tmp_path, max_outage=1e-9)
    save(manager, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_write", full)
        first, second = save(manager, 2), save(manager, 3)
    assert (second.committed.step, second.is_store_failing, second.failing_since) == (1, True, first.failing_since)
    assert isinstance(manager.fatal_error(second), StoreError)
    healed = save(manager, 4)
    assert (healed.committed.step, healed.is_store_failing, manager.fatal_error(healed)) == (4, False, None)


def test_cancelled_save_commits_nothing_and_is_no_outage(tmp_path):
    manager, _ = start_attempt(tmp_path)
    pending = manager.save({"weights": weights(1)}, {"step": 1})
    pending.cancel()
    pending.start()
    assert pending.wait(60)
    assert (steps(tmp_path), manager.status().failing_since) == ([], None)


def test_status_follows_a_save_from_any_thread(tmp_path, monkeypatch):
    manager, _ = start_attempt(tmp_path)
    may_write, write = threading.Event(), Folder._write
    monkeypatch.setattr(Folder, "_write", lambda *arguments: (may_write.wait(), write(*arguments)))
    pending = manager.save({"weights": weights(1)}, {"step": 1})
    starters = [threading.Thread(target=pending.start) for _ in range(4)]
    [(thread.start(), thread.join()) for thread in starters]
    during = pending.status()
    assert not pending.wait(0)
    may_write.set()
    assert pending.wait(60)
    assert (during.is_running, during.committed_at, pending.status().error) == (True, None, None)
    assert steps(tmp_path) == [1]


def test_pruning_synced_files_lists_nothing(tmp_path, monkeypatch):
    def settings():
        return PreemptCheckpoint(tmp_path / "store", job_id=JOB, sync_dirs=tmp_path / "out")._settings

    (tmp_path / "out").mkdir()
    manager = open_job(tmp_path / "store", keep_last=1)
    manager.load_latest()
    manager.claim({}, ArtifactRestorer({}, settings(), manager.job, manager.job).uploader)
    listed, list_folder = [], Folder.list
    for step in (1, 2, 3):
        (tmp_path / "out/notes").write_text(str(step))
        save(manager, step)
        monkeypatch.setattr(Folder, "list", lambda *a: (listed.append(Path(a[1]).name), list_folder(*a))[1])
    assert set(listed) == {"fit1", "_files"}  # Its labels, and one page to see that no chunk is lost.
    assert [path.read_text() for path in (tmp_path / "store" / JOB / "_files").iterdir()] == ["3"]
