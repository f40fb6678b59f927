"""A signal ends the job in time, wherever it finds the training thread."""

import itertools
import os
import pty
import signal
import time
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader, IterableDataset

from tests.session.test_shutdown import RARELY, assert_stops_and_continues, hang, requeues, terminate, under_slurm  # noqa: F401
from tests.support import marks
from tests.support.damage import contents
from tests.support.internals import Folder, set_limits, settle
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Samples, Script, kill_at, loader, steps
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    set_limits(monkeypatch, STARTING_SECONDS=0.1)
    set_limits(monkeypatch, SILENT_STORE_SECONDS=2.0)


def signal_and_hang(number=signal.SIGTERM, rank=0):
    if int(os.environ.get("LOCAL_RANK", 0)) == rank:
        os.kill(os.getpid(), number)
    hang(None)


def assert_leaves_the_job_as_it_was(script, dirpath, step, **options):
    before = contents(dirpath / JOB / "_checkpoints")
    run = script.launch(dirpath, exit_code=7, **options).ends_with(7)
    assert "Training had not begun. Exiting with 7" in run.output
    assert contents(dirpath / JOB / "_checkpoints") == before
    assert_continues(script.launch(dirpath).ok(), script.launch().ok(), step, script.ranks)


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_signal_during_a_restore(tmp_path, ranks, rank):
    def stall():
        Folder._read_into = lambda *_: signal_and_hang(rank=rank)

    script = Script(ranks=ranks)
    script.launch(tmp_path, kill_at(4)).killed()
    assert_leaves_the_job_as_it_was(script, tmp_path, 3, before=stall)


class Stream(IterableDataset):
    def __iter__(self):
        for index, sample in enumerate(Samples(32).features):
            if index == 8 and os.environ.get("STALL"):
                signal_and_hang()
            yield sample


def test_signal_during_the_replay_of_a_stream(tmp_path):
    script = Script(train=lambda: DataLoader(Stream(), batch_size=4), trainer={"max_epochs": 1})
    script.launch(tmp_path, kill_at(6)).killed()
    assert_leaves_the_job_as_it_was(script, tmp_path, 5, before=lambda: os.environ.update(STALL="1"))


def test_slurms_warning_during_a_restore_requeues(tmp_path, requeues):  # noqa: F811
    under_slurm().launch(tmp_path, At(0, lambda _: signal_and_hang(signal.SIGUSR1), "on_fit_start")).ends_with(143)
    assert requeues() == ["requeue 7_2"]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=marks.launchers)])
def test_slurms_warning_to_the_whole_group_spares_the_loaders_workers(tmp_path, requeues, context):  # noqa: F811
    script = replace(under_slurm(), train=lambda: loader(64, num_workers=1, multiprocessing_context=context), val=None)
    script.trainer = lambda trainer=script.trainer: {**trainer(), "accumulate_grad_batches": 8, "max_epochs": 1}
    warn = At(0, lambda _: os.killpg(0, signal.SIGUSR1))
    assert_stops_and_continues(script, tmp_path, 1, warn, before=lambda: set_limits(WINDOW_PATIENCE_SECONDS=99))
    assert requeues() == ["requeue 7_2"]


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "step"), [(1, 0), (1, 1), (3, 1)])
def test_signal_does_not_wait_for_a_long_accumulation_window(tmp_path, ranks, step, monkeypatch):
    set_limits(monkeypatch, WINDOW_PATIENCE_SECONDS=0.0)
    settings = {"accumulate_grad_batches": 6, "max_epochs": 2}
    script = Script(train=lambda: loader(48 * ranks, noisy=True), trainer=settings, ranks=ranks)
    run = assert_stops_and_continues(script, tmp_path, step, At(step, terminate, "on_after_backward", rank=None))
    assert f"batch 0.{6 * step}" in run
    assert f"batch 0.{6 * step + 1}" not in run


def store_that(write, from_step=5):
    def change(trainer):
        settle(trainer)
        original = Folder._write
        Folder._write = lambda self, path, chunks: (write(path), original(self, path, chunks))

    return At(from_step, change, rank=None)


