"""A script that splits its data anew at each launch never trains on what it holds out."""

import re

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, random_split

from lightning_preempt import PreemptCheckpoint
from tests.support.processes import Launch, note
from tests.support.training import JOB, Model, Samples, Script, kill_at

REFUSAL = "has split its data otherwise"


class Noted(Samples):
    def __getitem__(self, index):
        note("read", int(index))
        return super().__getitem__(index)


class Parts(L.LightningDataModule):
    def setup(self, stage):
        self.train_set, self.val_set, self.test_set = random_split(Noted(64), [16, 24, 24])

    def train_dataloader(self):
        return DataLoader(self.train_set, 4)


def subsets():
    train, val = random_split(Noted(64), [16, 48])
    return {"train_dataloaders": DataLoader(train, 4), "val_dataloaders": DataLoader(val, 4)}, lambda: val.indices


def of_two_copies():
    order = np.random.default_rng().permutation(64)
    train, val = Subset(Noted(64), order[:16]), Subset(Samples(64), order[16:])
    return {"train_dataloaders": DataLoader(train, 4), "val_dataloaders": DataLoader(val, 4)}, lambda: val.indices


def samplers():
    train, val = (SubsetRandomSampler(each) for each in torch.randperm(64).split([16, 48]))
    loaders = (DataLoader(Noted(64), 4, sampler=each) for each in (train, val))
    return dict(zip(("train_dataloaders", "val_dataloaders"), loaders, strict=True)), lambda: val.indices


def in_datamodule():
    data = Parts()
    return {"datamodule": data}, lambda: [*data.val_set.indices, *data.test_set.indices]


def with_test_part_elsewhere():
    train, _ = random_split(Noted(64), [16, 48])
    return {"train_dataloaders": DataLoader(train, 4)}, list


def slices():
    return {"train_dataloaders": DataLoader(Samples(64).features[torch.randperm(64)[:32]], 8)}, list


def launch(split, dirpath, *callbacks, seed=None, **options):
    def main():
        torch.seed() if seed is None else torch.manual_seed(seed)
        data, held_out = split()
        ours = PreemptCheckpoint(dirpath, job_id=JOB, every_n_train_steps=1, **options)
        Script().make_trainer(*callbacks, ours, limit_val_batches=0).fit(Model(), **data)
        note("held out", list(map(int, held_out())))

    return Launch(main)


def read(run):
    return {index for key, index in run.events() if key == "read"}


@pytest.mark.parametrize("split", [subsets, of_two_copies, samplers, in_datamodule])
def test_split_comes_back_also_for_a_finished_job(tmp_path, split):
    trained = read(launch(split, tmp_path, kill_at(6)).killed())
    second, third = (launch(split, tmp_path).ok() for _ in range(2))
    assert (second["start"], read(second), "start" in third) == (5, trained, False)
    assert set(second["held out"]) == set(third["held out"]) == set(range(64)) - trained
    assert "got their earlier samples back" in second.output


@pytest.mark.parametrize("split", [with_test_part_elsewhere, slices])
@pytest.mark.parametrize("has_finished", [False, True])
def test_part_out_of_reach_is_refused_with_a_seed_that_works(tmp_path, split, has_finished):
    launch(split, tmp_path).ok() if has_finished else launch(split, tmp_path, kill_at(6)).killed()
    output = launch(split, tmp_path).refused(REFUSAL).output
    run = launch(split, tmp_path, seed=int(re.search(r"manual_seed\((\d+)\)", output)[1])).ok()
    assert f"from step {12 if has_finished else 5}," in run.output
    assert REFUSAL not in run.output


def test_sample_with_nothing_held_out_can_be_excluded(tmp_path):
    launch(with_test_part_elsewhere, tmp_path, kill_at(6)).killed()
    assert launch(with_test_part_elsewhere, tmp_path, exclude_state="train_dataloader.dataset").ok()["start"] == 5


@pytest.mark.parametrize(("size", "leaks"), [(48, False), (16, True)])
def test_edited_proportion_stands_unless_it_holds_out_what_was_trained_on(tmp_path, size, leaks):
    def split(size):
        train, val = random_split(Samples(64), [size, 64 - size])
        return {"train_dataloaders": DataLoader(train, 8), "val_dataloaders": DataLoader(val, 4)}, lambda: val.indices

    launch(lambda: split(32), tmp_path, kill_at(6), seed=1).killed()
    run = launch(lambda: split(size), tmp_path, seed=1)
    assert run.refused(REFUSAL, "val_dataloader.dataset") if leaks else len(run.ok()["held out"]) == 64 - size
