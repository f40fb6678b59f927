"""Overlapping attempts, kills, damage and pruning on a real folder, against a list of what was committed."""

import itertools
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lightning_preempt import DamagedCheckpointError, SupersededError
from lightning_preempt._io.fallback import load_newest_valid
from lightning_preempt._io.reader import LoadOptions
from lightning_preempt._store.job import Job
from lightning_preempt._store.manifest import Manifest
from lightning_preempt._store.store import Store
from tests.support import marks
from tests.support.attempts import open_job
from tests.support.damage import empty, flip, truncate
from tests.support.operations import before_each_operation

KEEP_LAST = 2


def has_whole_manifest(folder):
    with suppress(OSError, DamagedCheckpointError):
        return Manifest.decode((folder / "manifest.json").read_bytes())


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
        self.late = set()  # Attempts that have written after they were replaced.
        self.alive, self.commits, self.launches, self.values = {}, [], 0, itertools.count(1)

    def teardown(self):
        shutil.rmtree(self.root)

    def ranked(self):
        return sorted(self.commits, key=lambda commit: (commit.launch, commit.value), reverse=True)

    def stored(self):
        """Without its marker, one counts only while no other has one."""
        marked = [commit for commit in self.ranked() if (commit.folder / "COMMITTED").exists()]
        return marked or [commit for commit in self.ranked() if has_whole_manifest(commit.folder)]

    @rule()
    def launch(self):
        self.launches += 1
        manager = self.alive[self.launches] = open_job(self.root, keep_last=KEEP_LAST, on_corrupt="restart")
        manager.load_latest()
        manager.claim({})
        manager.await_pruning()

    def save(self, launch):
        value, manager = next(self.values), self.alive[launch]
        # Steps go down, so that nothing can lean on them for order.
        manager.save({"value": torch.full((9,), value)}, {"step": 10_000 - value}).start()
        manager.wait()
        manager.await_pruning()
        self.late |= {manager.attempt.number} if launch < self.launches else set()
        is_first = not any(self.root.glob("job/_checkpoints/*/COMMITTED"))
        for folder in self.root.glob(f"job/_checkpoints/*-step{10_000 - value}"):
            if not ((folder / "COMMITTED").exists() or (is_first and has_whole_manifest(folder))):
                continue
            is_whole = len({path.name for path in folder.iterdir()} - {"COMMITTED"}) == 3
            assert is_whole or launch < self.launches, (
                "only a superseded attempt can lose files to a newer one's pruning"
            )
            self.commits.append(Commit(launch, value, folder, damaged=not is_whole))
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

    @precondition(lambda self: self.stored() and not self.alive)
    @rule()
    def copy_without_empty_files(self):
        stored = self.stored()
        for folder in self.root.glob("job/_checkpoints/*"):
            if folder not in [commit.folder for commit in stored]:
                shutil.rmtree(folder)
        for commit in stored:
            (commit.folder / "COMMITTED").unlink(missing_ok=True)

    @invariant()
    def torn_saves_do_not_pile_up(self):
        if self.launches in self.alive:
            history = self.job.history()
            assert {name.attempt.number for name in history.torn()} <= {self.launches - 1, self.launches, *self.late}

    @invariant()
    def newest_commit_is_never_deleted(self):
        if self.commits and not self.ranked()[0].damaged:
            assert self.stored()[0] is self.ranked()[0]

    @invariant()
    def a_resume_gets_the_newest_whole_commit(self):
        loaded = load_newest_valid(self.job, LoadOptions(weights_only=True)).checkpoint
        expected = [[commit.value] * 9 for commit in self.stored() if not commit.damaged]
        assert ([loaded.state["value"].tolist()] if loaded else []) == expected[:1]


@pytest.mark.parametrize(("saves", "operation"), [(1, 3), (2, 4)], ids=["before its manifest", "before its marker"])
def test_commit_of_a_replaced_attempt_is_pruned_however_late_it_comes(saves, operation):
    state = Attempts()
    state.launch()
    state.be_replaced_while_saving(saves=saves, target_operation=operation)
    assert [commit.damaged for commit in state.stored()] == [False] * saves + [True]
    state.save(2)
    assert [commit.launch for commit in state.stored()] == [2, 2]
    state.teardown()


TestAttempts = pytest.mark.timeout(3000)(Attempts.TestCase)
TestAttempts.settings = settings(
    max_examples=600 if marks.IS_SOAK else 30, stateful_step_count=20, derandomize=not marks.IS_SOAK, deadline=None
)
