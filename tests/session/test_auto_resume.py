"""What a fit starts from."""

import shutil
from dataclasses import replace

import lightning as L
import pytest
from lightning.pytorch.callbacks import EarlyStopping

from lightning_preempt import PreemptCheckpoint, load_checkpoint
from tests.support.damage import assert_only_a_refusal_was_noted, contents, flip, folders, make_newer
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, digest, kill_at, loader, steps

SCRIPT = Script()
SHARD = "rank0-shared0.safetensors"


@pytest.fixture(scope="module")
def result():
    return SCRIPT.result()


@pytest.fixture
def killed(tmp_path):
    """Has checkpoints at steps 6, 4 and 2."""
    SCRIPT.launch(tmp_path, kill_at(7), every_n_train_steps=2).killed()
    return tmp_path


@pytest.mark.parametrize("ranks", [1, 2])
def test_kill_and_resume_on_every_store(place, ranks):
    script, options = Script(ranks=ranks), {"storage_options": place.options}
    first = script.launch(place.url, kill_at(4), **options).killed()
    assert first.output.count("Starting job job (the job_id argument) from scratch: there is no checkpoint") == 1
    second = script.launch(place.url, **options).ok()
    assert second.output.count("Resuming job job (the job_id argument) from step 3, its newest valid") == 1
    assert_continues(second, script.launch().ok(), 3, ranks)
    assert steps(place.url, **options) == [12 // ranks - back for back in range(3)]


def test_damaged_checkpoint_is_named_and_passed_over(killed, result):
    flip(folders(killed)[0] / SHARD)
    run = SCRIPT.launch(killed).ok()
    assert f"Checkpoint at step 6 is damaged: {SHARD}" in run.output
    assert "cost 2 steps" in run.output
    assert (run["start"], run["result"]) == (4, result)


def test_none_usable_is_an_error_unless_told_to_restart(killed, result):
    for folder in folders(killed):
        flip(folder / SHARD)
    before = contents(killed)
    SCRIPT.launch(killed).refused("DamagedCheckpointError", 'on_corrupt="restart"', "step 2: rank0")
    assert_only_a_refusal_was_noted(killed, before)
    run = SCRIPT.launch(killed, on_corrupt="restart").ok()
    assert (run["start"], run["result"]) == (0, result)


def test_newer_format_is_refused_and_is_no_damage(killed):
    make_newer(folders(killed)[0])
    SCRIPT.launch(killed, on_corrupt="restart").refused("format version 99", "Upgrade")


def test_checkpoint_is_self_contained(killed, tmp_path_factory):
    copy = shutil.copytree(folders(killed)[1], tmp_path_factory.mktemp("elsewhere") / "copy")
    assert load_checkpoint(killed / JOB)["global_step"] == 6
    shutil.rmtree(killed)
    assert load_checkpoint(copy)["global_step"] == 4
    assert "lightning_preempt" not in load_checkpoint(copy)


def test_auto_resume_off_starts_a_line_that_later_resumes_follow(killed):
    run = SCRIPT.launch(killed, kill_at(1), auto_resume=False).killed()
    assert "every retry will start over" in run.output
    assert SCRIPT.launch(killed, kill_at(4), keep_last=1).killed()["start"] == 0
    assert steps(killed) == [3, 6, 4, 2]
    assert SCRIPT.launch(killed).ok()["start"] == 3


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stops_early", [False, True])
def test_finished_job_trains_no_more(tmp_path, stops_early, ranks):
    script = Script(callbacks=lambda: [EarlyStopping("val_loss", 100, 1)] * stops_early, ranks=ranks)
    first = script.launch(tmp_path, every_n_train_steps=5).ok()
    before = contents(tmp_path)
    second = script.launch(tmp_path).ok()
    assert first["result"][1] == (2 if stops_early else 3)
    assert all(second.events(rank) == first.events(rank)[-1:] for rank in range(ranks))
    assert "where it had finished" in second.output
    assert contents(tmp_path) == before


@pytest.mark.core
@pytest.mark.parametrize(
    ("shorter", "longer", "step"),
    [
        ({"max_epochs": 2}, {"max_epochs": 3}, 8),
        ({"max_steps": 6}, {"max_steps": 11}, 6),
        ({"max_steps": 4}, {"max_steps": 7}, 4),
    ],
)
def test_finished_job_goes_on_exactly_with_a_higher_limit(tmp_path, shorter, longer, step):
    script = Script(train=lambda: loader(noisy=True, num_workers=1, persistent_workers=True), trainer=longer)
    replace(script, trainer=shorter).launch(tmp_path).ok()
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), step, 1)


