"""Another number of ranks, or another batch size."""

import collections
import os
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.support.kinds import OneCycle
from tests.support.processes import note
from tests.support.sweep import CAVEAT, assert_continues
from tests.support.training import At, Model, Samples, Script, digest, kill_at, loader

SIZE = 61


class Numbered(Samples):
    def __getitem__(self, index):
        return torch.cat([super().__getitem__(index), torch.tensor([index])])


class Notes(Model):
    def __init__(self):
        super().__init__()
        self.backbone[1] = torch.nn.Identity()

    def on_train_batch_start(self, batch, batch_idx):
        state = [self.state_dict(), self.trainer.optimizers[0].state_dict(), self.lr_schedulers().state_dict()]
        note(f"state {self.global_step}", digest(state))
        note("draw", torch.rand(()).item())

    def training_step(self, batch, batch_idx):
        note("trained", [self.current_epoch, self.global_step, batch[:, 5].int().tolist()])
        return super().training_step(batch[:, :5], batch_idx)


def script(ranks, batch_size=2, **options):
    options = options or {"shuffle": True}
    return Script(
        Notes, lambda: DataLoader(Numbered(SIZE), batch_size, **options), ranks=ranks, trainer={"max_epochs": 2}
    )


def trained(run, ranks, epoch, before=1000):
    batches = [seen for rank in range(ranks) for key, seen in run.events(rank) if key == "trained"]
    return [index for in_epoch, step, indices in batches if in_epoch == epoch and step < before for index in indices]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 2), (1, 2)], {}),
        ([(2, 2), (3, 2)], {"shuffle": True, "num_workers": 1}),
        ([(1, 2), (4, 2)], {}),
        ([(1, 2), (2, 2)], {"shuffle": True, "num_workers": 1, "generator": torch.Generator()}),
        ([(1, 2), (1, 5)], {"shuffle": False}),
        ([(2, 2), (3, 1), (1, 3), (2, 2)], {}),
    ],
)
def test_rest_of_the_epoch_is_just_the_samples_not_yet_trained_on(tmp_path, shapes, options):
    seen, step, before = [], 0, None
    for number, (ranks, batch_size) in enumerate(shapes, 1):
        is_last = number == len(shapes)
        run = script(ranks, batch_size, **options).launch(tmp_path, *[kill_at(step + 4)] * (not is_last))
        run = run.ok() if is_last else run.killed()
        assert run["start"] == step
        if before:
            assert all(dict(run.events(rank))[f"state {step}"] == before[f"state {step}"] for rank in range(ranks))
            assert len({next(value for key, value in run.events(r) if key == "draw") for r in range(ranks)}) == ranks
            assert run.output.count(CAVEAT) == run.output.count("effective batch size has changed") == 1
        seen += trained(run, ranks, 0, 1000 if is_last else step + 3)
        step, before = step + 3, run
    assert set(seen) == set(trained(run, ranks, 1)) == set(range(SIZE))
    assert len(seen) - SIZE < ranks, collections.Counter(seen).most_common(3)
    assert [key.split()[0] for key, _ in run.events() if key.startswith(("validation", "epoch"))] == [
        "validation",
        "epoch",
    ] * 2


def test_resume_within_the_dealt_epoch_is_exact(tmp_path):
    script(1).launch(tmp_path / "a", kill_at(4)).killed()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    reference = script(2).launch(tmp_path / "a").ok()
    script(2).launch(tmp_path / "b", kill_at(8)).killed()
    run = script(2).launch(tmp_path / "b").ok()
    assert CAVEAT not in run.output
    assert_continues(run, reference, 7, 2)


def test_resize_after_an_epochs_last_batch(tmp_path):
    script(2).launch(tmp_path, At(16, lambda _: os.kill(os.getpid(), signal.SIGTERM))).ends_with(143)
    run = script(1).launch(tmp_path).ok()
    assert [key for key, _ in run.events()[:3]] == ["start", "validation 15", "epoch 0"]
    assert (trained(run, 1, 0), sorted(trained(run, 1, 1))) == ([], list(range(SIZE)))


def test_accumulation_that_offsets_fewer_ranks_is_honoured(tmp_path):
    two = Script(OneCycle, lambda: loader(32), ranks=2)
    two.launch(tmp_path, kill_at(4)).killed()
    run = replace(two, ranks=1, trainer={"accumulate_grad_batches": 2}).launch(tmp_path).ok()
    assert "accumulate_grad_batches was 1 and is 2" in run.output
    assert "OneCycleLR" not in run.output
    assert (run["start"], run["result"][0]) == (3, 12)


def test_position_that_cannot_be_mapped_is_said(tmp_path):
    sampler = WeightedRandomSampler(range(1, SIZE + 1), 20)
    script(2, sampler=sampler).launch(tmp_path, kill_at(4)).killed()
    run = script(1, sampler=sampler).launch(tmp_path).ok()
    assert "the position cannot be carried over, so epoch 0 starts over" in run.output
    assert (run["start"], len(trained(run, 1, 0))) == (3, 20)
