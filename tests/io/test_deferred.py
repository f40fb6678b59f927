"""A copy that overlaps the next step never gives a checkpoint that mixes two steps."""

import os
import signal
import threading
import time

import pytest
import torch

from lightning_preempt import load_checkpoint
from lightning_preempt._io import deferred, pending, shards
from lightning_preempt._io.fingerprint import fingerprints
from lightning_preempt._io.pending import PendingSave
from lightning_preempt._store.backends import Folder
from lightning_preempt._store.threads import in_parallel
from lightning_preempt._values.digest import digest
from tests.support import marks
from tests.support.attempts import start_attempt
from tests.support.internals import manager_of, settle
from tests.support.processes import note
from tests.support.sweep import assert_continues, assert_exact_everywhere
from tests.support.training import JOB, At, Model, Script, kill_at, loader, steps
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _defer_all(monkeypatch):
    monkeypatch.setattr(shards, "MIN_DEFERRED_BYTES", 8)


def copy_only_at_the_fence():
    """The background is as slow as it can be, so the script wins every race."""
    copy, fence, fenced = deferred.DeferredCopy.copy, deferred.DeferredCopy.fence, set()

    def late_copy(self):
        if threading.current_thread() is not threading.main_thread():
            wait_until(lambda: self in fenced)
        copy(self)

    deferred.DeferredCopy.copy = late_copy
    deferred.DeferredCopy.fence = lambda self: (note("fence"), fence(self), fenced.add(self))


def fences(run):
    return run.events().count(("fence", True))


@pytest.mark.core
@pytest.mark.parametrize(
    "script",
    [
        Script(val=None),
        Script(val=None, trainer={"precision": "bf16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        Script(val=None, train=lambda: loader(32), ranks=2),
    ],
    ids=["plain", "mixed precision and accumulation", "two ranks"],
)
def test_step_waits_for_the_rest_of_the_copy(tmp_path, script):
    run = script.launch(tmp_path, kill_at(5), before=copy_only_at_the_fence).killed()
    assert (fences(run), "dropped" in run.output) == (4, False)
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 4, script.ranks)


@marks.soak
def test_resume_is_exact_with_the_races_left_to_chance(tmp_path):
    assert_exact_everywhere(Script(train=lambda: loader(24), ranks=3), tmp_path)


def decay(trainer):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"].data.mul_(0.5)


class InHook(Model):
    def on_train_batch_start(self, *_):
        decay(self.trainer)


class InClosure(Model):
    def on_after_backward(self):
        decay(self.trainer)


class OnOneRank(Model):
    def on_train_batch_start(self, *_):
        if self.global_rank == 1 and self.global_step >= 2:
            decay(self.trainer)


class InWeights(Model):
    def training_step(self, batch, batch_idx):
        self.backbone[0].weight.data.mul_(0.99)
        return super().training_step(batch, batch_idx)


class EagerAdam(torch.optim.Adam):
    def step(self, closure):
        for state in self.state.values():
            state["exp_avg_sq"].data.add_(1e-3)
        return super().step(closure)


class InOptimizer(Model):
    def configure_optimizers(self):
        return EagerAdam(self.parameters())


@pytest.mark.parametrize(
    ("model", "ranks", "dropped"),
    [(InHook, 1, 1), (InClosure, 1, 1), (InWeights, 1, 1), (InOptimizer, 1, 1), (InHook, 2, 1), (OnOneRank, 2, 2)],
)
def test_change_before_the_step_drops_one_save_and_the_rest_block(tmp_path, model, ranks, dropped):
    script = Script(model, lambda: loader(16 * ranks), val=None, ranks=ranks)
    patient = [At(step, settle, rank=None) for step in range(1, 5)]
    run = script.launch(tmp_path, *patient, kill_at(5), before=copy_only_at_the_fence, keep_last=9).killed()
    assert run.output.count("is dropped") == run.output.count(f"The save at step {dropped} is dropped") == 1
    assert (fences(run), steps(tmp_path)) == (dropped, [step for step in (4, 3, 2, 1) if step != dropped])
    assert "failed" not in run.output
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 4, ranks)


def test_dropped_save_is_followed_by_another_at_once(tmp_path):
    script, options = Script(InHook, val=None), {"every_n_train_steps": 5, "max_outage": 1e-9}
    script.launch(tmp_path, At(6, settle), kill_at(8), before=copy_only_at_the_fence, **options).killed()
    assert steps(tmp_path) == [6]


