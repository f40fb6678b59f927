"""The ranks' collectives where there is no gloo, and how they agree to meet without waiting."""

import os
import random
import threading
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_preempt import StoreError
from lightning_preempt._io.channels import MeetingPoint
from lightning_preempt._io.ranks import Ranks
from tests.support.backend import use_other_backend
from tests.support.processes import Launch, note


def join(**options):
    rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(use_other_backend(), rank=rank, world_size=size)
    return Ranks.join(**options)


def test_collectives_through_the_rendezvous_store():
    def main():
        ranks = join()
        with pytest.raises(RuntimeError, match="no-such-interface"):
            dist.new_group(backend="gloo")
        for number in range(50):
            assert ranks.gather((ranks.rank, number)) == [(rank, number) for rank in range(3)]
        assert ranks.maximum([ranks.rank, -ranks.rank]) == [2, 0]
        large = [random.Random(rank).randbytes(5 << 20) for rank in range(3)]
        assert ranks.gather(large[ranks.rank]) == large
        ranks.broadcast(data := np.full(9, ranks.rank, np.uint8), 1)
        assert data.tolist() == [1] * 9
        note("sum", ranks.combine(ranks.rank, sum))
        ranks.leave()
        os._exit(0)  # And with rank 0 goes the store.

    run = Launch(main, 3).ok()
    assert [dict(run.events(rank))["sum"] for rank in range(3)] == [3] * 3


def test_rank_that_never_comes_is_waited_for_only_as_long_as_the_job_allows():
    def main():
        ranks = join(timeout=timedelta(seconds=0.2))
        if ranks.rank == 0:
            with pytest.raises(StoreError, match="for another rank"):
                ranks.gather(None)
        dist.barrier()

    Launch(main, 2).ok()


@settings(max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans() | st.just(False)), max_size=60))
def test_ranks_meet_at_the_same_steps_in_any_order_of_arrival(arrivals):
    store = dist.HashStore()
    points, steps, meetings = [MeetingPoint(store) for _ in range(3)], [0] * 3, [[], [], []]
    due = set()  # For each piece of news, the last step at which a meeting may still come.
    for rank, has_news in [*arrivals, *[(rank, False) for _ in range(62) for rank in range(3)]]:
        is_waiting = meetings[rank][-1:] == [steps[rank]] and min(steps) < steps[rank]
        if not is_waiting:
            due |= {(steps[rank] + 1, max(steps) + 1)} if has_news else set()
            steps[rank] += 1
            meetings[rank] += [steps[rank]] * points[rank].arrive(has_news=has_news)
    assert meetings[0] == meetings[1] == meetings[2]
    assert all(any(first <= step <= last for step in meetings[0]) for first, last in due)
    assert len(meetings[0]) <= len(due)


def test_ranks_that_race_meet_at_the_same_steps():
    store, barrier, meetings = dist.HashStore(), threading.Barrier(4, timeout=30), [[] for _ in range(4)]

    def train(rank):
        point, chance = MeetingPoint(store), random.Random(rank)
        for step in range(3000):
            if point.arrive(has_news=step < 2000 and chance.random() < 0.02):
                meetings[rank].append(step)
                barrier.wait()

    threads = [threading.Thread(target=train, args=(rank,)) for rank in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert meetings[0]
    assert meetings == [meetings[0]] * 4
