"""The loop keeps the callback's other promises, and misuse gets an error with the fix."""

import itertools
import json
import os
import signal
import sys
import threading
import time
from functools import partial

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, random_split

from lightning_preempt import ConfigurationError, PreemptLoop, ShardedCheckpointIO, load_checkpoint
from tests.cli.test_command import run as command
from tests.loop import scripts
from tests.loop.scripts import launch, loss_of, make_model
from tests.loop.test_exact import first_step
from tests.support.commands import ROOT, Command
from tests.support.damage import flip, folders
from tests.support.marks import launchers
from tests.support.processes import Launch, note
from tests.support.servers import free_port
from tests.support.training import JOB, Samples, Script, digest, kill_at, loader, steps
from tests.support.waiting import wait_until


def simple(run, *, data=loader, in_step=lambda model, loop: None, after_epoch=lambda model, epoch: None, squared=True):
    model, train = make_model(), data()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.protect({"model": model, "optimizer": optimizer}) as loop:
        for epoch in loop.epochs(3):
            for _, batch in loop.enumerate(train):
                optimizer.zero_grad()
                (loss_of(model, batch) if squared else loss_of(model, batch).sqrt()).backward()
                optimizer.step()
                run.stepped(batch)
                in_step(model, loop)
            if after_epoch(model, epoch):
                break
    return model.state_dict()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"rate": 0.005}, "initial_lr was 0.02 and is 0.005"),
        ({"gamma": 0.5}, "gamma was 0.8 and is 0.5"),
        ({"optimizer": torch.optim.SGD}, "optimizers.0 was Adam and is SGD"),
    ],
)
def test_edit_takes_effect_once(tmp_path, edit, words):
    edited = partial(scripts.tutorial, **edit)
    launch(scripts.tutorial, 1, tmp_path, 7).killed()
    second, last, calm = launch(edited, 1, tmp_path, 10).killed(), launch(edited, 1, tmp_path).ok(), launch(edited).ok()
    assert (first_step(second), first_step(last)) == (7, 10)
    assert (words in second.output, "has changed" in last.output) == (True, False)
    assert [second["rate 2.3"], last["rate 3.4"]] == pytest.approx([calm["rate 2.3"], calm["rate 3.4"]])


@pytest.mark.parametrize(
    ("other", "words"),
    [({"squared": False}, "squared was True and is False"), ({"data": lambda: loader(20)}, "the length of")],
)
def test_finished_model_goes_only_to_the_same_work(tmp_path, other, words):
    launch(simple, 1, tmp_path).ok()
    launch(partial(simple, **other), 1, tmp_path).refused("has finished", words)


def test_loop_that_is_left_by_break_has_finished(tmp_path):
    script = partial(simple, after_epoch=lambda model, epoch: epoch == 1)
    first, again = launch(script, 1, tmp_path).ok(), launch(script, 1, tmp_path).ok()
    assert (steps(tmp_path)[0], again.events()) == (8, [("result", first["result"])])


