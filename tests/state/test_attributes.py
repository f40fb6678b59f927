"""The search for state, with no Trainer: one object is trained, and another that began alike is restored."""

import collections
import enum
import functools
import json
import os
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning_preempt._state.attributes.kinds import Bounds

from lightning_preempt._io.flatten import flatten
from lightning_preempt._io.rebuild import rebuild
from lightning_preempt._state.attributes.state import ObjectState, Search

Phase = enum.Enum("Phase", "EARLY LATE")
Step = collections.namedtuple("Step", "state reward")


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def watch(thing, **options):
    return ObjectState(Search(**options), {"thing": thing}, {})


def stored(state):
    flat = flatten(state.capture())
    assert flat.needs_code == flat.needs_class == {}
    return flat


def resume(make, train, make_again=None, **options):
    """Returns the trained object, the restored one, and the outcome."""
    first, second = make(), (make_again or make)()
    before, after = watch(first, **options), watch(second, **options)
    train(first)
    flat = stored(before)
    tensors = {name: tensor.clone() for name, tensor in flat.tensors.items()}
    return first, second, after.restore(rebuild(json.loads(json.dumps(flat.tree)), tensors, weights_only=True))


def assigning(value):
    return lambda thing: setattr(thing, "x", value)


@pytest.mark.parametrize(
    "value",
    [
        *(7, 0.5, float("inf"), True, "late", b"\0", Phase.LATE, np.float32(2), range(3), torch.bfloat16, int),
        *([1, [2.5, None]], (1, "a"), {3}, {(1, 2): [3]}, Step(1, 2.0), SimpleNamespace(a=[1])),
        *(collections.deque([1], 4), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
        *(np.arange(3), torch.ones(2, dtype=torch.float64), torch.ones(2, requires_grad=True)),
    ],
    ids=repr,
)
def test_changed_value_comes_back_as_it_is(value):
    _, restored, outcome = resume(lambda: Thing(x=None), assigning(value))
    assert (type(restored.x), repr(restored.x)) == (type(value), repr(value))
    assert outcome == (["thing.x"], [], [])


@pytest.mark.parametrize(
    "make",
    [lambda: random.Random(1), lambda: np.random.default_rng(1), lambda: np.random.RandomState(1), torch.Generator],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_generator_is_found_wherever_it_lies(make, is_lazy):
    def draw(thing):
        sources = thing.a[0]["b"].keywords
        generator = sources.setdefault("c", None) or sources.update(c=make()) or sources["c"]
        return torch.rand((), generator=generator).item() if make is torch.Generator else generator.random()

    def nested():
        return Thing(a=({"b": functools.partial(print, c=None if is_lazy else make())},))

    trained, restored, _ = resume(nested, draw)
    assert draw(restored) == draw(trained)


def test_constants_of_the_relaunched_script_stay():
    def train(thing):
        thing.steps += 1
        thing.config["seen"] += 1
        thing.slotted.count += 1
        thing.pair = (1, 2)
        del thing.warm

    def make(rate):
        config = {"rate": rate, "seen": 0}
        return Thing(
            steps=0, rate=rate, config=config, slotted=Slotted(), table=torch.full((2,), rate), pair=(1, 2), warm=1
        )

    _, restored, outcome = resume(lambda: make(1), train, lambda: make(2))
    assert (restored.steps, restored.rate, restored.config, restored.table[0]) == (1, 2, {"rate": 2, "seen": 1}, 2)
    assert (restored.slotted.count, hasattr(restored, "warm")) == (1, False)
    assert sorted(outcome.put_back) == ["thing.config", "thing.slotted.count", "thing.steps", "thing.warm"]


def test_what_is_shared_stays_shared_and_what_was_replaced_is_not_overwritten():
    def make():
        start, seen, stages = torch.ones(2), [], [Thing(n=1), Thing(n=2)]
        return Thing(now=start, start=start, seen=seen, also=Thing(seen=seen), stage=stages[0], stages=stages)

    def train(thing):
        thing.now, thing.stage = thing.now * 0.5, thing.stages[1]
        thing.seen.append(1)
        thing.first = thing.second = Thing(parent=thing)

    restored = resume(make, train)[1]
    assert (restored.now[0], restored.start[0], restored.also.seen) == (0.5, 1, [1])
    assert (restored.stage, restored.stages[0].n, restored.first, restored.first.parent) == (
        restored.stages[1],
        1,
        restored.second,
        restored,
    )
    assert restored.seen is restored.also.seen


@pytest.mark.parametrize("size", [10, 5000])
def test_shuffled_samples_are_stored_as_their_order(size):
    def make():
        return Thing(samples=[(index, torch.full((500,), index)) for index in range(size)])

    trained, restored, _ = resume(make, lambda thing: random.shuffle(thing.samples))
    assert [sample[0] for sample in restored.samples] == [sample[0] for sample in trained.samples] != list(range(size))
    state = watch(trained)
    random.shuffle(trained.samples)
    assert sum(tensor.nbytes for tensor in stored(state).tensors.values()) <= 4 * size


def test_large_data_that_has_not_changed_is_not_stored():
    thing = Thing(
        rows=list(range(1_000_000)), pixels=np.zeros((1 << 14, 1 << 14), np.uint8), words=dict.fromkeys(range(200_000))
    )
    saved = watch(thing).capture()["attributes"]
    assert saved["values"] == saved["lost"] == []


def test_object_comes_back_whole_or_not_at_all(tmp_path):
    def train(thing):
        thing.reader.file, thing.reader.is_open, thing.steps = open(os.devnull), True, 5  # noqa: SIM115
        thing.reader.rng.random()

    trained, restored, outcome = resume(
        lambda: Thing(steps=0, reader=Thing(file=None, is_open=False, rng=random.Random(1))), train
    )
    trained.reader.file.close()
    assert (restored.steps, restored.reader.is_open, restored.reader.rng.random()) == (
        5,
        False,
        trained.reader.rng.random(),
    )
    assert outcome.lost == ["thing.reader.file is a TextIOWrapper"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda thing: thing.buffer.fill_(1), "thing.buffer is too large"),
        (assigning(list(range(2000))), "thing.x is too large"),
        (assigning({"lock": threading.Lock()}), "thing.x holds a lock"),
        (assigning(type("Unknown", (), {})()), "thing.x holds a Unknown that this script has not made yet"),
        (lambda thing: setattr(thing, "api_token", "opensesame"), "thing.api_token may hold a secret"),
    ],
)
def test_what_cannot_be_kept_is_named_and_its_flags_stay_behind(change, reason):
    def train(thing):
        thing.is_ready = True
        change(thing)

    bounds = Bounds(items=1000, array_bytes=100, kept_bytes=1000)
    _, restored, outcome = resume(lambda: Thing(is_ready=False, buffer=torch.zeros(5000)), train, bounds=bounds)
    assert (restored.is_ready, outcome.lost) == (False, [reason])


