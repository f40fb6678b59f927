"""Ctrl+C and a dropped connection save first, and a late preemption does not cost what `on_train_end` writes."""

import os
import pty
import signal
import threading
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_preempt import list_checkpoints
from tests.support.internals import Folder, manager_of
from tests.support.processes import note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, digest, loader, steps
from tests.support.waiting import wait_until

RARELY = {"every_n_train_steps": 1000}


def to_group(number):
    return lambda _: os.killpg(0, number)


@pytest.mark.core
@pytest.mark.parametrize(("ranks", "action"), [(1, to_group(signal.SIGINT)), (2, lambda _: signal.raise_signal(2))])
def test_ctrl_c_saves_and_then_interrupts(tmp_path, ranks, action, slow_steps):
    script = Script(
        train=lambda: loader(32 * ranks, num_workers=1), ranks=ranks, trainer={"accumulate_grad_batches": 2}
    )
    sees = LambdaCallback(on_exception=lambda trainer, module, error: note("raised", type(error).__name__))
    run = script.launch(tmp_path, At(5, action, "on_train_batch_start"), sees, **RARELY).ends_with(1)
    assert [dict(run.events(rank))["raised"] for rank in range(ranks)] == ["KeyboardInterrupt"] * ranks
    assert all(words in run.output for words in ("Saving first", "Step 6 is committed"))
    assert "Traceback" not in run.output
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 6, ranks)


def test_second_ctrl_c_leaves_at_once_and_an_echo_does_not(tmp_path):
    def interrupt(trainer):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        Folder._write = lambda *_: (note("uploading"), time.sleep(600))

    run = Script().launch(tmp_path, At(5, interrupt), **RARELY)
    wait_until(lambda: "uploading" in run)
    time.sleep(0.3)
    os.kill(run.processes[0].pid, signal.SIGINT)
    assert "unfinished after 0" in run.ends_with(1).output


def test_ctrl_c_before_the_first_step_is_not_held_up(tmp_path):
    def interrupt(trainer):
        signal.raise_signal(signal.SIGINT)
        note("went on")

    assert "went on" not in Script().launch(tmp_path, At(0, interrupt, "on_fit_start")).ends_with(1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["as under nohup", "own"])
def test_signal_that_the_script_has_claimed_stays_its_own(tmp_path, number, handler):
    run = Script().launch(tmp_path, At(5, to_group(number)), before=lambda: signal.signal(number, handler))
    assert run.ok()["result"][0] == 12


def test_dropped_connection_saves_although_printing_fails(tmp_path):
    def hang_up(trainer):
        controller, terminal = pty.openpty()
        os.dup2(terminal, 1)
        os.close(controller)
        signal.raise_signal(signal.SIGHUP)
        os.write(1, b"the step goes on")

    Script().launch(tmp_path, At(5, hang_up, "on_train_batch_start"), **RARELY).ends_with(143)
    assert steps(tmp_path) == [6]


class Exports(Model):
    """Its hook cannot run twice on the same weights."""

    def on_train_start(self):
        self.name = "exported"

    def on_train_end(self):
        self.head[1].weight.data *= 2
        note(self.name, digest(self.state_dict()))


def during_final_save(trainer):
    def signal_and_stall(*arguments, put=Folder.put):
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: manager_of(trainer).pending.status().is_cancelled)
        Folder.put = put
        raise OSError

    manager_of(trainer).wait()
    Folder.put = signal_and_stall


@pytest.mark.parametrize(
    ("ranks", "hook", "action"),
    [
        pytest.param(1, "on_train_batch_end", to_group(signal.SIGTERM), id="in the last step", marks=pytest.mark.core),
        pytest.param(2, "on_train_epoch_end", to_group(signal.SIGTERM), id="on two ranks"),
        pytest.param(1, "on_train_end", to_group(signal.SIGTERM), id="in the hook"),
        pytest.param(1, "on_train_end", during_final_save, id="in the final save"),
    ],
)
def test_retry_after_a_late_preemption_runs_on_train_end(tmp_path, ranks, hook, action):
    script = Script(Exports, val=None, ranks=ranks)
    script.launch(tmp_path, At(12 // ranks, action, hook), **RARELY).ends_with(143)
    retry, reference = script.launch(tmp_path).ok(), script.launch().ok()
    assert retry.events() == [("start", 12 // ranks), *reference.events()[-2:]]
    assert list_checkpoints(tmp_path / JOB)[0].finished
    assert script.launch(tmp_path).ok().events() == reference.events()[-1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_outage_at_the_final_save_is_waited_for(tmp_path, ranks):
    def unmount(trainer):
        os.rename(tmp_path / "store", tmp_path / "away")
        threading.Timer(2, os.rename, (tmp_path / "away", tmp_path / "store")).start()

    run = Script(ranks=ranks).launch(tmp_path / "store", At(12 // ranks, unmount, "on_train_epoch_end"), **RARELY).ok()
    assert "Saving works again" in run.output
    assert list_checkpoints(tmp_path / "store" / JOB)[0].finished
