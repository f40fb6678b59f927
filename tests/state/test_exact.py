"""Each script is resumed at its boundaries, and must do just what it does undisturbed and without the callback."""

import random
from collections import UserList
from dataclasses import replace

import lightning.pytorch.callbacks as callbacks
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import habits, kinds
from tests.support.sweep import IS_THOROUGH, assert_exact_everywhere, assert_exact_in_a_sample
from tests.support.training import Samples, Script, loader


def seeded():
    return torch.Generator().manual_seed(1)


def workers(count=2, persistent=False):
    return {"num_workers": count, "persistent_workers": persistent}


def stream(kind=kinds.Stream, make=DataLoader, **options):
    return lambda: make(kind(), batch_size=4, **options)


def stateful(**options):
    return StatefulDataLoader(Samples(noisy=True), batch_size=4, shuffle=True, **options)


def combined(mode, short=lambda: loader(8, noisy=True)):
    return lambda: CombinedLoader({"long": loader(20), "short": short()}, mode)


def shared_loader():
    data = loader(noisy=True, **workers())
    return Script(train=lambda: data, val=lambda: data, trainer={"max_epochs": 2})


def scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**8, growth_interval=3))]}


def stop_early():
    return [callbacks.EarlyStopping("val_loss", patience=2, min_delta=100)]


def finetuning():
    return [callbacks.BackboneFinetuning(1, should_align=False)]


