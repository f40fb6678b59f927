"""Milestones, saves on request, and a second job that follows the training."""

import shutil
import threading

import pytest
from click.testing import CliRunner

from lightning_preempt import CheckpointNotFoundError, PreemptCheckpoint, list_checkpoints, load_checkpoint
from lightning_preempt._cli.main import main
from tests.cli.test_command import run
from tests.support.attempts import save, start_attempt
from tests.support.damage import flip, folders
from tests.support.internals import preempt_of
from tests.support.operations import before_each_operation
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Script, kill_at, loader, steps

MILESTONES = {"keep_last": 2, "keep_every_n_steps": 10}


def test_first_checkpoint_at_or_after_each_multiple_stays_across_attempts(tmp_path):
    save(start_attempt(tmp_path, **MILESTONES)[0], 3, 9, 10, 11, 19)
    save(start_attempt(tmp_path, **MILESTONES)[0], 23, 24, 57)
    save(start_attempt(tmp_path, keep_last=2)[0], 58, 61, 62, 63)
    assert steps(tmp_path) == [63, 62, 57, 23, 10]


def test_damaged_milestone_is_replaced_by_the_next_at_or_after_its_multiple(tmp_path):
    save(start_attempt(tmp_path, **MILESTONES)[0], 9, 10)
    flip(folders(tmp_path)[0] / "rank0-shared0.safetensors")
    save(start_attempt(tmp_path, **MILESTONES)[0], 12, 13, 14, 15)
    assert steps(tmp_path) == [15, 14, 12]


def test_older_milestone_that_lacks_a_file_is_left_to_be_mended(tmp_path):
    save(start_attempt(tmp_path, **MILESTONES)[0], 10, 11, 12)
    (folders(tmp_path)[-1] / "rank0-shared0.safetensors").unlink()
    save(start_attempt(tmp_path, **MILESTONES)[0], 13, 14)
    run("prune", tmp_path, "--keep=1", "--yes")
    listed = run("ls", tmp_path / JOB, "--json")["checkpoints"]
    assert [(each["step"], each["state"]) for each in listed] == [(14, "committed"), (10, "damaged")]


def test_ls_marks_milestones_and_prune_spares_them_unless_asked(tmp_path):
    Script().launch(tmp_path, every_n_train_steps=2, keep_every_n_steps=5).ok()
    listed = run("ls", tmp_path / JOB, "--json")["checkpoints"]
    assert [(each["step"], each["milestone"]) for each in listed] == [(12, False), (10, True), (8, False), (6, True)]
    assert run("ls", tmp_path / JOB).count("committed, milestone") == 2
    assert "sparing 2 milestones" in run("prune", tmp_path, "--finished", "--yes")
    run("prune", tmp_path, "--keep=1", "--yes")
    assert steps(tmp_path) == [12, 10, 6]
    run("prune", tmp_path, "--keep=2", "--milestones", "--yes")
    assert steps(tmp_path) == [12, 10]
    run("prune", tmp_path, "--finished", "--milestones", "--yes")
    assert not (tmp_path / JOB).exists()


def request(trainer):
    preempt_of(trainer).request_save()


def request_from_a_thread(trainer):
    (thread := threading.Thread(target=request, args=(trainer,))).start()
    thread.join()


@pytest.mark.core
@pytest.mark.parametrize(
    ("ranks", "rank", "hook", "action", "earliest"),
    [
        (1, 0, "on_train_batch_end", request, 5),
        (1, 0, "on_before_optimizer_step", request_from_a_thread, 6),
        (1, 0, "on_validation_end", request, 8),
        (1, 0, "on_train_start", request, 1),
        (3, 2, "on_train_batch_end", request_from_a_thread, 5),
    ],
)
def test_request_save(tmp_path, ranks, rank, hook, action, earliest):
    script, asking = Script(train=lambda: loader(16 * ranks), ranks=ranks), At(5 * (earliest > 1), action, hook, rank)
    script.launch(tmp_path, asking, kill_at(11), every_n_train_steps=1000).killed()
    (saved,) = steps(tmp_path)
    assert earliest <= saved <= earliest + 2 * (ranks > 1)
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), saved, ranks)


def test_request_outside_a_fit_does_nothing(tmp_path):
    PreemptCheckpoint(tmp_path).request_save()
    assert not list(tmp_path.iterdir())


def test_listing_tells_the_epoch_and_the_end(tmp_path):
    Script().launch(tmp_path, every_n_train_steps=5).ok()
    flip(folders(tmp_path)[2] / "manifest.json")
    found = [(each.step, each.epoch, each.finished) for each in list_checkpoints(tmp_path / JOB)]
    assert found == [(12, 3, True), (10, 2, False), (5, None, False)]


@pytest.mark.parametrize("reader", ["load", "load the job", "list", "ls", "verify"])
def test_checkpoint_that_is_pruned_at_any_point_of_a_read_is_never_damage(tmp_path, reader):
    save(start_attempt(tmp_path / "base", keep_last=1)[0], 1)
    for target in range(100):
        job, pruned = shutil.copytree(tmp_path / "base", tmp_path / str(target)) / JOB, []
        manager, url = start_attempt(job.parent, keep_last=1)[0], list_checkpoints(job)[0].url

        def prune(number, _, manager=manager, target=target, pruned=pruned):
            if number == target:
                pruned.append(save(manager, 2))

        with before_each_operation(prune):
            if reader == "load":
                try:
                    assert load_checkpoint(url)["global_step"] == 1
                except CheckpointNotFoundError as error:
                    assert "was pruned" in str(error)  # noqa: PT017
            elif reader == "load the job":
                assert load_checkpoint(job)["global_step"] in (1, 2)
            elif reader == "list":
                assert [each.step for each in list_checkpoints(job)] in ([1], [2], [2, 1])
            else:
                assert "damaged" not in CliRunner().invoke(main, [reader, str(job)]).output.lower()
        if not pruned:
            break
    assert 1 < target < 99


def test_pruned_checkpoint_as_ckpt_path_gives_a_clear_error(tmp_path):
    manager, _ = start_attempt(tmp_path, keep_last=1)
    url = manager.job.folder(save(manager, 1).committed).url
    save(manager, 2)
    Script().launch(tmp_path, job_id="other", ckpt_path=url).refused("CheckpointNotFoundError", "it was pruned")
