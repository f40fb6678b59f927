"""The search for state, with no Trainer: one object is trained, and another that began alike is restored."""

import collections
import enum
import functools
import json
import os
import random
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_preempt._io.flatten import flatten
from lightning_preempt._io.rebuild import rebuild
from lightning_preempt._state.attributes.baseline import Baseline
from lightning_preempt._state.attributes.scope import Bounds, Scope
from lightning_preempt._state.attributes.state import ObjectState

Phase = enum.Enum("Phase", "EARLY LATE")
Step = collections.namedtuple("Step", "state reward")


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def watch(thing, *, is_resuming=False, **options):
    baseline = Baseline(Scope(**options))
    if is_resuming:
        baseline.begin_resume()
    return ObjectState(baseline, {"thing": thing})


def stored(state):
    flat = flatten(state.capture())
    assert flat.needs_code == flat.needs_class == {}
    return flat


def resume(make, train, make_again=None, first_step=lambda thing: None, **options):
    """Returns the trained object, the restored one, and the outcome."""
    first, second = make(), (make_again or make)()
    before, after = watch(first, **options), watch(second, is_resuming=True, **options)
    first_step(first)
    before.end_first_step()
    train(first)
    flat = stored(before)
    tensors = {name: tensor.clone() for name, tensor in flat.tensors.items()}
    return first, second, after.restore(rebuild(json.loads(json.dumps(flat.tree)), tensors, weights_only=True))


def assigning(value):
    return lambda thing: setattr(thing, "x", value)