def test_function_that_training_swapped_for_another_is_named():
    _, _, outcome = resume(lambda: Thing(x=torch.tanh), assigning(torch.relu))
    assert outcome.lost == ["thing.x is a builtin_function_or_method"]


def test_iterator_is_named_though_no_change_can_be_seen():
    _, restored, outcome = resume(
        lambda: Thing(batches=iter(range(9)), n=0), lambda thing: setattr(thing, "n", next(thing.batches) + 1)
    )
    assert (restored.n, outcome.lost) == (1, ["thing.batches is an iterator"])


def test_process_id_and_clock_reading_are_those_of_the_new_process(monkeypatch):
    first, second = Thing(pid=None, began=None), Thing(pid=None, began=None)
    before, after = watch(first), watch(second)
    first.pid, first.began = os.getpid(), time.time()
    saved = before.capture()
    monkeypatch.setattr(os, "getpid", lambda: 1)
    after.restore(saved)
    assert second.pid == 1
    assert second.began > first.began


@pytest.mark.parametrize(
    ("patterns", "left"), [(["*.cache"], [{}, 1]), (["thing.inner"], [{}, 0]), (["*"], [{}, 0]), ([], [{1: 2}, 1])]
)
@pytest.mark.parametrize("excluded_in", ["both", "the resume"])
def test_excluded_attributes_are_left_alone(patterns, left, excluded_in):
    first, second = (Thing(inner=Thing(cache={}, steps=0)) for _ in range(2))
    before, after = watch(first, exclude=patterns * (excluded_in == "both")), watch(second, exclude=patterns)
    first.inner.cache[1], first.inner.steps = 2, 1
    after.restore(before.capture())
    assert [second.inner.cache, second.inner.steps] == left


def test_search_stops_at_its_depth():
    def chain():
        return functools.reduce(lambda inner, _: Thing(n=0, inner=inner), range(30), None)

    def links(thing):
        return [thing, *links(thing.inner)] if thing else []

    restored = resume(chain, lambda thing: [setattr(link, "n", 1) for link in links(thing)])[1]
    assert [link.n for link in links(restored)] == [1] * 13 + [0] * 17


def test_baseline_keeps_no_replaced_tensor_alive():
    thing = Thing(average=[torch.ones(3)], last=torch.ones(3))
    references, state = [torch.utils.weak.weakref.ref(each) for each in (thing.average[0], thing.last)], watch(thing)
    thing.average, thing.last = [torch.zeros(3)], None
    assert [reference() for reference in references] == [None, None]
    assert len(state.changes()) == 2
