"""How tensors are told equal across ranks, divided among them, and checked for NaN."""

import pytest
import torch

from lightning_preempt._io.fingerprint import fingerprints, marginal_sums
from lightning_preempt._io.plan import plan_shards, region
from lightning_preempt._io.staging import StagingBuffer


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_take_even_shares_that_cover_everything_once(ranks):
    tensors = {"huge": torch.zeros(2, 300, 301), "small": torch.zeros(7), "scalar": torch.zeros(())}
    total = sum(tensor.nbytes for tensor in tensors.values())
    for rank in range(ranks):
        own_order = dict(reversed(tensors.items())) if rank % 2 else tensors
        cuts = [cut for shard in plan_shards(own_order, rank, ranks) for cut in shard]
        assert sum(cut.size for cut in cuts) <= 1.1 * total / ranks
        for cut in cuts:
            tensors[cut.tensor][region(cut.offset, cut.shape)] += 1
    assert all((tensor == 1).all() for tensor in tensors.values())


def test_fingerprint_covers_name_dtype_shape_and_contents():
    zeros = torch.zeros(2, 2)
    variants = [("a", zeros), ("b", zeros), ("a", zeros.int()), ("a", zeros.view(4)), ("a", -zeros), ("a", zeros[:0])]
    assert len({fingerprints({name: tensor})[name] for name, tensor in variants}) == len(variants)
    assert fingerprints({"a": torch.eye(3)[:, 0]}) == fingerprints({"a": torch.tensor([1.0, 0, 0])})


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.int64])
def test_sums_for_accelerators_notice_a_changed_or_moved_value(dtype):
    tensor = (torch.arange(20_001) % 97).to(dtype)[1:]
    assert marginal_sums(tensor).equal(marginal_sums(tensor.clone()))
    for first, second in [(0, 1), (5, 8173), (19_998, 19_999)]:
        swapped = tensor.clone()
        swapped[[first, second]] = tensor[[second, first]]
        assert not marginal_sums(swapped).equal(marginal_sums(tensor))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_nan_and_infinity_are_found(dtype):
    limit = torch.finfo(dtype).max
    for value in (limit, -limit, -0.0, float("inf"), float("-inf"), float("nan"), -float("nan")):
        tensors = {"weight": torch.tensor([1, value, -1], dtype=dtype), "mask": torch.tensor([float("-inf")])}
        (shard,), _ = StagingBuffer().stage(tensors, plan_shards(tensors))
        assert any(shard.not_finite({"weight"})) != tensors["weight"].isfinite().all()


def test_buffer_is_reused():
    tensors, buffer = {"a": torch.ones(1000)}, StagingBuffer()
    first = buffer.stage(tensors, plan_shards(tensors))[0][0].data
    tensors["a"].zero_()
    buffer.stage(tensors, plan_shards(tensors))
    assert not any(first)
