"""`status` tells how jobs stand, and why."""

import json
import os
import shutil
import signal
import socket
import threading
import time

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_preempt import PreemptCheckpoint
from lightning_preempt._cli.main import main
from lightning_preempt._secrets import redacted
from tests.cli.test_command import run
from tests.support.damage import contents
from tests.support.internals import set_limits, settle
from tests.support.processes import Launch, note
from tests.support.training import JOB, At, Model, Script, kill_at, loader
from tests.support.waiting import wait_until

RARELY = {"every_n_train_steps": 4}


def status(store, job=JOB):
    return run("status", store / job, "--json")


def fail(message):
    def raise_error(trainer):
        settle(trainer)
        raise ValueError(message)

    return raise_error


def edit_records(folder, change):
    for path in folder.glob("_attempts/*.json"):
        record = json.loads(path.read_text())
        change(record)
        path.write_text(json.dumps(record))


def move_to_another_machine(record):
    if "process" in record:
        record["process"][0] = "elsewhere"


@pytest.mark.parametrize(("hook", "state"), [("on_train_start", "starting"), ("on_train_batch_end", "running")])
def test_heartbeat_tells_running_from_hung_and_gone(tmp_path, monkeypatch, hook, state):
    def stall(trainer):
        note("stalled")
        wait_until((tmp_path / "suspect").exists)
        set_limits(SUSPECT_SECONDS=0.1)
        threading.Event().wait()

    set_limits(monkeypatch, BEAT_SECONDS=0.05)
    monkeypatch.setenv("PBS_JOBID", "8841")
    job = Script().launch(tmp_path / "store", At(6 * (state == "running"), stall, hook), **RARELY)
    set_limits(monkeypatch, BEAT_SECONDS=30)
    wait_until(lambda: "stalled" in job)
    wait_until(lambda: status(tmp_path / "store")["step"] == (6 if state == "running" else None))
    report = status(tmp_path / "store")
    assert (report["state"], report["host"], report["platform_job"]) == (state, socket.gethostname(), "PBS 8841")
    (tmp_path / "suspect").touch()
    wait_until(lambda: status(tmp_path / "store")["state"] == "hung")
    assert "in stall" in run("status", tmp_path / "store" / JOB)
    job.kill()
    job.wait()
    assert status(tmp_path / "store")["state"] == "gone"
    edit_records(tmp_path / "store" / JOB, lambda record: (move_to_another_machine(record), record.pop("stack", None)))
    assert status(tmp_path / "store")["state"] == state
    edit_records(tmp_path / "store" / JOB, lambda record: record.update(time=time.time() - 100))
    assert status(tmp_path / "store")["state"] == "gone"


