"""The ranks' collectives, how they agree to meet without waiting, and how they notice that one has gone."""

import os
import random
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_preempt._errors import RankLostError
from lightning_preempt._ranks import peers
from lightning_preempt._ranks.mailbox import Mailbox
from lightning_preempt._ranks.meetings import MeetingPoint
from lightning_preempt._ranks.ranks import Ranks
from lightning_preempt._store.threads import in_background
from tests.support.backend import use_other_backend
from tests.support.processes import Launch, note
from tests.support.waiting import wait_until


def join(**options):
    rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(use_other_backend(), rank=rank, world_size=size)
    return Ranks.join(**options)


def keep_beating(ranks):
    """As a session's supervisor does."""

    def beat():
        while not ranks._peers._has_left.wait(peers.BEAT_SECONDS):
            ranks.beat()

    in_background(beat)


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
        if ranks.rank:  # The store refuses 8 MiB at once.
            ranks.send("large", 0, large[ranks.rank] + large[0])
        else:
            assert [ranks.receive("large", rank) for rank in (1, 2)] == [each + large[0] for each in large[1:]]
        ranks.exchange(table := np.full((3, 2), ranks.rank, np.uint8))
        assert table.tolist() == [[0, 0], [1, 1], [2, 2]]
        note("sum", ranks.combine(ranks.rank, sum))
        ranks.leave()
        os._exit(0)  # And with rank 0 goes the store.

    run = Launch(main, 3).ok()
    assert [dict(run.events(rank))["sum"] for rank in range(3)] == [3] * 3


def test_rank_that_never_comes_is_waited_for_only_as_long_as_the_job_allows():
    def main():
        ranks = join(timeout=timedelta(seconds=0.2))
        if ranks.rank == 0:
            with pytest.raises(RankLostError, match="for another rank"):
                ranks.gather(None)
        dist.barrier()

    Launch(main, 2).ok()


@pytest.mark.parametrize(
    ("fate", "is_remote", "words"),
    [(signal.SIGKILL, False, "has died"), (signal.SIGSTOP, True, "no sign of life"), (None, True, "has left")],
)
@pytest.mark.parametrize("waiting_for", ["a collective", "a meeting", "a message"])
def test_rank_that_has_gone_is_noticed(fate, is_remote, words, waiting_for, monkeypatch):
    monkeypatch.setattr(peers, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(peers, "MISSED_BEATS", 10 if fate else 10_000)
    if is_remote:
        monkeypatch.setattr(peers.Process, "is_local", False)

    def main():
        ranks = join()
        keep_beating(ranks)
        wait_until(lambda: ranks._mailbox.get(["beat1"]) != [0])
        if ranks.rank == 1:
            os.kill(os.getpid(), fate) if fate else ranks.leave()
            threading.Event().wait()
        waits = {
            "a collective": lambda: ranks.gather(None),
            "a meeting": lambda: ranks.meet(1, has_news=True),
            "a message": lambda: ranks.receive("topic", 1),
        }
        with pytest.raises(RankLostError) as caught:
            waits[waiting_for]()
        note("error", str(caught.value))

    run = Launch(main, 2)
    try:
        wait_until(lambda: "error" in run or run.codes[0] is not None)
    finally:
        run.kill()
    assert words in run["error"], run.output


@pytest.mark.parametrize("case", ["on this machine", "before training", "beating"])
def test_rank_that_is_only_slow_is_waited_for(case, monkeypatch):
    monkeypatch.setattr(peers, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(peers, "MISSED_BEATS", 40 if case == "beating" else 2)
    if case != "on this machine":
        monkeypatch.setattr(peers.Process, "is_local", False)

    def main():
        ranks, looks, find_lost = join(), [], peers.Peers._find_lost
        peers.Peers._find_lost = lambda *arguments: (looks.append(1), find_lost(*arguments))[1]
        if case == "on this machine":  # It has begun to beat, and now holds the GIL.
            ranks.beat()
        elif case == "beating":
            keep_beating(ranks)
        if ranks.rank == 0:
            waiting = in_background(lambda: ranks.receive("late", 1))
            wait_until(lambda: len(looks) > 1.5 * peers.MISSED_BEATS or waiting.done())
            ranks.announce("enough")
            assert waiting.result() == "here"
        else:
            wait_until(lambda: ranks.announced("enough"))
            ranks.send("late", 0, "here")
        ranks.gather(None)
        ranks.leave()

    Launch(main, 2).ok()


def spin(is_ready):
    while not is_ready():
        time.sleep(0)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans() | st.just(False)), max_size=60))
def test_ranks_meet_at_the_same_steps_in_any_order_of_arrival(arrivals):
    store = dist.HashStore()
    points, steps, meetings = [MeetingPoint(Mailbox(store), 3, spin) for _ in range(3)], [0] * 3, [[], [], []]
    due = set()  # For each piece of news, the last step at which a meeting may still come.
    for rank, has_news in [*arrivals, *[(rank, False) for _ in range(62) for rank in range(3)]]:
        is_waiting = meetings[rank][-1:] == [steps[rank]] and min(steps) < steps[rank]
        if not is_waiting:
            due |= {(steps[rank] + 1, max(steps) + 1)} if has_news else set()
            steps[rank] += 1
            if points[rank].move_to(10 * steps[rank], has_news=has_news):
                meetings[rank].append(steps[rank])
                points[rank]._last_meeting = 10 * steps[rank]
    assert meetings[0] == meetings[1] == meetings[2]
    assert all(any(first <= step <= last for step in meetings[0]) for first, last in due)
    assert len(meetings[0]) <= len(due)


@pytest.mark.parametrize("odds_of_skipping", [0, 0.2])
def test_ranks_that_race_meet_at_the_same_places_and_none_waits_for_ever(odds_of_skipping):
    store, barrier = dist.HashStore(), threading.Barrier(4, timeout=30)

    def train(rank):
        point, chance, meetings = MeetingPoint(Mailbox(store), 4, spin), random.Random(rank), []
        for place in range(1, 1500):
            has_news = place < 1000 and chance.random() < 0.02
            if (place % 5 == 0 or chance.random() >= odds_of_skipping) and point.meet(place, has_news=has_news):
                meetings.append(place)
                barrier.wait()
            if place % 5 == 0:
                barrier.wait()  # As the training's own collective.
        return meetings

    meetings = [each.result(60) for each in [in_background(partial(train, rank)) for rank in range(4)]]
    assert len(meetings[0]) > 20
    assert meetings == [meetings[0]] * 4
    assert store.num_keys() == 2