def test_ranks_that_have_drifted_apart_since_the_last_save_are_noticed(tmp_path):
    script = Script(train=lambda: loader(32), val=None, ranks=2)
    drift, patient = At(3, decay, rank=1), [At(step, settle, rank=None) for step in range(1, 6)]
    run = script.launch(tmp_path, drift, *patient, kill_at(5), before=copy_only_at_the_fence).killed()
    assert "The save at step 3 is dropped: the ranks' weights or optimizer states were no longer equal" in run.output
    assert_continues(script.launch(tmp_path).ok(), script.launch(None, drift).ok(), 4, 2)


@pytest.mark.parametrize("change", ["put back later", "other memory", "freed"])
def test_only_the_copy_decides(tmp_path, change):
    manager, state = start_attempt(tmp_path)[0], torch.ones(100)
    save = manager.save({"optimizer_states": [state]}, {"step": 1}, defer=True)
    if change == "put back later":
        state.data += 1
        manager.fence()
        state.data -= 1
    elif change == "other memory":
        state.data = torch.zeros(100)
    else:
        state.untyped_storage().resize_(0)
    save.start()
    manager.wait()
    assert manager.status().was_dropped == (change == "put back later")
    if change != "put back later":
        assert load_checkpoint(tmp_path / JOB)["optimizer_states"][0].equal(torch.ones(100))


class WithSaveHook(Model):
    def on_save_checkpoint(self, checkpoint):
        pass


def test_script_with_a_save_hook_and_a_preemption_defer_nothing(tmp_path):
    def forbid():
        shards.DeferredCopy = None

    Script(WithSaveHook).launch(tmp_path, before=forbid, job_id="hook").ok()
    stop = At(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    Script().launch(tmp_path, stop, before=forbid, every_n_train_steps=99).ends_with(143)
    assert (steps(tmp_path, "hook")[0], steps(tmp_path)) == (12, [5])


def test_digest_leaves_a_tensor_resizable():
    tensor = torch.ones(3)
    fingerprints({"a": tensor})
    digest(tensor)
    assert tensor.resize_(100).numel() == 100


@pytest.mark.parametrize("until", ["it is awaited", "the store is slow"])
def test_routine_save_takes_one_file_at_a_time(until, monkeypatch):
    monkeypatch.setattr(pending, "PACE_SECONDS", 1000 if until == "it is awaited" else 0.01)
    under_way, all_at_once = [], threading.Barrier(4, timeout=60)

    def upload(file):
        with save.turn():
            under_way.append(file)
            all_at_once.wait()

    save = PendingSave(lambda _: in_parallel(upload, range(4), 4))
    save.start()
    if until == "it is awaited":
        wait_until(lambda: under_way)
        time.sleep(0.1)
        assert len(under_way) == 1
        save.wait()
    wait_until(lambda: save.status().has_ended)
    assert save.status().error is None


def test_signal_speeds_up_the_upload_while_the_step_still_runs(tmp_path, monkeypatch):
    released, write = threading.Event(), Folder._write

    def in_a_long_step(trainer):
        status = manager_of(trainer).pending.status
        note("before", status().is_awaited)
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: status().is_awaited)
        released.set()

    monkeypatch.setattr(Folder, "_write", lambda *each: ("_checkpoints" in each[1] and released.wait(), write(*each)))
    run = Script(val=None).launch(tmp_path, At(4, in_a_long_step), every_n_train_steps=3).ends_with(143)
    assert (run["before"], steps(tmp_path)[0]) == (False, 4)


def test_routine_save_ends_while_training_wants_every_core(tmp_path):
    def compute(trainer):
        torch.set_num_threads(os.cpu_count())
        matrix = torch.ones(512, 512)
        wait_until(lambda: [matrix @ matrix for _ in range(20)] and not manager_of(trainer).is_saving)
        note("was awaited", manager_of(trainer).pending.status().is_awaited)

    script = Script(lambda: Model(100_000), val=None, trainer={"max_steps": 3})
    assert script.launch(tmp_path, At(3, compute), every_n_train_steps=2).ok()["was awaited"] is False
    assert steps(tmp_path) == [3, 2]
