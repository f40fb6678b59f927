"""The rest of an epoch, divided anew after the number of ranks or the batch size has changed.

A distributed sampler deals one order of the dataset to the ranks in turn, so what they have trained on is always a
prefix of that order. The order itself can be made again from a few numbers.
"""

from collections.abc import Iterator, Sized
from types import SimpleNamespace
from typing import Any, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_preempt._state import format_1
from lightning_preempt._values import generators
from lightning_preempt._values.generators import GeneratorStates


class SampleOrder(TypedDict, total=False):
    """How to make an epoch's order again. Each `kind` of sampler has its own keys."""

    kind: str
    shuffle: bool
    seed: int
    epoch: int
    generators: GeneratorStates
    own_generator: bool


class EpochRest(TypedDict):
    """The first `done` of the `of` samples in `order` have been trained on."""

    order: SampleOrder | None
    of: int | None
    done: int


def replicas(loader: DataLoader[object]) -> tuple[int, int]:
    """This rank's place among those that share the data, and their number."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return (sampler.rank, sampler.num_replicas) if isinstance(sampler, DistributedSampler) else (0, 1)


def capture_sampler(loader: DataLoader[object]) -> GeneratorStates:
    """The generators that the usual samplers draw their order from."""
    own = generators.get_state(getattr(loader.sampler, "generator", None))
    return {**generators.capture_globals(), "loader.sampler.generator": own}


def describe_order(loader: DataLoader[object], generators_before_draw: GeneratorStates) -> SampleOrder | None:
    """`None` for a sampler whose order we cannot make without it."""
    if not is_plain(loader):
        return None
    sampler: Any = loader.sampler
    if isinstance(sampler, DistributedSampler):
        return {"kind": "distributed", "shuffle": sampler.shuffle, "seed": sampler.seed, "epoch": sampler.epoch}
    if isinstance(sampler, SequentialSampler):
        return {"kind": "sequential"}
    return {"kind": "random", "generators": generators_before_draw, "own_generator": sampler.generator is not None}


def is_plain(loader: DataLoader[object]) -> bool:
    """Whether the loader visits each sample once an epoch, in batches of one size."""
    sampler = loader.sampler
    if type(loader.batch_sampler) is not BatchSampler or loader.batch_sampler.sampler is not sampler:
        return False
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == _size(loader)
    return type(sampler) in (DistributedSampler, SequentialSampler)


def batches(loader: DataLoader[object], rest: EpochRest) -> Iterator[list[int]]:
    return iter(BatchSampler(_own_indices(loader, rest), loader.batch_size or 1, loader.drop_last))


def count_batches(loader: DataLoader[object], rest: EpochRest) -> int:
    return len(BatchSampler(range(_per_rank(loader, rest)), loader.batch_size or 1, loader.drop_last))


def _size(loader: DataLoader[object]) -> int:
    return len(cast(Sized, loader.dataset))


def _per_rank(loader: DataLoader[object], rest: EpochRest) -> int:
    left = max(0, _size(loader) - rest["done"])
    ranks = replicas(loader)[1]
    return int(left // ranks if getattr(loader.sampler, "drop_last", False) else -(-left // ranks))


def _own_indices(loader: DataLoader[object], rest: EpochRest) -> list[int]:
    rank, ranks = replicas(loader)
    left = _order(_size(loader), rest["order"] or {})[rest["done"] :]
    padded: list[int] = np.resize(left, _per_rank(loader, rest) * ranks)[rank::ranks].tolist()
    return padded


def _order(size: int, order: SampleOrder) -> NDArray[np.int64]:
    samples: Any = range(size)
    if order["kind"] == "distributed":
        sampler: Any = DistributedSampler(samples, 1, 0, order["shuffle"], order["seed"])
        sampler.set_epoch(order["epoch"])
    elif order["kind"] == "random":
        sampler = RandomSampler(samples, generator=torch.Generator() if order["own_generator"] else None)
        generators.restore_globals(order["generators"])
        format_1.restore_generators({"loader": SimpleNamespace(sampler=sampler)}, order["generators"])
    else:
        sampler = samples
    return np.fromiter(sampler, np.int64, size)
