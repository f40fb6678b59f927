"""Overlapping attempts, kills, damage and pruning on a real folder, against a list of what was committed."""

import itertools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lightning_preempt import SupersededError
from lightning_preempt._io.fallback import load_newest_valid
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._store.job import Job
from lightning_preempt._store.store import Store
from tests.support.attempts import open_job
from tests.support.damage import empty, flip, truncate
from tests.support.operations import IS_SOAK, before_each_operation

KEEP_LAST = 2


@dataclass
class Commit:
    launch: int
    value: int
    folder: Path
    damaged: bool = False


class Attempts(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.job = Job(Store.open(str(self.root / "job")))
        self.alive, self.commits, self.launches, self.values = {}, [], 0, itertools.count(1)

    def teardown(self):
        shutil.rmtree(self.root)

    def ranked(self):
        return sorted(self.commits, key=lambda commit: (commit.launch, commit.value), reverse=True)

    def stored(self):
        return [commit for commit in self.ranked() if (commit.folder / "COMMITTED").exists()]

    @rule()
    def launch(self):
        self.launches += 1
        manager = self.alive[self.launches] = open_job(self.root, keep_last=KEEP_LAST, on_corrupt="restart")
        manager.load_latest()
        manager.claim({})

    def save(self, launch):
        value, manager = next(self.values), self.alive[launch]
        # Steps go down, so that nothing can lean on them for order.
        manager.save({"value": torch.full((9,), value)}, {"step": 10_000 - value}).start()
        manager.wait()
        for marker in self.root.glob(f"job/_checkpoints/*-step{10_000 - value}/COMMITTED"):
            is_whole = len(list(marker.parent.iterdir())) == 4
            assert is_whole or launch < self.launches, (
                "only a superseded attempt can lose files to a newer one's pruning"
            )
            self.commits.append(Commit(launch, value, marker.parent, damaged=not is_whole))
        return value

    @precondition(lambda self: self.alive)
    @rule(data=st.data())
    def save_undisturbed(self, data):
        launch, before = data.draw(st.sampled_from(sorted(self.alive))), self.stored()
        value = self.save(launch)
        if launch < self.launches:
            manager = self.alive.pop(launch)
            assert isinstance(manager.fatal_error(manager.status()), SupersededError)
            assert self.stored() == before
        else:
            assert self.stored()[0].value == value
            assert min(KEEP_LAST, 1 + sum(not commit.damaged for commit in before)) <= len(self.stored()) <= KEEP_LAST

    @precondition(lambda self: self.alive)
    @rule(data=st.data(), target_operation=st.integers(0, 16))
    def die_while_saving(self, data, target_operation):
        def die(number, tear):
            if number == target_operation:
                tear()
            if number >= target_operation:
                raise PermissionError

        launch = data.draw(st.sampled_from(sorted(self.alive)))
        with before_each_operation(die):
            self.save(launch)
        del self.alive[launch]

    @precondition(lambda self: self.launches in self.alive)
    @rule(target_operation=st.integers(3, 14), saves=st.integers(0, 3))
    def be_replaced_while_saving(self, target_operation, saves):
        def replace(number, tear):
            if number == target_operation:
                self.launch()
                for _ in range(saves):
                    self.save(self.launches)

        with before_each_operation(replace):
            self.save(self.launches)

    @precondition(lambda self: any(not commit.damaged for commit in self.stored()))
    @rule(data=st.data(), harm=st.sampled_from([flip, truncate, empty, Path.unlink]))
    def damage(self, data, harm):
        whole = [commit for commit in self.stored() if not commit.damaged]
        commit = whole[data.draw(st.integers(0, len(whole) - 1))]
        file = data.draw(st.sampled_from(["manifest.json", "rank0-state.json", "rank0-shared0.safetensors"]))
        harm(commit.folder / file)
        commit.damaged = True

    @invariant()
    def newest_commit_is_never_deleted(self):
        if self.commits and not self.ranked()[0].damaged:
            assert self.stored()[0] is self.ranked()[0]

    @invariant()
    def a_resume_gets_the_newest_whole_commit(self):
        loaded = load_newest_valid(self.job, LoadOptions(weights_only=True)).checkpoint
        expected = [[commit.value] * 9 for commit in self.stored() if not commit.damaged]
        assert ([loaded.state["value"].tolist()] if loaded else []) == expected[:1]


TestAttempts = Attempts.TestCase
TestAttempts.settings = settings(
    max_examples=600 if IS_SOAK else 50, stateful_step_count=20, derandomize=not IS_SOAK, deadline=None
)