def test_loops_in_a_row_are_trainings_of_their_own(tmp_path):
    def folds(run):
        dies_at, run.dies_at = run.dies_at, None
        first = simple(run)
        run.dies_at = dies_at
        return first, simple(run)

    launch(folds, 1, tmp_path, 7).killed()
    run = launch(folds, 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (7, launch(folds).ok()["result"])


def test_unseeded_split_comes_back(tmp_path):
    def script(run):
        torch.seed()
        train, held_out = random_split(Samples(24), [16, 8])
        model, batches = make_model(), DataLoader(train, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with run.protect({"model": model, "optimizer": optimizer}) as loop:
            for _, batch in loop.enumerate(batches):
                loss_of(model, batch).backward()
                optimizer.step()
                note("held out", list(held_out.indices))
                run.stepped()

    assert launch(script, 1, tmp_path, 3).killed()["held out"] == launch(script, 1, tmp_path).ok()["held out"]


def test_damage_is_passed_over_and_files_come_back(tmp_path):
    (out := tmp_path / "out").mkdir()
    script = partial(simple, after_epoch=lambda model, epoch: not (out / f"{epoch}.txt").write_text("x"))
    launch(script, 1, tmp_path, 8, sync_dirs=out).killed()
    flip(folders(tmp_path)[0] / "rank0-shared0.safetensors")
    (out / "0.txt").unlink()
    assert first_step(launch(script, 1, tmp_path, sync_dirs=out).ok()) == 7
    assert sorted(os.listdir(out)) == ["0.txt", "1.txt", "2.txt"]


def test_gradients_that_only_wait_to_be_cleared_are_not_stored(tmp_path):
    launch(simple, 1, tmp_path, 3).killed()
    assert "gradients/" not in (folders(tmp_path)[0] / "manifest.json").read_text()


def test_signal_does_not_wait_for_the_evaluation_after_an_epoch(tmp_path):
    def endless_evaluation(model, epoch):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    launch(partial(simple, after_epoch=endless_evaluation), 1, tmp_path, every_n_train_steps=99).ends_with(143)
    assert steps(tmp_path) == [4]


def test_request_save(tmp_path):
    script = partial(simple, in_step=lambda model, loop: loop.step == 5 and loop.request_save())
    launch(script, 1, tmp_path, every_n_train_steps=None).ok()
    assert steps(tmp_path) == [12, 5]


def test_hang_ends_the_loop_and_its_own_long_evaluation_is_none(tmp_path):
    def evaluate_then_hang(model, epoch):
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            scripts.evaluate(model, [Samples(16).features])
        note("evaluated")
        threading.Event().wait()

    hung = launch(partial(simple, after_epoch=evaluate_then_hang), 1, tmp_path, hang_timeout=1).ends_with(143)
    assert "evaluated" in hung
    assert "evaluate_then_hang" in command("status", tmp_path / JOB)


def test_commands_work_on_its_job(tmp_path):
    result = launch(simple, 1, tmp_path, keep_last=9).ok()["result"]
    job = tmp_path / JOB
    assert [(each["step"], each["epoch"]) for each in command("ls", job, "--json")["checkpoints"][:2]] == [
        (12, 3),
        (11, 2),
    ]
    assert (command("status", job, "--json")["state"], "DAMAGED" in command("verify", job)) == ("finished", False)
    command("export", job, tmp_path / "model.safetensors", "--prefix", "model.")
    (model := make_model()).load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert digest(model.state_dict()) == digest(load_checkpoint(job)["state_dict"]) == result
    command("rewind", job, "--to-step", 6, "--yes")
    run = launch(simple, 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (7, result)


def test_fabrics_state_through_the_plugin_has_its_step_and_its_weights(tmp_path):
    model, io = make_model(), ShardedCheckpointIO()
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 7}
    L.Fabric(accelerator="cpu", plugins=[io]).save(tmp_path / JOB, state)
    io.wait()
    command("export", tmp_path / JOB, tmp_path / "model.safetensors", "--prefix", "model")
    assert (steps(tmp_path), load_file(tmp_path / "model.safetensors").keys()) == ([7], model.state_dict().keys())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("optimizer"), "holds no optimizer"),
        (lambda state: state.pop("model"), "parameters that are in no module of state"),
        (lambda state: state.update(log=sys.stdout), r"state\['log'\] is a .*, which cannot be saved"),
        (lambda state: state.update({0: 1}), "must be a dict with names as keys"),
    ],
)
def test_state_that_cannot_be_saved_is_refused_at_once(tmp_path, change, words):
    model = make_model()
    change(state := {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    with pytest.raises(ConfigurationError, match=words), PreemptLoop(tmp_path, state):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("body", "batches", "words"),
    [
        (lambda state: None, 3, "has not stepped an optimizer before it ended"),
        (lambda state: None, 10**9, "has not stepped an optimizer in 1024 batches"),
        (lambda state: torch.optim.Adam(state["model"].parameters()).step(), 3, "not in state steps the model (Adam)"),
        (lambda state: (state["optimizer"].step(), state.update(model=make_model())), 3, "model added or replaced"),
    ],
)
def test_loop_that_could_not_be_resumed_is_stopped(tmp_path, body, batches, words):
    def main():
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with PreemptLoop(tmp_path, state, every_n_train_steps=1) as loop:
            for _ in loop.enumerate(range(batches)):
                model.bias.sum().backward()
                body(state)

    Launch(main).refused(words)


def taking_from(make_batches, take):
    def script(run):
        model, batches = make_model(), make_batches()
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with run.protect(state | ({"data": batches} if hasattr(batches, "state_dict") else {})) as loop:
            for _ in loop.epochs(4):
                scripts.train_one_epoch(run, model, state["optimizer"], enumerate(take(batches)))
        return model.state_dict()

    return script


@pytest.mark.parametrize("wrap", [iter, itertools.cycle, lambda data: (batch for batch in data)])
def test_batches_from_the_scripts_own_iterator_are_refused(tmp_path, wrap):
    run = launch(taking_from(lambda: wrap(loader()), lambda batches: [next(batches)]), 1, tmp_path)
    assert "step 3" not in run.refused("its own iterator", "loop.enumerate(loader)")


@pytest.mark.parametrize(
    "wrap",
    [lambda pairs: itertools.islice(pairs, 3), lambda pairs: (each for _, each in zip("abc", pairs, strict=False))],
)
def test_wrapper_that_would_count_from_0_again_is_refused_before_any_save(tmp_path, wrap):
    script = partial(scripts.in_a_helper, batches_of=lambda loop, train: wrap(loop.enumerate(train)))
    run = launch(script, 1, tmp_path)
    run.refused("loop.enumerate is wrapped", "Wrap the loader")
    assert ([key for key, _ in run.events()], steps(tmp_path)) == (["step 1"], [])


def test_pass_that_has_been_left_is_not_taken_for_an_empty_one(tmp_path):
    def batches_of(loop, train):
        pairs = loop.enumerate(train)
        for _ in pairs:
            break
        return pairs

    launch(partial(scripts.in_a_helper, batches_of=batches_of), 1, tmp_path).refused("Call loop.enumerate anew")


def test_large_arrays_are_not_stored_twice_for_the_start_of_an_epoch(tmp_path):
    def script(run):
        model = make_model()
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "buffer": torch.rand(17 << 20)}
        with run.protect(state) as loop:
            for _ in loop.epochs(1):
                state["buffer"] += 1
                scripts.train_one_epoch(run, model, state["optimizer"], loop.enumerate(loader(4)))

    launch(script, 1, tmp_path).ok()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) >> 20 == 68