@pytest.mark.parametrize(
    "value",
    [
        *(7, 0.5, float("inf"), True, "", Phase.LATE, np.float32(2), range(3), torch.bfloat16, int),
        *([1, [2.5, None]], (1, 2), {3}, {(1, 2): [3]}, Step(1, 2.0), SimpleNamespace(a=[1])),
        *(collections.deque([1], 4), collections.Counter("aab"), collections.defaultdict(list, a=[1])),
        *(
            np.arange(3),
            np.ones(2, [("a", "i8")]),
            torch.ones(2, dtype=torch.float64),
            torch.ones(2, requires_grad=True),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_changed_value_comes_back_as_it_is(value):
    _, restored, outcome = resume(lambda: Thing(x=None), assigning(value))
    assert (type(restored.x), repr(restored.x)) == (type(value), repr(value))
    assert outcome == (["thing.x"], [], [], [])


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


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_order_of_a_dict_comes_back(cls):
    def make():
        tasks = [Thing(turns=0), Thing(turns=0), Thing(turns=0)]
        return Thing(tasks=tasks, queue=cls(zip("abc", tasks, strict=True)))

    def train(thing):
        thing.queue["a"].turns += 1
        if cls is dict:
            thing.queue["a"] = thing.queue.pop("a")
        else:
            thing.queue.move_to_end("a")

    _, restored, _ = resume(make, train)
    assert [(key, each.turns) for key, each in restored.queue.items()] == [("b", 0), ("c", 0), ("a", 1)]
    assert restored.queue["a"] is restored.tasks[0]


def test_handle_that_comes_in_later_after_a_resume_costs_its_dict_nothing():
    def step(thing):
        thing.context.setdefault("lock", threading.Lock())
        thing.context["count"] = thing.context.get("count", 0) + 1

    saved = None
    for _ in range(3):
        state = watch(thing := Thing(context={}), is_resuming=saved is not None)
        if saved:
            state.restore(saved)
        state.end_first_step()
        step(thing)
        saved = state.capture()
    assert thing.context["count"] == 3


@pytest.mark.parametrize("base", [torch.nn.Module, torch.utils.data.Dataset])
def test_cached_property_is_state_only_in_a_module(base):
    class Lazy(base):
        @functools.cached_property
        def projection(self):
            return torch.randn(4)

    trained, restored, _ = resume(Lazy, lambda thing: thing.projection)
    assert torch.equal(restored.projection, trained.projection) == (base is torch.nn.Module)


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


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_one_changed_item_of_an_array_that_fits_the_budget_is_seen(zeros):
    def train(thing):
        thing.bank[1] = thing.small[1] = 1

    _, restored, _ = resume(lambda: Thing(bank=zeros(5_000_000), small=zeros(500_000)), train)
    assert (restored.bank.sum(), restored.small.sum()) == (1, 1)


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="It came with NumPy 1.25")
def test_generator_goes_on_with_the_children_that_it_has_not_spawned():
    trained, restored, _ = resume(lambda: Thing(chance=np.random.default_rng(1)), lambda thing: thing.chance.spawn(3))
    assert restored.chance.spawn(1)[0].random() == trained.chance.spawn(1)[0].random()


def test_handle_is_left_with_its_flag_and_the_rest_comes_back():
    def train(thing):
        thing.file, thing.is_open, thing.steps = open(os.devnull), True, 5  # noqa: SIM115

    trained, restored, outcome = resume(lambda: Thing(steps=0, file=None, is_open=False), train)
    trained.file.close()
    assert vars(restored) == {"steps": 5, "file": None, "is_open": False}
    assert outcome.left == [
        "thing.file is a TextIOWrapper",
        "thing.is_open is a flag beside something that was left out",
    ]


def dead_proxy():
    return weakref.proxy(Thing())


def linked_list():
    return functools.reduce(lambda before, _: Thing(before=before), range(5000), None)


SMALL = Bounds(items=1000, array_bytes=100, kept_bytes=1000)
WEIGHT = torch.nn.Parameter(torch.ones(4))


@pytest.mark.parametrize(
    ("make", "where", "reason"),
    [
        (lambda _: list(range(2000)), "lost", "is too large"),
        (lambda _: torch.ones(5000), "lost", "is too large"),
        (lambda _: linked_list(), "lost", "is too large"),
        (lambda _: type("Unknown", (), {})(), "lost", "holds a Unknown that this script has not made yet"),
        (lambda _: {"lock": threading.Lock()}, "left", "holds a lock"),
        (lambda _: torch.relu, "left", "is a builtin_function_or_method"),
        (lambda _: dead_proxy(), "left", "is a ProxyType"),
        (lambda _: WEIGHT.data[1:], "left", "is a view of a weight"),
        (lambda folder: np.memmap(folder / "table", "u1", "w+", shape=4), "left", "is a memmap"),
        (lambda _: time.time(), "left", "is a reading of the clock"),
        (lambda _: time.time() + 3600, "left", "is a reading of the clock"),
        (lambda folder: str(folder), "left", "holds text that this script does not have"),
        (lambda folder: {"path": folder}, "left", "holds text that this script does not have"),
    ],
)
def test_what_is_not_kept_is_named_and_costs_nothing_else(make, where, reason, tmp_path):
    def train(thing):
        thing.x, thing.steps = make(tmp_path), 3

    _, restored, outcome = resume(lambda: Thing(x=None, steps=0), train, bounds=SMALL, find_weights=lambda: [WEIGHT])
    assert vars(restored) == {"x": None, "steps": 3}
    assert (getattr(outcome, where), outcome.left + outcome.lost) == ([f"thing.x {reason}"],) * 2


def test_helper_that_is_too_large_stays_out_whole():
    def train(thing):
        thing.memory.rows.fill_(1)
        thing.memory.filled, thing.steps = 5000, 3

    def make():
        return Thing(steps=0, memory=Thing(rows=torch.zeros(5000), filled=0))

    _, restored, outcome = resume(make, train, bounds=SMALL)
    assert (restored.steps, restored.memory.filled, outcome.lost) == (3, 0, ["thing.memory.rows is too large"])


@pytest.mark.parametrize("value", [list(range(2000)), os.urandom(8).hex()], ids=["large", "text"])
def test_include_state_overrules(value):
    assert resume(lambda: Thing(x=None), assigning(value), bounds=SMALL, include=["thing.x"])[1].x == value


class Staged:
    NAMES = ("of the class",)

    def __init__(self, given="given"):
        self.x, self.plan = "first", {"later": given}

    def advance(self):
        self.x = "of a method"


@pytest.mark.parametrize("text", ["of the class", "of a method", "given" + str(1), "first"])
def test_text_that_the_script_has_comes_back(text):
    restored = resume(lambda: Staged("given" + str(1)), assigning(["".join(text)]))[1]
    assert restored.x == [text]


def test_no_new_text_reaches_the_store():
    thing = Thing(headers=None, sessions=[])
    state, secret = watch(thing), os.urandom(8).hex()
    thing.headers = {"Authorization": f"Bearer {secret}"}
    thing.sessions.append([secret.encode()])
    assert secret not in repr(state.capture())


class Latched:
    is_set_up, count = False, 0

    def __init__(self):
        self.port, self.best, self.history = None, None, {}

    def first_step(self):
        self.is_set_up, self.port, self.best, self.count, self.history[0] = True, 43121, 2.0, 1, 2.0


def test_latches_are_left_and_what_moves_on_comes_back():
    _, restored, outcome = resume(Latched, lambda thing: setattr(thing, "best", 1.0), first_step=Latched.first_step)
    assert vars(restored) == {"port": None, "best": 1.0, "history": {0: 2.0}, "count": 1}
    assert sorted(line.split()[0] for line in outcome.left) == ["thing.is_set_up", "thing.port"]


def test_latches_are_those_of_the_job_wherever_the_kills_fall():
    things = [Latched() for _ in range(3)]
    first, second, third = watch(things[0]), watch(things[1], is_resuming=True), watch(things[2], is_resuming=True)
    things[0].first_step()
    first.end_first_step()
    second.restore(first.capture())
    things[1].port, things[1].late = 99, True  # Only the first of these was set by the job's first step.
    second.end_first_step()
    third.restore(second.capture())
    assert (things[2].port, things[2].late) == (None, True)


@pytest.mark.parametrize(
    ("beside", "is_renewed"),
    [({"rng": random.Random(1)}, True), ({}, False), ({"rng": random.Random(1), "lock": threading.Lock()}, False)],
)
def test_process_id_is_renewed_only_to_keep_a_generator(beside, is_renewed):
    restored = resume(lambda: Thing(pid=None), lambda thing: vars(thing).update(beside, pid=os.getpid()))[1]
    assert restored.pid == (os.getpid() if is_renewed else None)


def test_flag_of_a_layer_is_no_latch():
    def make():
        module = torch.nn.Sequential(torch.nn.Identity())
        module[0].is_initialized = False
        return module

    assert resume(make, id, first_step=lambda module: setattr(module[0], "is_initialized", True))[1][0].is_initialized


@pytest.mark.parametrize("value", [os.getpid(), time.time()], ids=["process ID", "time"])
def test_number_that_began_as_one_returns_unchanged(value):
    assert resume(lambda: Thing(x=0), assigning(value))[1].x == value


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.decoded, self.weights = {}, {0: 1.0}


@pytest.mark.parametrize("size", [3, 300])
def test_cache_of_a_dataset_is_left(size):
    def train(rows):
        rows.decoded.update({index: torch.ones(2) for index in range(size)})
        rows.weights.update({0: 2.0, 1: 1.0})

    _, restored, outcome = resume(Rows, train)
    assert (restored.decoded, restored.weights, outcome.left) == ({}, {0: 2.0, 1: 1.0}, ["thing.decoded is a cache"])


def test_object_is_passed_over_only_if_that_very_one_is_saved_elsewhere():
    def make():
        optimizer = torch.optim.SGD([WEIGHT], 1.0)
        schedulers.extend(torch.optim.lr_scheduler.StepLR(optimizer, 9) for _ in range(2))
        return Thing(trainers=schedulers[-2], own=schedulers[-1])

    def train(thing):
        thing.trainers.last_epoch = thing.own.last_epoch = 5

    schedulers = []
    restored = resume(make, train, find_saved_elsewhere=lambda: dict.fromkeys(map(id, schedulers[::2])))[1]
    assert (restored.trainers.last_epoch, restored.own.last_epoch) == (0, 5)


@pytest.mark.parametrize(("key", "resets"), [(0x7F070C3A5ED0, 0), (16, 1), (1_766_000_000_000, 1)])
def test_nothing_is_put_back_by_an_address_that_another_object_may_have_now(key, resets):
    restored = resume(lambda: Thing(layers={key: Thing(resets=0)}), lambda it: setattr(it.layers[key], "resets", 1))[1]
    assert restored.layers[key].resets == resets


def test_rows_that_were_loaded_anew_are_not_taken_for_an_order():
    def load(thing, value):
        thing.rows = None  # The new ones may get the addresses of the old.
        thing.rows = [np.full(20_000, value + index) for index in range(100)]
        return thing

    restored = resume(lambda: load(Thing(), 0), lambda thing: load(thing, 1000))[1]
    assert [row[0] for row in restored.rows] == list(range(1000, 1100))


@pytest.mark.parametrize("row", [lambda x: x, lambda x: (x, x.sum()), lambda x: {"x": x, "y": x.int()}])
def test_long_list_of_like_rows_is_stored_by_its_columns(row):
    trained, restored, _ = resume(lambda: Thing(x=[]), lambda thing: thing.x.extend(map(row, torch.rand(6000, 2))))
    torch.testing.assert_close(restored.x[::97], trained.x[::97], rtol=0, atol=0)
    assert (len(restored.x), type(restored.x[0])) == (6000, type(trained.x[0]))


def test_rows_that_are_not_alike_keep_their_shapes():
    rows = [torch.ones(1 + index % 2) for index in range(100)]
    assert [len(each) for each in resume(lambda: Thing(x=None), assigning(rows))[1].x] == [1, 2] * 50


def test_repeated_code_sees_the_earlier_state_and_leaves_no_trace():
    thing = Thing(count=0, seen=[], rng=random.Random(1), made=None)
    state = watch(thing, is_resuming=True)
    state.baseline.after_start, thing.count = True, 1
    earlier, first_draw = state.capture(), thing.rng.random()
    thing.count, later_generator = 2, thing.rng.getstate()
    thing.seen.append(2)
    with state.rewound(earlier):
        assert (thing.count, thing.seen, thing.rng.random()) == (1, [], first_draw)
        thing.count, thing.extra, thing.made = 7, 7, Thing()
    assert (thing.count, thing.seen, thing.rng.getstate(), type(thing.made)) == (2, [2], later_generator, Thing)
    assert not hasattr(thing, "extra")


def test_iterator_is_named_though_no_change_can_be_seen():
    _, restored, outcome = resume(
        lambda: Thing(batches=iter(range(9)), n=0), lambda thing: setattr(thing, "n", next(thing.batches) + 1)
    )
    assert (restored.n, outcome.lost) == (1, ["thing.batches is an iterator"])


@pytest.mark.parametrize(
    ("patterns", "left"), [(["*.cache"], [{}, 1]), (["thing.inner"], [{}, 0]), (["*"], [{}, 0]), ([], [{1: 2}, 1])]
)
@pytest.mark.parametrize("excluded_in", ["both", "the resume"])
def test_excluded_attributes_are_left_alone(patterns, left, excluded_in):
    first, second = (Thing(inner=Thing(cache={}, steps=0)) for _ in range(2))
    before, after = watch(first, exclude=patterns * (excluded_in == "both")), watch(second, exclude=patterns)
    before.end_first_step()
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


def test_baseline_keeps_no_replaced_array_alive():
    thing = Thing(average=[torch.ones(3)], last=torch.ones(3), images=[np.ones(1 << 16) for _ in range(100)])
    state = watch(thing)
    references = [weakref.ref(each) for each in (thing.average[0], thing.last, thing.images[0])]
    thing.average, thing.last, thing.images = [torch.zeros(3)], None, None
    assert [reference() for reference in references] == [None] * 3
    assert len(state.changes()) == 3


def test_search_puts_no_weak_reference_on_a_tensor():
    module = torch.nn.Linear(2, 2)
    module.table = torch.ones(2)
    watch(module, find_weights=lambda: list(module.parameters())).capture()
    assert [weakref.getweakrefcount(each) for each in (module.weight, module.table)] == [0, 0]