CORE = {
    "plain": Script(),
    "accumulation": Script(train=lambda: loader(28), trainer={"accumulate_grad_batches": 3}),
    "val_check_interval": Script(trainer={"val_check_interval": 3}),
    "max_steps": Script(trainer={"max_steps": 10, "max_epochs": -1}),
    "max_steps at a validation": Script(trainer={"max_steps": 8}),
    "plateau scheduler": Script(kinds.Plateau),
    "manual optimisation": Script(kinds.Manual),
    "early stopping": Script(callbacks=stop_early, trainer={"max_epochs": 9}),
    "torchmetrics": Script(kinds.WithMetrics),
    "epoch hooks": Script(kinds.EpochHooks),
    "persistent workers": Script(train=lambda: loader(20, noisy=True, **workers(2, True)), trainer={"max_epochs": 2}),
    "stream": Script(train=stream()),
    "cycled loaders": Script(train=combined("max_size_cycle"), trainer={"max_epochs": 2}),
    "reloaded every two epochs": Script(
        datamodule=kinds.Curriculum, trainer={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4}
    ),
    "two ranks": Script(kinds.WithMetrics, ranks=2),
}
LOOP = {
    "no validation": Script(val=None),
    "accumulation scheduler": Script(
        train=lambda: loader(24), callbacks=lambda: [callbacks.GradientAccumulationScheduler({0: 3, 1: 1, 2: 2})]
    ),
    "validation within accumulation": Script(trainer={"accumulate_grad_batches": 2, "val_check_interval": 3}),
    "validation across epochs": Script(trainer={"val_check_interval": 5, "check_val_every_n_epoch": None}),
    "every second epoch": Script(trainer={"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
    "limit_train_batches": Script(trainer={"limit_train_batches": 3}),
    "min_epochs": Script(callbacks=stop_early, trainer={"min_epochs": 4, "max_epochs": 9}),
    "one batch an epoch": Script(train=lambda: loader(4), trainer={"max_epochs": 5}),
    "epoch scheduler": Script(kinds.ByEpoch),
    "one cycle": Script(kinds.OneCycle),
    "bf16": Script(trainer={"precision": "bf16-mixed"}),
    "fp16 with a scaler": Script(trainer=scaler),
    "float64": Script(trainer={"precision": "64-true"}),
}
DATA = {
    "augmentation": Script(train=lambda: loader(noisy=True)),
    "three workers": Script(train=lambda: loader(40, noisy=True, **workers(3)), trainer={"max_epochs": 1}),
    "persistent workers cut short": Script(
        train=lambda: loader(40, noisy=True, **workers(2, True)), trainer={"limit_train_batches": 3}
    ),
    "persistent validation workers": Script(val=lambda: loader(24, noisy=True, shuffle=False, **workers(2, True))),
    "loader's generator": Script(train=lambda: loader(generator=seeded())),
    "loader's generator with workers": Script(train=lambda: loader(noisy=True, generator=seeded(), **workers())),
    "sampler's generator": Script(train=lambda: loader(sampler=RandomSampler(range(16), generator=seeded()))),
    "weighted sampler": Script(train=lambda: loader(sampler=WeightedRandomSampler(range(1, 17), 16))),
    "sampler that counts epochs": Script(train=lambda: loader(sampler=kinds.CountsItsOwnEpochs())),
    "batch sampler's generator": Script(
        train=lambda: loader(batch_sampler=kinds.LazyBatches(np.random.default_rng(0))), trainer={"max_epochs": 2}
    ),
    "dataset's generator in workers": Script(train=lambda: DataLoader(kinds.OwnNoise(), 4, **workers(2, True))),
    "own index class": Script(
        train=lambda: DataLoader(kinds.ByKey(), 4, sampler=[*map(kinds.Key, range(16))], **workers(1))
    ),
    "loaders made before our setup": Script(callbacks=lambda: [kinds.AsksForLength()]),
    "no batching": Script(train=lambda: DataLoader(Samples().features.view(4, 4, 5), None, shuffle=True)),
    "batches in memory": Script(train=lambda: UserList(Samples().features.split(4)), val=None),
    "DataLoader subclass": Script(train=lambda: kinds.Doubling(Samples(), 4, shuffle=True, **workers())),
    "stream in workers": Script(train=stream(**workers())),
    "stream in persistent workers": Script(train=stream(**workers(2, True))),
    "stream with a length": Script(train=stream(kinds.SizedStream)),
    "stateful loader": Script(train=stateful),
    "stateful loader with workers": Script(train=lambda: stateful(**workers(2, True))),
    "stateful stream": Script(train=stream(kinds.ResumableStream, StatefulDataLoader)),
    "stateful stream in workers": Script(train=stream(kinds.ResumableStream, StatefulDataLoader, **workers())),
    "own stateful loader": Script(train=kinds.OwnLoader),
    "shortest loader": Script(train=combined("min_size")),
    "longest loader": Script(train=combined("max_size"), trainer={"max_epochs": 2}),
    "cycled stream": Script(
        train=combined("max_size_cycle", stream(lambda: kinds.Stream(8))), trainer={"max_epochs": 2}
    ),
    "one loader for training and validation": shared_loader(),
    "reloaded every epoch": Script(datamodule=kinds.Curriculum, trainer={"reload_dataloaders_every_n_epochs": 1}),
    "datamodule with state": Script(datamodule=kinds.Curriculum),
    "datamodule that holds the position": Script(datamodule=kinds.HoldsPosition),
    "datamodule that holds a stateful loader": Script(datamodule=lambda: kinds.HoldsStatefulLoader(stateful())),
}
STATE = {
    "BackboneFinetuning": Script(kinds.HeadOnly, callbacks=finetuning),
    "unfreezing by hand": Script(kinds.Unfreezes),
    "EMA": Script(callbacks=lambda: [kinds.Ema()]),
    "SWA": Script(kinds.ByEpoch, callbacks=lambda: [callbacks.StochasticWeightAveraging(0.01, 2)]),
    "WeightAveraging": Script(callbacks=lambda: [callbacks.WeightAveraging()]),
}
RANKS = {
    "three ranks": Script(kinds.Deep, lambda: loader(36), ranks=3, trainer={"max_epochs": 2}),
    "four ranks": Script(kinds.Deep, lambda: loader(32), None, ranks=4, trainer={"max_epochs": 2}),
    "three ranks accumulating": Script(
        kinds.Deep,
        lambda: loader(48),
        ranks=3,
        trainer={"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 1},
    ),
    "two ranks with workers": Script(
        train=lambda: loader(24, noisy=True, **workers(1)), ranks=2, trainer={"max_epochs": 2}
    ),
    "two ranks, manual": Script(kinds.Manual, ranks=2),
    "two ranks that drift apart": Script(kinds.HeadOnly, callbacks=finetuning, ranks=2),
}
HABITS = {
    "weights cast at the start": Script(habits.CastsItself, val=None, trainer={"max_epochs": 1}),
    "unsaved attributes": Script(habits.Unsaved),
    "Trainer's setting changed by a hook": Script(habits.ClipsLater, val=None),
    "replay buffer shared with a stream": Script(habits.Agent, lambda: None, None),
    "optimizers set up again": Script(habits.Staged),
    "optimizer swapped by hand": Script(habits.SwapsOptimizer),
    "layers added and replaced": Script(habits.Grows),
    "pruning": Script(
        callbacks=lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)]
    ),
    "saving that disturbs": Script(habits.DisturbsWhenSaved),
    "loader made from the step": Script(habits.ByStep, lambda: None, trainer={"reload_dataloaders_every_n_epochs": 1}),
    "dataset edited by hooks": Script(
        train=lambda: DataLoader(habits.Listed(), 4), callbacks=lambda: [habits.EditsTheData()]
    ),
    "dataset edited by hooks, with workers": Script(
        train=lambda: DataLoader(habits.Listed(), 4, **workers(1)), val=None, callbacks=lambda: [habits.EditsTheData()]
    ),
    "pass counter and lazy generator": Script(
        train=lambda: loader(sampler=habits.CountsPasses(), collate_fn=habits.SeedsAtFirstUse(), **workers(1, True))
    ),
    "pipeline that counts passes": Script(train=stream(habits.Pipeline), val=None),
    "shuffle buffer": Script(train=stream(habits.Buffered, StatefulDataLoader), trainer={"max_epochs": 2}),
    "shuffle buffer in workers": Script(
        train=stream(habits.Buffered, StatefulDataLoader, **workers()), val=None, trainer={"max_epochs": 1}
    ),
    "stream that fails on its own state": Script(
        train=stream(habits.FailsOnItsOwnState, StatefulDataLoader), val=None, trainer={"max_epochs": 1}
    ),
    "one iterator for all epochs": Script(train=habits.Endless, val=None),
    "one iterator made at first use": Script(train=lambda: habits.Endless(lazily=True), val=None),
    "own scheduler, scaler and optimizer": Script(habits.StepsItsOwnScheduler, val=None),
    "lazy layer that is used late": Script(habits.LazyHead, val=None),
    "batch size raised within an epoch": Script(
        train=lambda: loader(batch_sampler=habits.Widening()), val=None, callbacks=lambda: [habits.Widens()]
    ),
    "stream seeded from the step": Script(habits.SeedsFromTheStep, lambda: None, None),
    "quantization-aware training": Script(habits.Quantized, val=None, trainer={"max_epochs": 2}),
    "a metric's plain attributes": Script(habits.KeepsExtremes, val=None, trainer={"max_epochs": 2}),
    "subclass of Tensor": Script(habits.KeepsAnImage, val=None),
    "batch size from the finder": Script(
        habits.FindsItsBatchSize, lambda: None, callbacks=lambda: [callbacks.BatchSizeFinder(max_trials=2)]
    ),
    "lazy stateful loader": Script(train=stream(habits.Rows, habits.LazyLoader)),
}
SCRIPTS = {**CORE, **LOOP, **DATA, **STATE, **RANKS, **HABITS}
ALWAYS_KILLED = {"plain", "accumulation", "persistent workers", "stream", "two ranks", "unsaved attributes"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in SCRIPTS])
def test_resume_is_exact(name, tmp_path):
    check = assert_exact_everywhere if name in ALWAYS_KILLED else assert_exact_in_a_sample
    check(SCRIPTS[name], tmp_path)


