"""What a rehearsal finds, and what it leaves alone. The script is forked, to be quick."""

import os
import random
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_preempt._checks.plan import current_plan
from lightning_preempt._cli.rehearsal import places, report
from lightning_preempt._cli.rehearsal.command import rehearse
from lightning_preempt._lightning.isolation import isolate
from tests.checks.test_resume_check import CountsInAClass, Hidden, ReadsOneField, Stamped, Wobbly
from tests.support import kinds
from tests.support.processes import Launch, kill_job
from tests.support.servers import SECRET
from tests.support.training import At, Model, Script, kill_at, loader

ENDLESS = Script(trainer={"max_epochs": -1})


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Every rehearsal must leave the temporary folder empty."""
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("t")))
    yield
    assert [name for name in os.listdir(folder) if name.startswith("lp-")] == []


def rehearsed(script, dirpath="s3://the-real-bucket/runs", steps=10, store=None, main=None, **options):
    @contextmanager
    def start(environment, output):
        def enter():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # As after an exec.
            os.environ.update(environment)
            isolate(current_plan())
            main() if main else script.main(dirpath, **options)

        job = Launch(enter, script.ranks)
        try:
            yield lambda: job.codes[0]
        finally:
            job.kill()
            output.write_text(job.wait().output)

    result = rehearse(start, steps, store)
    print(result.output or "", file=sys.stderr)
    return result


def found(result):
    return result.verdict, result.difference.step, result.difference.quantity


SCALE = [1.0]


class HalvesAGlobal(Model):
    def loss(self, batch):
        return SCALE[0] * super().loss(batch)

    def on_train_epoch_end(self):
        SCALE[0] /= 2


def test_it_goes_on_past_the_end_of_a_long_epoch_by_itself():
    result = rehearsed(Script(HalvesAGlobal, lambda: loader(200)), steps=None)
    assert (result.steps, *found(result)) == (53, "inexact", 51, "loss")


def test_it_does_not_say_exact_of_an_epoch_whose_end_is_out_of_reach(capsys):
    result = rehearsed(Script(HalvesAGlobal, lambda: loader(8000)), steps=None)
    report.show(result)
    assert (result.verdict, result.steps) == ("incomplete", 40)
    assert "Exact" not in capsys.readouterr().out


def test_each_launch_has_an_empty_temporary_folder():
    def main():
        assert os.listdir(os.environ["TMPDIR"]) == []
        os.mkdir(os.path.join(os.environ["TMPDIR"], "left behind"))
        ENDLESS.main("runs")

    assert rehearsed(ENDLESS, main=main, steps=3).verdict == "exact"


@pytest.mark.core
def test_endless_script_is_exact_through_every_kind_of_interruption(capsys):
    result = rehearsed(replace(ENDLESS, train=lambda: loader(20, noisy=True)), steps=13)
    assert (result.verdict, result.steps, result.notes) == ("exact", 13, [])
    assert [resume[:3] for resume in result.resumes] == [
        ("SIGKILL", "in mid-epoch", 3),
        ("SIGKILL", "before an epoch's last step", 4),
        ("SIGTERM", "before a validation", 5),
        ("SIGKILL", "at an epoch's start", 5),
        ("SIGTERM", "in mid-epoch", 9),
    ]
    figures = report.as_json(result)
    assert figures["checkpoint_bytes"] > 1000
    assert 0 < figures["stall_seconds"] < figures["durable_seconds"]
    assert 0 < figures["resume_seconds"] < figures["restart_seconds"]
    report.show(result)
    assert "Exact: through 5 interruptions, all 13 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    "script",
    [
        Script(kinds.Manual, trainer={"max_epochs": 1}),
        Script(train=lambda: loader(40), trainer={"accumulate_grad_batches": 2, "val_check_interval": 3}, ranks=2),
        Script(
            train=lambda: loader(4),
            callbacks=lambda: [EarlyStopping("val_loss", patience=3, min_delta=100)],
            trainer={"max_epochs": 9},
        ),
    ],
    ids=["manual", "two ranks accumulating", "one batch an epoch, stopping early"],
)
def test_other_shapes_of_loop(script):
    result = rehearsed(script, steps=5)
    assert (result.verdict, result.ranks) == ("exact", script.ranks)
    assert {resume.signal for resume in result.resumes} == {"SIGKILL", "SIGTERM"}


class Anneals(Model):
    def on_train_epoch_end(self):
        Hidden.count += 1

    def loss(self, batch):
        return super().loss(batch) * (1 + Hidden.count)


class Decays(Model):
    def on_train_batch_end(self, *_):
        Hidden.count += 1
        self.head[1].weight.data /= 1 + Hidden.count / 100


class ChangesWhenSaved(Anneals):
    def on_save_checkpoint(self, checkpoint):
        Hidden.count += 1


@pytest.mark.parametrize(
    ("script", "options", "step", "quantity", "words"),
    [
        (Script(train=lambda: DataLoader(CountsInAClass(), 4)), {}, 3, "data", "a class attribute"),
        (Script(Anneals), {}, 5, "loss", "on_save_checkpoint"),
        (Script(Decays), {}, 4, "loss", "a global"),
        (Script(ChangesWhenSaved), {}, 3, "loss", "Make it change nothing"),
        (Script(), {"auto_resume": False}, 1, "resume", "auto_resume is off"),
    ],
)
def test_inexact_script_gets_the_first_step_and_a_cause(script, options, step, quantity, words, capsys):
    result = rehearsed(script, **options)
    assert found(result) == ("inexact", step, quantity)
    report.show(result)
    assert words in (shown := capsys.readouterr().out)
    assert f"first differs at step {step}, in the {quantity}" in shown


def unseeded_order():
    return loader(generator=torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)))


@pytest.mark.parametrize(
    ("script", "step", "quantities", "words"),
    [
        (Script(seed=None), 0, ["starting weights"], "seed_everything"),
        (Script(train=unseeded_order), 1, ["data"], "a seed to each generator"),
        (Script(Wobbly), 1, ["loss", "weights"], "deterministic=True"),
    ],
)
def test_script_that_does_not_repeat_is_not_interrupted(script, step, quantities, words):
    result = rehearsed(script)
    assert found(result) in [("not reproducible", step, quantity) for quantity in quantities]
    assert words in result.difference.cause
    assert result.resumes == []


class LogsTheTime(ReadsOneField):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"seconds": time.perf_counter() % 1, "validations": float(Hidden.count)}, batch_size=1)

    def on_validation_end(self):
        Hidden.count += 1


def test_what_has_no_effect_on_training_is_only_noted():
    result = rehearsed(Script(LogsTheTime, lambda: DataLoader(Stamped(8), 4)), steps=5)
    assert result.verdict == "exact"
    assert "In a validation, validations had other values than when undisturbed." in result.notes
    assert any(note.startswith("Left out batch.patient 4711") for note in result.notes)
    assert not any("seconds" in note or "differs" in note for note in result.notes)


def test_handler_that_exits_by_itself_is_noted():
    def main():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        Script(val=None).main("real")

    result = rehearsed(Script(), steps=3, main=main)
    assert [resume.step for resume in result.resumes] == [1, 1]
    assert "own handler of SIGTERM exits" in result.notes[0]


def test_says_what_was_out_of_reach():
    result = rehearsed(Script(train=lambda: loader(400)), steps=3)
    assert result.verdict == "exact"
    assert "did not reach an epoch's end or a validation" in result.notes[0]


def fails_on_resume():
    return [At(1, lambda _: 1 / 0, "on_train_start")]


@pytest.mark.parametrize(
    ("script", "dirpath", "verdict", "words"),
    [
        (ENDLESS, None, "no callback", "has no PreemptCheckpoint"),
        (Script(trainer={"fast_dev_run": True}), "real", "no callback", "fast_dev_run"),
        (Script(callbacks=fails_on_resume), "real", "failed", "ZeroDivisionError"),
        (Script(trainer={"max_steps": 1}), "real", "failed", "1 step: too few"),
        (Script(trainer={"max_epochs": 0}), "real", "failed", "0 steps: too few"),
    ],
)
def test_script_that_cannot_be_judged(script, dirpath, verdict, words):
    result = rehearsed(script, dirpath)
    assert result.verdict == verdict
    assert words in result.error + result.output


class Tracker(Logger):
    """Joins its run at the first use, as W&B and MLflow do."""

    name, version = "tracker", "run7"

    @property
    def experiment(self):
        with open("tracker.txt", "a") as file:
            file.write("joined\n")

    def log_metrics(self, *_, **__):
        return self.experiment

    log_hyperparams = log_metrics


def test_real_run_is_left_as_it_was(tmp_path):
    def main(*callbacks):
        os.chdir(tmp_path)
        loggers = [CSVLogger("logs", version="pinned"), TensorBoardLogger(tmp_path, version=0), Tracker()]
        loggers[0].log_hyperparams({"made": "before the Trainer"})
        if current_plan():
            saves_config = At(0, lambda trainer: trainer.loggers[2].experiment.config.update({}), "on_train_start")
            callbacks = (saves_config,)
        saves = [
            At(1, lambda trainer: trainer.save_checkpoint("by hand.ckpt")),
            ModelCheckpoint("best", save_last=True, every_n_train_steps=1),
            ModelCheckpoint(every_n_train_steps=2),
        ]
        settings = {"logger": loggers, "enable_checkpointing": True, "log_every_n_steps": 1, "max_epochs": 2}
        Script(val=None, trainer=settings).main("real", *saves, *callbacks, sync_dirs="notes")
        (tmp_path / "published").touch()

    def files():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")}

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("a")
    Launch(lambda: main(kill_at(6))).killed()
    before = files()
    assert {"real", "logs", "lightning_logs", "best", "by hand.ckpt", "tracker.txt"} <= set(os.listdir(tmp_path))
    result = rehearsed(Script(), main=main)
    assert (result.verdict, result.resumes[0].step) == ("exact", 2)
    assert files() == before


def test_real_files_that_a_ckpt_path_names_are_not_deleted(tmp_path):
    def main(*callbacks, **options):
        fsspec.register_implementation("bucket", Bucket, clobber=True)
        best = ModelCheckpoint(f"bucket://{tmp_path}", every_n_train_steps=1)
        Script(val=None, trainer={"enable_checkpointing": True}).main(*callbacks, best, **options)

    class Bucket(LocalFileSystem):
        protocol = "bucket"
        _strip_protocol = classmethod(lambda cls, path: str(path).removeprefix("bucket://"))

    Launch(lambda: main(None, At(3, lambda _: kill_job()))).killed()
    (real,) = tmp_path.iterdir()
    result = rehearsed(Script(), steps=3, main=lambda: main("real", ckpt_path=real))
    assert result.verdict == "exact", result
    assert result.resumes[0].step == 3
    assert list(tmp_path.iterdir()) == [real]


def test_slurm_job_is_never_requeued(tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
    scontrol.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    rehearsed(Script(), main=lambda: os.system("scontrol requeue 7 && scontrol show job 7"))
    assert (tmp_path / "calls").read_text() == "show job 7\n"


def test_store_is_tried_with_the_scripts_own_credentials_and_emptied(open_place):
    place = open_place("s3")
    bucket = fsspec.filesystem("s3", use_listings_cache=False, **place.options)

    def look(trainer):
        assert len(bucket_files := fsspec.filesystem("s3", **place.options).find(place.url)) > 3, bucket_files

    script = Script(callbacks=lambda: [At(1, look, "on_train_start")])
    bucket.pipe(f"{place.url}/other", b"kept")
    result = rehearsed(script, f"{place.url}/real", 3, place.url, storage_options=place.options)
    assert result.verdict == "exact"
    assert bucket.find(place.url) == [f"{place.url}/other".removeprefix("s3://")]


def test_store_that_refuses_shows_in_the_first_run(open_place, capsys):
    place = open_place("s3")
    options = {**place.options, "secret": f"wrong {SECRET}"}
    result = rehearsed(Script(), place.url, store=place.url, storage_options=options)
    assert (result.verdict, result.steps) == ("failed", 0)
    assert "Cannot write to" in result.output
    assert SECRET not in "".join(capsys.readouterr())


def test_folder_as_a_store_is_gone_afterwards(tmp_path):
    assert rehearsed(Script(), steps=2, store=str(tmp_path / "new/mount")).verdict == "exact"
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("seed", range(50))
def test_places_are_in_order_and_each_has_a_batch_after_it(seed):
    pick = random.Random(seed).randint
    count, per_epoch, window, every = pick(2, 30), pick(1, 8), pick(1, 3), pick(1, 9)
    batches = [
        {"batches": at + 1, "epoch": at // per_epoch, "ends_step": (at + 1) % per_epoch % window == 0}
        for at in range(count)
    ]
    chosen = places.choose(batches, range(every, count + 1, every))
    assert [each.batches for each in chosen] == sorted(each.batches for each in chosen)
    assert all(0 < each.batches < count for each in chosen)
    assert all(batches[each.batches - 1]["ends_step"] for each in chosen if "validation" not in each.place)