class Resumable:
    def __init__(self):
        self.batches, self.taken = iter(loader(shuffle=False)), 0

    def take(self):
        self.taken += 1
        return [next(self.batches)]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        while self.taken < state["taken"]:
            self.take()


@pytest.mark.parametrize(
    ("script", "killed_at", "resumed_at"),
    [
        (taking_from(Resumable, Resumable.take), 3, 3),
        (taking_from(lambda: loader(shuffle=False, num_workers=1, persistent_workers=True), iter), 10, 9),
    ],
    ids=["an object of state", "whole passes"],
)
def test_own_iterator_that_loses_nothing_is_exact(tmp_path, script, killed_at, resumed_at):
    launch(script, 1, tmp_path, killed_at).killed()
    run = launch(script, 1, tmp_path).ok()
    assert (first_step(run), run["result"]) == (resumed_at, launch(script).ok()["result"])


def test_ranks_that_disagree_or_have_no_group_are_refused(tmp_path):
    def script(run):
        run.options["max_steps"] = 5 + int(os.environ["LOCAL_RANK"])
        scripts.distributed(run)

    launch(script, 2, tmp_path).refused("Ranks 0 and 1 disagree about max_steps: 5 and 6")
    launch(simple, 2, tmp_path).refused("Call init_process_group")


def test_use_outside_the_block_and_a_trainers_job_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="Enter the loop first"):
        PreemptLoop(tmp_path, {}).epochs(3)
    Script().launch(tmp_path, kill_at(3)).killed()
    launch(simple, 1, tmp_path).refused("IncompatibleCheckpointError")


def test_example_resumes_exactly_and_imports_no_lightning(tmp_path):
    def example(store):
        return Command("-X", "importtime", ROOT / "examples/loop.py", store, cwd=tmp_path, LIGHTNING_PREEMPT_JOB_ID=JOB)

    calm, stopped = example("calm"), example("store")
    wait_until(lambda: "Epoch 1:" in stopped.output)
    stopped.process.terminate()
    stopped.ends_with(143)
    resumed = example("store").ok()
    assert ("Epoch 1:" in resumed.output, "verified" in resumed.output) == (False, True)
    assert "lightning.pytorch" not in calm.ok().output
    assert digest(load_checkpoint(tmp_path / "store" / JOB)) == digest(load_checkpoint(tmp_path / "calm" / JOB))


@launchers
@pytest.mark.parametrize(
    "launcher",
    [
        [],
        [
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
            "--nproc-per-node=2",
        ],
    ],
)
def test_rehearse(tmp_path, launcher):
    script = [sys.executable, *launcher, ROOT / "examples/loop.py", "store"]
    run = Command("-m", "lightning_preempt._cli", "rehearse", "--json", "--", *script, cwd=tmp_path).ok()
    report = json.loads(run.output[run.output.index("{") :])
    assert (report["verdict"], len(report["resumes"]), report["notes"]) == ("exact", 4, [])
