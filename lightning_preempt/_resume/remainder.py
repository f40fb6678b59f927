"""The rest of an epoch, dealt anew after the number of ranks or the batch size has changed.

A distributed sampler deals one order of the dataset to the ranks in turn, so what they have trained on is always a
prefix of that order. The order itself can be made again from a few numbers.
"""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_preempt._resume.generators import Generators

Remainder = Mapping[str, Any]  # {"order": how to make it, "done": the length of the prefix}


def replicas(loader: DataLoader[Any]) -> tuple[int, int]:
    """This rank's place among those that share the data, and their number."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return (sampler.rank, sampler.num_replicas) if isinstance(sampler, DistributedSampler) else (0, 1)


def describe_order(loader: DataLoader[Any], generators_before_draw: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """`None` for a sampler whose order we cannot make without it."""
    if not is_plain(loader):
        return None
    sampler: Any = loader.sampler
    if isinstance(sampler, DistributedSampler):
        return {"kind": "distributed", "shuffle": sampler.shuffle, "seed": sampler.seed, "epoch": sampler.epoch}
    if isinstance(sampler, SequentialSampler):
        return {"kind": "sequential"}
    return {"kind": "random", "generators": generators_before_draw, "own_generator": sampler.generator is not None}


def is_plain(loader: DataLoader[Any]) -> bool:
    """Whether the loader visits each sample once an epoch, in batches of one size."""
    sampler: Any = loader.sampler
    if type(loader.batch_sampler) is not BatchSampler or loader.batch_sampler.sampler is not sampler:
        return False
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    return type(sampler) in (DistributedSampler, SequentialSampler)


def batches(loader: Any, remainder: Remainder) -> Iterator[list[int]]:
    return iter(BatchSampler(_own_indices(loader, remainder), loader.batch_size, loader.drop_last))


def count_batches(loader: Any, remainder: Remainder) -> int:
    return len(BatchSampler(range(_per_rank(loader, remainder)), loader.batch_size, loader.drop_last))


def _per_rank(loader: Any, remainder: Remainder) -> int:
    left, ranks = max(0, len(loader.dataset) - remainder["done"]), replicas(loader)[1]
    return int(left // ranks if getattr(loader.sampler, "drop_last", False) else -(-left // ranks))


def _own_indices(loader: Any, remainder: Remainder) -> list[int]:
    rank, ranks = replicas(loader)
    left = _order(len(loader.dataset), remainder["order"])[remainder["done"] :]
    padded: list[int] = np.resize(left, _per_rank(loader, remainder) * ranks)[rank::ranks].tolist()
    return padded


def _order(size: int, order: Mapping[str, Any]) -> Any:
    samples: Any = range(size)
    if order["kind"] == "distributed":
        sampler: Any = DistributedSampler(samples, 1, 0, order["shuffle"], order["seed"])
        sampler.set_epoch(order["epoch"])
    elif order["kind"] == "random":
        sampler = RandomSampler(samples, generator=torch.Generator() if order["own_generator"] else None)
        # The saved states name the generator by its path from the loader.
        Generators(loader=SimpleNamespace(sampler=sampler)).restore(order["generators"])
    else:
        sampler = samples
    return np.fromiter(sampler, np.int64, size)