def test_job_that_ran_out_of_time_goes_on_only_with_more(tmp_path):
    def use_up_time(trainer):
        next(callback for callback in trainer.callbacks if hasattr(callback, "time_remaining"))._offset += 3600

    script = Script(val=None, trainer={"max_time": "00:01:00:00"})
    assert script.launch(tmp_path, At(2, use_up_time)).ok()["result"][0] == 2
    assert "start" not in script.launch(tmp_path).ok()
    longer = replace(script, trainer={"max_time": "00:02:00:00"})
    assert_continues(longer.launch(tmp_path).ok(), longer.launch().ok(), 2, 1)


@pytest.mark.core
def test_ckpt_path_is_the_first_attempts_warm_start(tmp_path):
    warm = tmp_path / "warm.ckpt"
    Script(trainer={"max_epochs": 1}).launch(None, At(4, lambda t: t.save_checkpoint(warm), "on_train_end")).ok()
    first = SCRIPT.launch(tmp_path, kill_at(7), ckpt_path=warm).killed()
    assert first["start"] == 4
    assert f"from {warm}: there is no checkpoint" in first.output
    reference = SCRIPT.launch(ckpt_path=warm).ok()
    warm.unlink()
    assert_continues(SCRIPT.launch(tmp_path, ckpt_path=warm).ok(), reference, 6, 1)


@pytest.mark.core
def test_our_checkpoint_serves_as_ckpt_path_for_fit(killed, result):
    run = SCRIPT.launch(killed, name="again", ckpt_path=folders(killed)[1]).ok()
    assert (run["start"], run["result"]) == (4, result)


@pytest.mark.core
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_our_checkpoint_serves_as_ckpt_path_for_evaluation(method, open_place):
    place = open_place("s3")
    weights = SCRIPT.launch(place.url, storage_options=place.options).ok()["result"][2]

    def main():
        callback, model = PreemptCheckpoint(place.url, job_id=JOB, storage_options=place.options), Model()
        evaluate = getattr(L.Trainer(callbacks=[callback], logger=False), method)
        evaluate(model, loader())
        note("without", digest(model.state_dict()))
        evaluate(model, loader(), ckpt_path=callback.job_url)
        note("with", digest(model.state_dict()))

    run = Launch(main).ok()
    assert run["without"] != run["with"] == weights


def test_missing_ckpt_path_is_an_error_and_no_fresh_start(tmp_path):
    SCRIPT.launch(tmp_path, ckpt_path=tmp_path / "typo").refused("FileNotFoundError")


def test_resume_prefers_finite_weights_and_retention_keeps_them(tmp_path, result):
    poison = At(5, lambda trainer: next(trainer.lightning_module.parameters()).data.fill_(float("nan")))
    first = SCRIPT.launch(tmp_path, poison, kill_at(10), keep_last=2).killed()
    assert first.output.count("are NaN or infinite") == 1
    assert steps(tmp_path) == [9, 8, 4]
    second = SCRIPT.launch(tmp_path).ok()
    assert "2 with NaN or infinite weights cost 5 steps" in second.output
    assert (second["start"], second["result"]) == (4, result)


def test_warm_start_from_a_job_that_stopped_early_trains_on(tmp_path):
    SCRIPT.launch(tmp_path, EarlyStopping("val_loss", 100, 1)).ok()
    run = SCRIPT.launch(tmp_path, name="more", ckpt_path=tmp_path / JOB).ok()
    assert (run["start"], run["result"][0]) == (8, 12)