@pytest.mark.parametrize("count", [0, 2])
def test_batch_sampler_that_shares_the_models_generator_is_exact_though_we_cannot_tell(count, tmp_path):
    script = Script(
        train=lambda: loader(batch_sampler=kinds.LazyBatches(), **workers(count)), trainer={"max_epochs": 2}
    )
    assert_exact_in_a_sample(script, tmp_path, caveat="sampler did not repeat")


@pytest.mark.parametrize("seed", range(6 if IS_THOROUGH else 2))
def test_random_mix_is_exact(seed, tmp_path):
    pick = random.Random(seed).choice
    data = pick([script for script in DATA.values() if script.val and script.trainer in ({}, {"max_epochs": 2})])
    model = pick([kinds.Plateau, kinds.ByEpoch, kinds.EpochHooks, kinds.Unfreezes])
    settings = {"accumulate_grad_batches": pick([1, 2]), "num_sanity_val_steps": pick([0, 2]), "max_epochs": 3}
    settings |= pick([{}, {"val_check_interval": 2}, {"precision": "bf16-mixed"}, {"max_steps": 5}])
    if model is kinds.Plateau:
        settings.pop("max_steps", None)
    script = replace(
        data, model=model, trainer=settings, callbacks=pick([list, stop_early, lambda: [kinds.Ema()]]), seed=seed
    )
    assert_exact_in_a_sample(script, tmp_path)