@pytest.mark.parametrize(("ranks", "silent_on"), [(1, "0"), (2, "1")])
def test_silent_store_is_given_up(tmp_path, ranks, silent_on):
    silence = store_that(lambda path: os.environ.get("LOCAL_RANK", "0") == silent_on and hang(None))
    script = Script(train=lambda: loader(16 * ranks), val=None, ranks=ranks)
    run = script.launch(tmp_path, silence, At(5, terminate), every_n_train_steps=3).ends_with(143)
    assert "The store does not answer. Step 3 is committed. Exiting with 143" in run.output
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize("is_throttling", [False, True])
def test_slow_store_that_answers_is_waited_for(tmp_path, is_throttling):
    probes, tries = [], itertools.count()

    def slowly(path):
        if "_probes" in path:
            if is_throttling and next(tries) % 3 < 2:
                raise ConnectionResetError
            probes.append(path)
        elif path.endswith(".safetensors"):
            wait_until(lambda: len(probes) > 8)  # That is well past the limit for a silent one.

    assert_stops_and_continues(Script(val=None), tmp_path, 5, store_that(slowly), At(5, terminate))


def test_save_for_a_signal_during_a_validation_leaves_pruning_to_the_next_attempt(tmp_path):
    callbacks = At(4, settle, "on_validation_start"), At(4, lambda _: signal_and_hang(), "on_validation_batch_end")
    Script().launch(tmp_path, *callbacks, every_n_train_steps=3, keep_last=1).ends_with(143)
    assert steps(tmp_path) == [4, 3]


def test_slow_step_is_waited_for_without_a_grace_period(tmp_path):
    slow = At(4, lambda trainer: (terminate(trainer), time.sleep(2.5)), "on_train_batch_start")
    assert_stops_and_continues(Script(val=None), tmp_path, 5, slow)


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "held_up_by"), [(1, "step"), (2, "step"), (1, "shard")])
def test_grace_period_bounds_the_rest(tmp_path, ranks, held_up_by):
    if held_up_by == "step":
        callbacks = [At(4, settle, rank=None), At(4, lambda _: signal_and_hang(rank=ranks - 1), rank=ranks - 1)]
    else:
        callbacks = [store_that(lambda path: path.endswith(".safetensors") and hang(None)), At(5, terminate)]
    script = Script(train=lambda: loader(16 * ranks), val=None, ranks=ranks)
    run = script.launch(tmp_path, *callbacks, every_n_train_steps=3, grace_period="3s", exit_code=9).ends_with(9)
    assert "grace_period=3.0 s is nearly over. Step 3 is committed. Exiting with 9" in run.output
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 3, ranks)


def interrupt_group(trainer):
    os.killpg(0, signal.SIGINT)


def stdin_is(descriptor):
    return lambda: os.dup2(descriptor(), 0)


NO_TERMINAL = stdin_is(lambda: os.open(os.devnull, os.O_RDONLY))


@pytest.mark.parametrize("variable", ["LSB_JOBID", "MODAL_TASK_ID"])
def test_sigint_is_a_preemption_where_the_platform_sends_it(tmp_path, variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    script = Script(train=lambda: loader(num_workers=1))
    assert_stops_and_continues(script, tmp_path, 5, At(5, interrupt_group), before=NO_TERMINAL)


@pytest.mark.parametrize(
    ("variable", "stdin"), [("OTHER", NO_TERMINAL), ("LSB_JOBID", stdin_is(lambda: pty.openpty()[1]))]
)
def test_sigint_is_no_preemption_elsewhere_and_on_a_terminal(tmp_path, variable, stdin, monkeypatch):
    monkeypatch.setenv(variable, "1")
    run = Script(val=None).launch(tmp_path, At(5, interrupt_group), before=stdin, **RARELY).wait()
    assert run.codes != [143]
    assert (steps(tmp_path), "batch 1.1" in run) == ([5], False)


def test_handlers_from_before_fit_and_from_setup_both_run_and_the_later_stays(tmp_path):
    def install(name):
        def handler(number, frame):
            note(name)
            if callable(earlier):
                earlier(number, frame)

        earlier = signal.signal(signal.SIGTERM, handler)
        return handler

    def main():
        install("first")
        try:
            Script().main(tmp_path, At(0, lambda _: later.append(install("second")), "on_fit_start"), At(5, terminate))
        finally:
            note("stays", signal.getsignal(signal.SIGTERM) is later[0])

    later = []
    run = Launch(main).ends_with(143)
    assert [key for key, value in run.events() if value is True] == ["second", "first", "stays"]
