from lightning_preempt._manager.retention import expendable
from lightning_preempt._store.names import Attempt, CheckpointName
from tests.support.attempts import save, start_attempt
from tests.support.damage import folders
from tests.support.training import steps


def name(sequence, attempt=1, line=1, fit=1, step=0):
    return CheckpointName(Attempt(line, attempt, "0000abcd"), sequence, fit, step)


def test_names_survive_the_store_and_order_by_attempt_not_step():
    older, newer = name(90, attempt=9, step=5000), name(10, attempt=10, step=3)
    assert CheckpointName.parse(str(older)) == older
    assert older < newer


def test_keeps_the_newest():
    present = [name(sequence) for sequence in range(1, 6)]
    assert expendable(present, present, name(5), keep_last=3) == [name(1), name(2)]
    assert expendable(present, present, name(5), keep_last=1) == present[:4]


def test_unfinished_and_damaged_go_and_do_not_count():
    present = [name(sequence) for sequence in range(1, 6)]
    assert expendable(present, [name(1), name(2), name(5)], name(5), keep_last=3) == [name(3), name(4)]


def test_leaves_newer_attempts_other_lines_and_other_fits():
    present = [name(1, line=1), name(2, line=2, fit=2), name(3, line=2), name(4, line=2, attempt=2)]
    assert expendable(present, present, name(3, line=2), keep_last=1) == []


def test_keeps_the_last_healthy_one():
    present = [name(sequence) for sequence in range(1, 6)]
    assert expendable(present, present, name(5), keep_last=2, healthy={name(2)}) == [name(1), name(3)]


def test_next_attempt_removes_a_folder_that_a_kill_left_empty(tmp_path):
    save(start_attempt(tmp_path)[0], 1, 2)
    newest, older = folders(tmp_path)
    for path in older.iterdir():
        path.unlink()
    start_attempt(tmp_path)
    assert list(newest.parent.iterdir()) == [newest]


def test_commit_that_the_previous_attempt_makes_after_the_listing_is_kept(tmp_path):
    save(start_attempt(tmp_path)[0], 1)
    (late,) = folders(tmp_path)
    for name in ("manifest.json", "COMMITTED"):
        (late / name).rename(tmp_path / name)
    manager, step = start_attempt(tmp_path, keep_last=2)
    for name in ("manifest.json", "COMMITTED"):
        (tmp_path / name).rename(late / name)
    save(manager, 2)
    assert (step, steps(tmp_path)) == (0, [2, 1])


def test_deleting_a_job_removes_a_folder_that_a_killed_pruning_left_empty(tmp_path):
    manager, _ = start_attempt(tmp_path)
    save(manager, 1)
    (tmp_path / "job/_checkpoints/line1-attempt1-00000000-fit1-seq0-step0").mkdir()
    manager.job.delete()
    assert list(tmp_path.iterdir()) == []
