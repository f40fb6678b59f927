"""A run never gets another's model, and never stops or prunes another."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_preempt import DamagedCheckpointError, PreemptCheckpoint, job_id, list_checkpoints, load_checkpoint
from lightning_preempt._manager import liveness
from tests.cli.test_command import run as command
from tests.fixtures.scripts import SCRIPTS
from tests.session.test_identity import script as with_hyperparameters
from tests.support.commands import ROOT
from tests.support.damage import contents
from tests.support.internals import session_of, settle
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Samples, Script, digest, kill_at, loader, steps
from tests.support.waiting import wait_until

WEIGHT = 1.0


def as_command(line, **environment):
    """For `before`: as if this process were `python LINE`, with no job ID."""

    def pretend():
        sys.argv = line.split()
        vars(sys.modules["__main__"]).update(__file__=sys.argv[0], __spec__=None)
        os.environ.update(environment)

    return {"before": pretend, "job_id": None}


def held_until(step, path):
    return At(step, lambda trainer: (settle(trainer), note("held"), wait_until(path.exists, 60)))


def final_weights(job):
    return {digest(load_checkpoint(each.url)["state_dict"]) for each in list_checkpoints(job) if each.finished}


def test_script_and_arguments_name_a_job_without_an_id():
    def key(line):
        return Launch(lambda: (as_command(line)["before"](), note("key", job_id()))).ok()["key"]

    same = [
        "train.py --lr 1 --api-key a",
        "./train.py --lr=1 --api-key=b",
        f"{os.getcwd()}/train.py --lr 1 --api-key c",
    ]
    others = ["train.py --lr 2 --api-key a", "a/train.py --lr 1 --api-key a", "tune.py --lr 1 --api-key a"]
    (own,) = set(map(key, same))
    assert own.startswith("train-")
    assert len({own, *map(key, others)}) == 4


@pytest.mark.parametrize("version", [1, 2])
def test_run_that_matches_a_job_under_default_goes_on_with_it(tmp_path, version, monkeypatch):
    script = SCRIPTS["files"]
    shutil.copytree(ROOT / f"tests/fixtures/format-{version}/files" / JOB, tmp_path / "store/default")
    monkeypatch.chdir(tmp_path)
    assert Script().launch("store", **as_command("other.py")).ok()["start"] == 0
    assert script.launch("store", kill_at(9), **as_command("train.py")).killed()["start"] == 6
    assert script.launch("store", **as_command("copy.py")).ok()["start"] == 0
    assert script.launch("store", **as_command("train.py")).ok()["start"] == 8
    assert sorted(name.partition("-")[0] for name in os.listdir("store")) == ["copy", "default", "other"]
    assert list_checkpoints("store/default")[0].finished


def test_trainings_side_by_side_keep_their_checkpoints_and_their_files(tmp_path):
    def launch(rate, *callbacks):
        (tmp_path / str(rate)).mkdir(exist_ok=True)
        writes = At(1, lambda _: (tmp_path / str(rate) / "out").write_text(str(rate)))
        return with_hyperparameters(lr=rate).launch(tmp_path / "s", writes, *callbacks, sync_dirs=tmp_path / str(rate))

    first = launch(1, held_until(5, tmp_path / "go"))
    wait_until(lambda: "held" in first)
    assert "beside one that is running: lr was 1 and is 2" in launch(2, kill_at(3)).killed().output
    assert [launch(2, kill_at(step)).killed()["start"] for step in (5, 7)] == [2, 4]
    (tmp_path / "go").touch()
    assert first.ok()["result"][2] in final_weights(tmp_path / "s" / JOB)
    assert not command("status", tmp_path / "s" / JOB, "--json")["finished"]
    assert launch(2).ok()["start"] == 6
    assert steps(tmp_path / "s") == [12, 11, 10] * 2
    assert command("status", tmp_path / "s" / JOB, "--json")["finished"]
    command("verify", tmp_path / "s")


@pytest.mark.parametrize("is_alive", [False, True])
def test_attempt_on_another_machine_is_told_by_its_heartbeat(tmp_path, monkeypatch, is_alive):
    monkeypatch.setattr(liveness, "BEAT_SECONDS", 0.5)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "elsewhere")
        first = with_hyperparameters().launch(tmp_path, held_until(5, tmp_path / "go"))
    wait_until(lambda: "held" in first and any(tmp_path.glob("job/_attempts/*-beat.json")))
    if not is_alive:
        first.kill()
    assert with_hyperparameters(lr=2).launch(tmp_path).ok()["start"] == (0 if is_alive else 4)
    (tmp_path / "go").touch()
    first.ok() if is_alive else first.killed()


def test_run_in_the_same_allocation_is_another_training_and_one_in_a_retry_is_an_edit(tmp_path):
    def launch(rate, retries, step):
        slurm = as_command("train.py", SLURM_JOB_ID="7", SLURM_JOB_NAME="bash", SLURM_RESTART_COUNT=retries)
        return with_hyperparameters(lr=rate).launch(tmp_path, kill_at(step), **slurm).killed()["start"]

    assert [launch(1, "", 4), launch(2, "", 6), launch(1, "1", 5), launch(3, "1", 7)] == [0, 0, 3, 5]


class Labelled(Samples):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def __getitem__(self, index):
        return self.features[index] * float(Path(self.root, "train/label").read_text())


def test_other_data_folder_is_another_training_and_a_moved_one_is_not(tmp_path):
    def reading(name, label):
        (tmp_path / name / "train").mkdir(parents=True)
        (tmp_path / name / "train/label").write_text(label)
        return Script(train=lambda: DataLoader(Labelled(str(tmp_path / name)), 4))

    reading("cats", "1").launch(tmp_path / "s").ok()
    assert "start" not in reading("mounted", "1").launch(tmp_path / "s").ok()
    reading("dogs", "2").launch(tmp_path / "s").refused("the data under train_dataloader.dataset.root has changed")


def squared(error):
    return error.square().mean()


class Weighted(Model):
    def loss(self, batch):
        return WEIGHT * squared(self.head(self.backbone(batch[:, :4])) - batch[:, 4:])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    store = tmp_path_factory.mktemp("finished")
    return store, Script(Weighted).launch(store).ok()["result"]


def with_dropout(rate):
    model = Weighted()
    model.head[0].p = rate
    return model


@pytest.mark.parametrize(
    ("changes", "patches", "words"),
    [
        ({}, {"squared": lambda error: error.abs().mean()}, "the code of training_step has changed"),
        ({}, {"WEIGHT": 2.0}, "WEIGHT was 1.0 and is 2.0"),
        ({"model": lambda: with_dropout(0.1)}, {}, "Dropout.p was 0.3 and is 0.1"),
        ({"trainer": {"limit_train_batches": 2}}, {}, "limit_train_batches was 1.0 and is 2"),
        ({"trainer": {"max_epochs": 2}}, {}, "max_epochs was 3 and is 2"),
        ({"train": lambda: loader(batch_size=2)}, {}, "batch size of train_dataloader was 4 and is 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_finished_model_goes_only_to_the_same_work(finished, changes, patches, words, monkeypatch):
    for name, value in patches.items():
        monkeypatch.setitem(globals(), name, value)
    replace(Script(Weighted), **changes).launch(finished[0]).refused(words, "rewind")


def test_other_evaluation_code_and_comments_are_the_same_work_and_the_rerun_says_how_to_start_anew(finished):
    class Commented(Weighted):
        def test_step(self, batch, batch_idx):
            pass

    def documented(error):
        """A docstring."""
        # A comment.
        return error.square().mean()

    run = Script(Commented).launch(finished[0], before=lambda: globals().update(squared=documented)).ok()
    assert run.events() == [("result", finished[1])]
    assert "Nothing will be trained" in run.output
    assert f"lightning-preempt rewind {finished[0]}/job --to-step 0" in run.output


def test_without_an_id_other_work_trains_beside_the_finished_model(tmp_path):
    smoke, real = (Script(trainer={"limit_train_batches": batches}) for batches in (1, 1.0))
    runs = [each.launch(tmp_path, keep_last=1, **as_command("train.py")).ok() for each in (smoke, real, smoke)]
    assert (runs[1]["start"], runs[1]["result"]) == (0, real.result())
    assert runs[2].events() == [("result", runs[0]["result"])]
    assert final_weights(next(tmp_path.iterdir())) == {run["result"][2] for run in runs}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("trainer", "words"),
    [({"limit_train_batches": 2}, "batches in an epoch was 4 and is 2"), ({"max_epochs": 1}, "epochs")],
)
def test_finished_job_of_an_older_format_is_compared_by_what_it_did(tmp_path, version, trainer, words):
    store = shutil.copytree(ROOT / f"tests/fixtures/format-{version}/finished", tmp_path / "store")
    replace(SCRIPTS["finished"], trainer=trainer).launch(store).refused(words)


def test_jobs_url_means_the_training_that_was_just_run(tmp_path):
    def folds(*callbacks):
        ours = []
        for fold in range(2):
            L.seed_everything(fold)
            ours.append(PreemptCheckpoint(tmp_path, job_id=JOB, every_n_train_steps=1))
            Script().make_trainer(ours[-1], *callbacks[:fold]).fit(model := Model(), loader())
            note(f"fold {fold}", [digest(model.state_dict()), digest(load_checkpoint(ours[-1].job_url)["state_dict"])])
        Script().make_trainer(ours[0]).test(model, loader(), ckpt_path=ours[0].job_url)
        note("tested", digest(model.state_dict()))

    Launch(lambda: folds(kill_at(6))).killed()
    run = Launch(folds).ok()
    assert run["fold 0"] == [run["tested"]] * 2 != run["fold 1"] == [run["fold 1"][0]] * 2


def test_later_stage_is_trained_anew_when_the_stage_before_it_has_gone_further(tmp_path):
    def stages(dirpath, epochs):
        L.seed_everything(3)
        model = Model()
        for limit in (epochs, 1):
            ours = [PreemptCheckpoint(dirpath, job_id=JOB)] if dirpath else []
            Script().make_trainer(*ours, max_epochs=limit).fit(model, loader())
        note("result", digest(model.state_dict()))

    Launch(lambda: stages(tmp_path, 1)).ok()
    run = Launch(lambda: stages(tmp_path, 2)).ok()
    assert [step for key, step in run.events() if key == "start"] == [4, 0]
    assert run["result"] == Launch(lambda: stages(None, 2)).ok()["result"]


def test_earlier_trainings_do_not_count_as_preemptions(tmp_path):
    def counts():
        return At(0, lambda trainer: note("attempts", session_of(trainer).attempt.policy._attempts))

    Launch(lambda: [Script().main(tmp_path, counts(), *[kill_at(3)] * (at == 2)) for at in range(3)]).killed()
    run = Launch(lambda: [Script().main(tmp_path, counts()) for _ in range(4)]).ok()
    assert [count for key, count in run.events() if key == "attempts"] == [2, 1]


@pytest.mark.parametrize(("variable", "first"), [("SLURM_RESTART_COUNT", 0), ("AWS_BATCH_JOB_ATTEMPT", 1)])
def test_second_retry_that_finds_an_empty_folder_is_refused(tmp_path, monkeypatch, variable, first):
    monkeypatch.setenv(variable, str(first + 1))
    assert "holds no trace" in Script().launch(tmp_path / "1", kill_at(3), name="a").killed().output
    monkeypatch.setenv(variable, str(first + 2))
    for _ in range(2):
        Script().launch(tmp_path / "2").refused(variable, "disk that vanishes")
    assert Script().launch(tmp_path / "1", name="b").ok()["start"] == 0


def test_job_that_ended_with_nan_is_not_loaded_as_an_early_step(tmp_path):
    poison = At(5, lambda trainer: next(trainer.lightning_module.parameters()).data.fill_(float("nan")))
    Script().launch(tmp_path, poison).ok()
    finite = list_checkpoints(tmp_path / JOB)[-1]
    with pytest.raises(DamagedCheckpointError, match=f"at step 12.*{finite.url}"):
        load_checkpoint(tmp_path / JOB)
    assert finite.url in command("export", tmp_path / JOB, tmp_path / "out.ckpt", code=1)
    assert load_checkpoint(finite.url)["global_step"] == 4


def test_nan_in_batch_norm_spares_the_last_good_checkpoint_beside_a_mask(tmp_path):
    def masked():
        model = Model()
        model.register_buffer("mask", torch.tensor([0, float("-inf")]))
        return model

    poison = At(5, lambda trainer: trainer.lightning_module.backbone[1].running_var.fill_(float("nan")))
    run = Script(masked, val=None).launch(tmp_path, poison, keep_last=2).ok()
    assert (steps(tmp_path), run.output.count("More buffers")) == ([12, 11, 4], 1)
    command("prune", tmp_path, "--keep", 1, "--yes")
    assert steps(tmp_path) == [12, 4]


def rewind(dirpath, step, *more, code=0):
    return command("rewind", dirpath / JOB, "--to-step", step, *more, code=code)


def test_rewind_previews_and_deletes_nothing_and_takes_effect_once(tmp_path):
    script, options = Script(), {"every_n_train_steps": 2, "keep_last": 4}
    script.launch(tmp_path, kill_at(9), **options).killed()
    before = contents(tmp_path)
    assert "would go on from step 4" in rewind(tmp_path, 5)
    assert "It has the steps 2, 4, 6, 8" in rewind(tmp_path, 1, "--yes", code=4)
    assert contents(tmp_path) == before
    assert rewind(tmp_path, 3, "--yes", "--json")["resumes_from"]["step"] == 2
    assert rewind(tmp_path, 5, "--yes", "--json")["resumes_from"]["step"] == 4
    assert command("status", tmp_path / JOB, "--json")["resumes_from"]["step"] == 4
    assert load_checkpoint(tmp_path / JOB)["global_step"] == 4
    assert script.launch(tmp_path, kill_at(8), keep_last=1).killed()["start"] == 4
    assert steps(tmp_path) == [7, 8, 6]
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 7, 1)


def test_rewind_opens_a_finished_job_to_edits_and_step_0_to_another_model(open_place, monkeypatch):
    place = open_place("s3")
    monkeypatch.setitem(fsspec.config.conf, "s3", place.options)

    def rewind_to(step):
        command("rewind", f"{place.url}/{JOB}", "--to-step", step, "--yes")

    with_hyperparameters().launch(place.url).ok()
    rewind_to(12)
    assert replace(with_hyperparameters(lr=2), trainer={"max_epochs": 4}).launch(place.url).ok()["start"] == 12
    rewind_to(0)
    assert Script(lambda: Model(9)).launch(place.url, kill_at(4)).killed()["start"] == 0
    assert Script(lambda: Model(9)).launch(place.url).ok()["start"] == 3
    assert steps(place.url) == [12, 11, 10, 16, 15, 14]


def test_what_a_rewind_has_set_aside_is_marked_and_pruned_first(tmp_path):
    Script().launch(tmp_path, every_n_train_steps=2, keep_last=9).ok()
    assert "set that checkpoint aside" not in rewind(tmp_path, 6, "--yes")
    assert "set that checkpoint aside" in rewind(tmp_path, 8)
    assert command("ls", tmp_path / JOB).count("set aside") == 3
    assert [job["step"] for job in command("ls", tmp_path, "--json")["jobs"]] == [6]
    command("prune", tmp_path, "--keep", 4, "--yes")
    assert steps(tmp_path) == [12, 6, 4, 2]


def test_rewind_after_starting_over_gives_a_way_back_that_works(tmp_path):
    script = Script()
    script.launch(tmp_path, kill_at(9)).killed()
    rewind(tmp_path, 0, "--yes")
    url = rewind(tmp_path, 8, code=4).split()[-1]
    run = script.launch(tmp_path, ckpt_path=url).ok()
    assert (run["start"], run["result"]) == (8, script.result())


def test_rewind_refuses_a_running_job(tmp_path):
    running = Script().launch(tmp_path, held_until(5, tmp_path / "go"))
    wait_until(lambda: "held" in running)
    assert "is running. Stop it first" in rewind(tmp_path, 3, "--yes", code=2)
    (tmp_path / "go").touch()
    running.ok()