@pytest.mark.parametrize("ranks", [1, 2])
def test_error_of_the_rank_that_failed_first_is_kept_without_secrets(tmp_path, monkeypatch, ranks):
    class WithToken(Model):
        def __init__(self, token="of-the-" + "hyperparameters"):
            super().__init__()
            self.save_hyperparameters()

    monkeypatch.setenv("HUB_TOKEN", "of-the-environment")
    message = "sample 4711 \x1b[2J of-the-" + "environment of-the-" + "hyperparameters"
    script = Script(WithToken, lambda: loader(16 * ranks), ranks=ranks)
    script.launch(tmp_path, At(5, fail(message), rank=ranks - 1), **RARELY).ends_with(1)
    report = status(tmp_path)
    assert (report["state"], report["error"]["rank"]) == ("failed", ranks - 1)
    assert report["error"]["message"] == "ValueError: sample 4711 \x1b[2J *** ***"
    shown = run("status", tmp_path / JOB)
    assert ("in raise_error" in shown, "sample 4711 \\x1b[2J" in shown) == (True, True)
    assert not any(b"of-the-" in data for data in contents(tmp_path).values())
    script.launch(tmp_path).ok()
    assert (status(tmp_path)["state"], status(tmp_path)["error"]["outcome"]) == ("finished", "failed")


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me:hunter22@db/x",
        "{'api_key': 'hunter22', 'lr': 0.1}",
        'login(password="hunter22")',
        "Authorization: Bearer hunter22",
        "hf_hunter22hunter22hunter22 is invalid",
        "-----BEGIN RSA PRIVATE KEY-----\nhunter22\n-----END RSA PRIVATE KEY-----",
        "no such thing as fromargv22",
    ],
)
def test_forms_of_secrets_in_an_error(text, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--hub-token", "fromargv22"])
    assert "22" not in redacted(text, {})
    harmless = f'File "{os.getcwd()}/train.py", line 3: KeyError: key=label, pad_token=hello'
    assert redacted(harmless, {}) == harmless


def test_refused_launches_are_counted_until_the_job_goes_on(tmp_path):
    Script().launch(tmp_path, kill_at(5)).killed()
    for _ in range(2):
        Script(lambda: Model(width=9)).launch(tmp_path).refused("different model")
    report = status(tmp_path)
    assert (report["state"], report["refused_launches"]) == ("refused", 2)
    assert "IncompatibleCheckpointError" in run("status", tmp_path / JOB)
    Script().launch(tmp_path).ok()
    assert (status(tmp_path)["state"], status(tmp_path)["refused_launches"]) == ("finished", 0)
    Script(lambda: Model(width=9)).launch(tmp_path).refused("has finished")
    assert status(tmp_path)["state"] == "refused"
    Script().launch(tmp_path).ok()
    assert status(tmp_path)["state"] == "finished"


def test_steps_are_lost_only_within_a_training(tmp_path):
    def folds(*callbacks):
        for fold in range(2):
            L.seed_everything(fold)
            ours = PreemptCheckpoint(tmp_path, job_id=JOB, **RARELY)
            Script().make_trainer(*callbacks * fold, ours).fit(Model(), loader())

    Launch(lambda: folds(At(7, fail("once")))).ends_with(1)
    Launch(folds).ok()
    rows = [(row["first_step"], row["last_step"], row["steps_lost"]) for row in status(tmp_path)["attempts"]]
    assert rows == [(0, 12, 0), (0, 7, 3), (4, 12, 0)]


@pytest.fixture(scope="module")
def stored_fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    best = lambda: [ModelCheckpoint(root / "disk", "{epoch}", "val_loss", mode="max", save_top_k=2)]  # noqa: E731
    note_best = At(
        12,
        lambda t: note(
            "best",
            [os.path.basename(t.checkpoint_callback.best_model_path), float(t.checkpoint_callback.best_model_score)],
        ),
        "on_fit_end",
    )
    script = Script(callbacks=best, trainer={"enable_checkpointing": True})
    done = script.launch(root / "store", note_best, job_id="a-done", **RARELY).ok()
    stop = At(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    Script().launch(root / "store", stop, job_id="b-preempted", **RARELY).ends_with(143)
    Script().launch(root / "store", kill_at(5), job_id="c-gone", keep_every_n_steps=4, **RARELY).killed()
    Script().launch(root / "store", At(5, fail("no label")), job_id="d", name="failed", **RARELY).ends_with(1)
    return root / "store", done["best"]


@pytest.fixture
def fleet(stored_fleet, tmp_path):
    return shutil.copytree(stored_fleet[0], tmp_path / "store")


def test_fleet_has_those_that_need_a_person_first(fleet):
    def jobs(*filters):
        return [(row["job"], row["state"]) for row in run("status", fleet, *filters, "--json")["jobs"]]

    everything = [("d/failed", "failed"), ("c-gone", "gone"), ("b-preempted", "preempted"), ("a-done", "finished")]
    assert jobs() == everything
    assert jobs("--state", "gone", "--state", "finished") == everything[1::2]
    assert jobs("--match", "[bd]*") == everything[::2]
    edit_records(fleet / "c-gone", lambda record: record.update(time=time.time() - 7200))
    assert jobs("--since", "1h") == [everything[0], *everything[2:]]
    shown = run("status", fleet)
    assert ("ValueError: no label" in shown, "4 jobs: 1 failed, 1 gone" in shown) == (True, True)


def test_sizes_hold_the_synced_files_and_ls_names_the_best(fleet, stored_fleet):
    def size(*folders):
        return sum(len(data) for folder in folders for data in contents(fleet / "a-done" / folder).values())

    whole = size("_checkpoints", "_files")
    job = run("ls", fleet, "--json")["jobs"][0]
    assert (job["bytes"], job["synced_bytes"]) == (whole, size("_files"))
    assert [job["best"]["file"], job["best"]["score"]] == stored_fleet[1]
    assert f"{stored_fleet[1][0]} (val_loss " in run("ls", fleet / "a-done")
    assert run("prune", fleet, "--finished", "--json")["jobs"][0]["bytes"] == whole
    assert f"{whole / 1000:.1f} kB" in run("verify", fleet / "a-done")
    freed = sum(row["bytes"] for row in run("prune", fleet / "a-done", "--keep", 1, "--yes", "--json")["checkpoints"])
    assert freed == whole - size("_checkpoints", "_files")


def test_abandoned_jobs_go_by_age_after_a_preview(fleet, monkeypatch):
    def doomed(*options):
        found = run("prune", fleet, "--abandoned", "--older-than", "30d", *options, "--json")["jobs"]
        return sorted(os.path.relpath(row["url"], fleet) for row in found)

    assert doomed() == []
    assert "needs --older-than" in run("prune", fleet, "--abandoned", code=2)
    later = time.time() + 31 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert doomed("--milestones") == ["b-preempted", "c-gone", "d/failed"]
    assert doomed("--yes") == ["b-preempted", "d/failed"]
    assert [row["job"] for row in run("ls", fleet, "--json")["jobs"]] == ["a-done", "c-gone"]


@pytest.mark.parametrize("name", main.commands)
def test_help_has_a_whole_summary_and_an_example(name):
    assert f"Example:\n    lightning-preempt {name} " in run(name, "--help")
    summary = main.commands[name].short_help
    assert summary.endswith(".")
    assert summary in " ".join(run("--help").split())
