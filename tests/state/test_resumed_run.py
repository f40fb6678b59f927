"""What a resume loads and shows, and what it says when it cannot be exact."""

import logging
import pickle
import time
from dataclasses import replace

import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.state.test_contents import resumed
from tests.support import habits, kinds
from tests.support.internals import set_limits
from tests.support.processes import note
from tests.support.sweep import CAVEAT, assert_continues, assert_exact_everywhere
from tests.support.training import At, Model, Samples, Script, kill_at, loader


class Watched(Samples):
    def __getitem__(self, index):
        note("loaded", index)
        return super().__getitem__(index)


@pytest.mark.core
@pytest.mark.parametrize("workers", [0, 3])
def test_skipped_samples_are_not_loaded(tmp_path, workers):
    script = Script(train=lambda: DataLoader(Watched(200), 4, num_workers=workers), val=None, trainer={"max_epochs": 1})
    run = resumed(script, tmp_path, 40, every_n_train_steps=40)
    assert sorted(index for key, index in run.events() if key == "loaded") == list(range(160, 200))


def test_replaying_a_stream_says_how_to_avoid_it(tmp_path, monkeypatch):
    def slowly(samples):
        time.sleep(0.1)
        return torch.stack(samples)

    set_limits(monkeypatch, QUIET_SECONDS=0)
    output = resumed(Script(train=lambda: DataLoader(kinds.Stream(), 4, collate_fn=slowly)), tmp_path).output
    assert "StatefulDataLoader" in output
    assert "Replaying 2 batches of a stream" in output
    assert "Replaying a stream: 0 of 1 batches" in output


@pytest.mark.core
def test_loaders_keep_their_type_and_behaviour(tmp_path):
    data = loader(num_workers=1)
    collate, sampler = data.collate_fn, data.batch_sampler

    def look(trainer):
        assert trainer.train_dataloader is data
        assert (type(data), data.collate_fn, data.batch_sampler, data.worker_init_fn is None) == (
            DataLoader,
            collate,
            sampler,
            False,
        )
        note("own loop", [len(batch) for batch in data])
        note("copied", len(pickle.loads(pickle.dumps(data))))

    script = Script(train=lambda: data, callbacks=lambda: [At(5, look)])
    run = resumed(script, tmp_path, 3)
    assert (run["own loop"], run["copied"]) == ([4, 4, 4, 4], 4)
    assert_continues(run, script.launch().ok(), 3, 1)


@pytest.mark.core
@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_progress_bar_shows_the_position_and_total(kind, tmp_path):
    class Bar(kind):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            if kind is TQDMProgressBar:
                note("bar", [self.train_progress_bar.n, self.train_progress_bar.total])
            else:
                task = self.progress.tasks[self.train_progress_bar_id]
                note("bar", [task.completed, task.total])

    run = resumed(Script(callbacks=lambda: [Bar()], trainer={"enable_progress_bar": True}), tmp_path)
    assert [shown for key, shown in run.events() if key == "bar"][:3] == [[3, 4], [4, 4], [1, 4]]


def test_outputs_collected_for_the_epochs_end_come_back(tmp_path):
    class Collects(Model):
        def __init__(self):
            super().__init__()
            self.outputs = []

        def on_train_batch_end(self, outputs, *_):
            self.outputs.append(outputs["loss"])

        def on_train_epoch_end(self):
            self.log("median", torch.stack(self.outputs).median())
            self.outputs.clear()

    assert_exact_everywhere(Script(Collects), tmp_path)


def test_loggers_get_the_same_steps(tmp_path):
    from lightning.pytorch.loggers.logger import DummyLogger

    class Logger(DummyLogger):
        def log_metrics(self, metrics, step=None):
            if not any(name.startswith("preempt/") for name in metrics):
                note("logged", [step, metrics])

    script = Script(trainer=lambda: {"logger": Logger(), "log_every_n_steps": 3})
    assert_continues(resumed(script, tmp_path), script.launch().ok(), 6, 1)


def test_unseeded_script_is_warned(tmp_path):
    output = resumed(Script(seed=None), tmp_path).output
    assert "seed_everything" in output
    assert "the seed has changed" in output
    assert "seed" not in resumed(Script(), tmp_path / "s").output.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (Script(train=lambda: loader(num_workers=2, in_order=False)), "in_order=False"),
        (Script(trainer={"val_check_interval": "00:01:00:00"}), "due by the clock"),
    ],
)
def test_inexact_resume_works_and_warns_once(script, reason, tmp_path):
    run = resumed(script, tmp_path)
    assert run.output.count(CAVEAT) == 1
    assert reason in run.output
    assert run["result"][0] == 12


def test_peek_at_persistent_workers_before_fit(tmp_path):
    def peeked():
        next(iter(data := loader(num_workers=1, persistent_workers=True)))
        return data

    run = resumed(Script(train=peeked), tmp_path)
    assert "started before `fit`" in run.output
    assert_continues(run, Script(train=peeked).launch().ok(), 6, 1)


def test_other_number_of_threads_is_a_caveat(tmp_path, monkeypatch):
    Script().launch(tmp_path, kill_at(3)).killed()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert "torch had 1 threads and has 8" in Script().launch(tmp_path).ok().output


def test_other_number_of_workers_keeps_the_order(tmp_path):
    Script(train=lambda: loader(40, num_workers=2)).launch(tmp_path, kill_at(3)).killed()
    script = Script(train=lambda: loader(40, num_workers=0))
    run = script.launch(tmp_path).ok()
    assert "num_workers has changed" in run.output
    batches = [
        [seen[1] for key, seen in each.events() if key.startswith("batch 0")] for each in (run, script.launch().ok())
    ]
    assert batches[0] == batches[1][2:]


@pytest.mark.parametrize("has_finished", [False, True])
def test_stateful_stream_with_another_number_of_workers_goes_on(tmp_path, has_finished):
    def script(workers, epochs):
        data = lambda: StatefulDataLoader(kinds.ResumableStream(), 4, num_workers=workers)  # noqa: E731
        return Script(train=data, val=None, trainer={"max_epochs": epochs})

    script(2, 1).launch(tmp_path).ok() if has_finished else script(2, 2).launch(tmp_path, kill_at(3)).killed()
    run = script(1, 2).launch(tmp_path).ok()
    assert (run["start"], run["result"][0]) == (4 if has_finished else 2, 8)
    assert has_finished or "num_workers has changed" in run.output


def test_earlier_epochs_are_not_replayed_for_an_iterator_that_each_makes_anew(tmp_path):
    script = Script(train=habits.RemakesItsIterator, val=None)
    script.launch(tmp_path, kill_at(8)).killed()
    run = script.launch(tmp_path).ok()
    assert (run["start"], run["result"]) == (7, script.result())
    assert "earlier epochs" not in run.output


def test_changed_dataset_is_never_misread(tmp_path):
    Script().launch(tmp_path, kill_at(7)).killed()
    run = replace(Script(), train=lambda: loader(24)).launch(tmp_path).ok()
    assert (
        "the dataset length was 16 and is 24; the position cannot be carried over, so epoch 1 starts over" in run.output
    )
    assert (run["start"], run["batch 1.0"][0], run["result"][0]) == (6, 7, 18)


def test_messages_follow_the_programs_logging(tmp_path):
    run = Script().launch(tmp_path, before=lambda: logging.basicConfig(format="mine: %(message)s")).ok()
    assert run.output.count("Starting job") == run.output.count("mine: Starting job") == 1
