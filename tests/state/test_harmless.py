"""Scripts that are fine without the callback are fine with it, killed or not."""

import collections
import math
import os
import queue
import random
import tempfile
import threading
import time
import weakref

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_preempt._session.safety_net import Failure, leaves_attributes
from tests.support.internals import settle, shorten_waits
from tests.support.processes import note
from tests.support.sweep import assert_continues, history
from tests.support.training import At, Model, Samples, Script, kill_at, loader, steps


class Labelled(torch.Tensor):
    pass


class Link:
    def __init__(self, before):
        self.before = before


def chain(module, before):
    for _ in range(200):
        before = Link(before)
    return before


def counting(make, change):
    return lambda module, before: change(make() if before is None else before)


# Each gives an attribute's next value, from the module and its last one.
HABITS = {
    "counter": lambda module, before: module.global_step + 1,
    "huge number": lambda module, before: (before or 1) << 3000,
    "deadline": lambda module, before: before or time.time() + 3600,
    "clock": lambda module, before: time.time(),
    "process": lambda module, before: os.getpid(),
    "folder": lambda module, before: before or os.path.join(tempfile.gettempdir(), os.urandom(4).hex()),
    "file": lambda module, before: before or open(os.devnull),  # noqa: SIM115
    "lock": lambda module, before: {"lock": threading.Lock(), "steps": module.global_step},
    "dead proxy": lambda module, before: [weakref.proxy(Link(None))],
    "linked list": chain,
    "cycle": counting(list, lambda held: (held.append(held), held)[1]),
    "view": lambda module, before: module.head[1].weight.data[0],
    "named fields": counting(lambda: np.zeros(2, [("a", "i4")]), lambda held: (held["a"].__iadd__(1), held)[1]),
    "objects in an array": lambda module, before: np.array([Link(None)]),
    "sparse": lambda module, before: torch.eye(2).to_sparse() * module.global_step,
    "labelled": lambda module, before: torch.ones(2).as_subclass(Labelled),
    "freed": lambda module, before: (held := torch.ones(99), held.untyped_storage().resize_(0))[0],
    "generator": counting(lambda: random.Random(1), lambda held: (held.random(), held)[1]),
    "iterator": counting(lambda: iter(range(99)), lambda held: (next(held), held)[1]),
    "deque": counting(lambda: collections.deque(maxlen=2), lambda held: (held.append(torch.ones(2)), held)[1]),
    "queue": lambda module, before: before or queue.Queue(),
    "too large": lambda module, before: [module.global_step] * 200_000,
    "function": lambda module, before: lambda: before,
}


def with_habits(names, has_save_hook):
    class Mixed(Model):
        def on_train_batch_end(self, *_):
            for at, name in enumerate(names):
                setattr(self, f"held{at}", HABITS[name](self, getattr(self, f"held{at}", None)))

    if has_save_hook:
        Mixed.on_save_checkpoint = lambda self, checkpoint: checkpoint.update(drawn=random.random())
    return Script(Mixed)


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_attributes_changes_a_run_or_stops_its_resume(seed, tmp_path):
    chance = random.Random(seed)
    names = [*list(HABITS)[seed::8], *chance.sample(list(HABITS), 4)]  # All come up.
    script = with_habits(names, has_save_hook=seed % 2)
    calm = script.launch().ok()
    assert history(script.launch(tmp_path / "whole").ok(), 0) == history(calm, 0), names
    step = chance.randrange(3, 12)
    script.launch(tmp_path, kill_at(step)).killed()
    assert_continues(script.launch(tmp_path).ok(), calm, step - 1, 1)


def test_optimizer_that_has_gained_a_setting_resumes(tmp_path):
    def with_settings(**settings):
        class Descent(torch.optim.Optimizer):
            def step(self, closure):
                closure()
                for parameter in self.param_groups[0]["params"]:
                    parameter.data -= parameter.grad * math.prod(self.param_groups[0][name] for name in settings)

        return Script(
            type("Own", (Model,), {"configure_optimizers": lambda it: Descent(it.parameters(), {**settings})})
        )

    with_settings(lr=0.01).launch(tmp_path, kill_at(7)).killed()
    run = with_settings(lr=0.01, damping=1.0).launch(tmp_path).ok()
    assert (run["start"], run["result"]) == (6, with_settings(lr=0.01).result())


def test_fingerprint_leaves_a_batch_resizable(tmp_path):
    buffer = torch.empty(0)

    def collate(samples):
        return {"x": default_collate(samples), "padding": buffer.resize_(len(buffer) + 4, 5).zero_()}

    Script(train=lambda: DataLoader(Samples(), 4, collate_fn=collate), val=None).launch(tmp_path).ok()


class Offloads(Model):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.Parameter(torch.ones(16 << 20), requires_grad=False)

    def on_train_batch_start(self, *_):
        self.frozen.untyped_storage().resize_(0)

    def on_after_backward(self):
        self.frozen.untyped_storage().resize_(self.frozen.nbytes)
        self.frozen.data.fill_(1)

    def on_train_end(self):
        settle(self.trainer)
        note("is patched", "resize_" in vars(torch.UntypedStorage))


def test_memory_that_the_script_frees_is_copied_first(tmp_path):
    run = Script(Offloads, val=None, trainer={"max_epochs": 1}).launch(tmp_path, keep_last=9).ok()
    assert steps(tmp_path) == [4, 4, 3, 2, 1]  # Before and after its `on_train_end`.
    assert not run["is patched"]


def test_save_does_not_set_a_generator_that_a_thread_may_use(tmp_path):
    class Watched(random.Random):
        def setstate(self, state):
            note("set")

    class Draws(Model):
        def setup(self, stage):
            self.source = Watched(1)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["version"] = 1

    assert "set" not in Script(Draws).launch(tmp_path).ok()


class SkipsOnOneRank(Model):
    def setup(self, stage):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if (self.global_rank, self.current_epoch, batch_idx) != (1, 0, 1):
            self.optimizers().step()


def test_ranks_whose_steps_differ_save_and_end(tmp_path):
    run = Script(SkipsOnOneRank, lambda: loader(32), None, ranks=2).launch(tmp_path).ok()
    assert [dict(run.events(rank))["result"][0] for rank in range(2)] == [12, 11]
    assert steps(tmp_path)[0] == 12


def test_rank_0_may_work_at_the_end_for_longer_than_the_timeout(tmp_path):
    def export(trainer):
        time.sleep(3) if trainer.is_global_zero else shorten_waits(trainer, 2)

    Script(val=None, ranks=2).launch(tmp_path, At(0, export, "on_train_end", None), every_n_train_steps=99).ok()
    assert steps(tmp_path) == [6, 6]  # Before and after its `on_train_end`.


def test_model_under_fsdp2_can_be_moved_after_fit(tmp_path):
    """Moving a DTensor swaps it, which torch refuses if there is a weak reference to it."""

    class Sharded(Model):
        def configure_model(self):
            fully_shard(self.backbone[0], mesh=self.device_mesh["data_parallel"])

        def on_fit_end(self):
            note("references", sum(map(weakref.getweakrefcount, self.parameters())))
            self.double()

    script = Script(Sharded, val=None, ranks=2, trainer=lambda: {"strategy": ModelParallelStrategy(2, 1)})
    assert script.launch(tmp_path).ok()["references"] == 0


class LargeState:
    def __init__(self):
        self.order, self.at, self.samples = random.Random(1).sample(range(5000), 5000), 0, Samples(64).features

    def __iter__(self):
        while self.at < 16:
            self.at += 1
            yield self.samples[[index % 64 for index in self.order[4 * self.at :][:4]]]
        self.at = 0

    def state_dict(self):
        note("asked")
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_large_state_of_a_loader_is_not_copied_with_every_batch(tmp_path):
    script = Script(train=LargeState, val=None, trainer={"max_epochs": 1})
    run = script.launch(tmp_path / "calm", every_n_train_steps=99).ok()
    assert sum(key == "asked" for key, _ in run.events()) <= 6
    script.launch(tmp_path, kill_at(10)).killed()
    resumed = script.launch(tmp_path).ok()
    assert (resumed["start"], resumed["result"]) == (9, script.result())
    assert "Replaying" not in resumed.output


class Messages(IterableDataset):
    def __len__(self):
        return 16

    def __iter__(self):
        for number, sample in enumerate(Samples().features):
            note("taken", number)
            yield sample


def test_stop_takes_nothing_more_from_a_stream(tmp_path):
    term = At(2, lambda _: os.kill(os.getpid(), 15))
    run = Script(train=lambda: DataLoader(Messages(), 4)).launch(tmp_path, term).ends_with(143)
    assert [number for key, number in run.events() if key == "taken"] == list(range(8))


class CountsLines(L.Callback):
    """Its count is of lines in a file that each machine has for itself."""

    def __init__(self, rank):
        self.rank, self.count = rank, 0

    def on_train_start(self, trainer, module):
        type(self).written = 0

    def on_train_batch_end(self, trainer, *_):
        type(self).written += 1
        self.count += 1
        assert self.count == self.written or trainer.global_rank != self.rank


@pytest.mark.parametrize("ranks", [1, 2])
def test_attribute_that_crashes_two_launches_is_left_out_of_the_third(tmp_path, ranks):
    script = Script(callbacks=lambda: [CountsLines(ranks - 1)], ranks=ranks)
    script.launch(tmp_path, kill_at(4)).killed()
    for _ in range(2):
        failed = script.launch(tmp_path).wait()
        assert any(failed.codes)
        assert "failed alike" not in failed.output
    run = script.launch(tmp_path).ok()
    assert run["start"] == 3
    assert "failed alike" in run.output
    assert "callbacks.CountsLines.count" in run.output
    assert "verified" not in run.output


@pytest.mark.parametrize(
    ("launches", "is_left"),
    [
        ("", False),
        ("a", False),
        ("a a", True),
        ("a b", False),
        ("b a a", True),
        ("a a b", False),
        ("ab bc", True),  # Each letter is one rank's error.
        ("a a A", False),  # A capital is a launch without attributes.
        ("a a A a a", False),
        ("a a B a a", True),
    ],
)
def test_when_attributes_are_left(launches, is_left):
    failures = [Failure(at, each.islower(), each.lower()) for at, word in enumerate(launches.split()) for each in word]
    assert leaves_attributes(failures) == is_left
