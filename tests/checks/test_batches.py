"""What makes two batches the same, whatever they are made of."""

import threading
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pack_sequence

from lightning_preempt._checks.fingerprint import Match, compare
from lightning_preempt._state.batches import digest_batch
from tests.support.training import Samples

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Slotted:
    x: object


class Tagged(torch.Tensor):
    pass


class Graph:
    """With a cycle, a handle, a lock and a finalizer."""

    def __init__(self, x):
        self._store = SimpleNamespace(x=x, parent=self)
        self._handle, self.lock = id(self), threading.Lock()

    def __del__(self):
        pass


def tagged(x):
    x = x.as_subclass(Tagged)
    x.operations = [{"id": id(x)}]
    return x


def nested(x, depth=20):
    return nested([{"k": x}], depth - 2) if depth else x


KINDS = {
    "tensor": lambda x: x,
    "transposed": lambda x: x.T,
    "bf16": lambda x: x.bfloat16(),
    "complex": lambda x: (x * 1j).conj(),
    "bool": lambda x: x > 0,
    "with a gradient": lambda x: x.requires_grad_() * 2,
    "sparse": lambda x: x.relu().to_sparse(),
    "csr": lambda x: x.relu().to_sparse_csr(),
    "ragged": lambda x: torch.nested.nested_tensor([x[0, :2], x[3]], layout=torch.jagged),
    "packed": lambda x: pack_sequence(list(x)),
    "subclass": tagged,
    "numpy": lambda x: x.numpy()[:, ::-1],
    "objects in numpy": lambda x: np.array([x[0].numpy(), "text", x[3].tolist()], dtype=object),
    "texts in numpy": lambda x: x.numpy().astype(str),
    "image": lambda x: Image.fromarray((x > 0).numpy()),
    "numbers": lambda x: x.tolist(),
    "texts": lambda x: [f"\udc80{value}" for value in x.flatten().tolist()],
    "set": lambda x: {str(value) for value in x.flatten().tolist()},
    "named tuple": lambda x: Pair(None, x),
    "slots": Slotted,
    "UserDict": lambda x: UserDict(ids=x),
    "own class": Graph,
    "deep": nested,
    "wide": lambda x: {index: x * (index == 99) for index in range(100)},
    "empty parts": lambda x: [torch.zeros(0, 3), [], {}, np.float32(1), x],
    "with NaN": lambda x: torch.cat([x, torch.full((300, 5), torch.nan)]),
}


def values(rows=4):
    return torch.randn(rows, 5, generator=torch.Generator().manual_seed(0))


def match(before, now, **options):
    (finding,) = compare({"batch": digest_batch(before)}, {"batch": digest_batch(now, **options)})
    return finding


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_one_changed_value_shows_in_any_kind_of_batch(make):
    changed = values()
    changed[3, 4] *= -1
    assert match(make(values()), make(values())).match is Match.EXACT
    assert match(make(values()), make(changed)).match is Match.DIFFERENT


@pytest.mark.parametrize("rows", [4, 100_000])
def test_rounding_is_told_from_another_order_or_sample(rows):
    x, labels = values(rows).abs(), torch.arange(rows)
    assert match((x, labels), (x * (1 + 2e-7), labels)).match is Match.ROUNDING
    assert match((x, labels), (x.flip(0), labels))[1:] == (Match.DIFFERENT, "batch.0")
    assert match((x, labels), (x * (1 + 2e-7), labels + 1)).match is Match.DIFFERENT
    assert match(x, x * 1.01).match is Match.DIFFERENT


def test_large_values_in_one_field_hide_nothing_in_another():
    assert match({"t": values() * 1e9, "x": values() / 1e6}, {"t": values() * 1e9, "x": values() / 2e6})[1:] == (
        Match.DIFFERENT,
        "batch.x",
    )


def test_what_changes_with_the_machine_does_not_count():
    def batch(mount, keys, cache):
        source = Samples()
        source.cache = cache
        files = [f"{mount}/a.jpg", Path(mount, "b.jpg")]
        return {**dict.fromkeys(keys, 1), "files": files, "more": SimpleNamespace(source=source)}

    assert match(batch("/scratch/1", "ab", 1), batch("/scratch/2", "ba", 2)).match is Match.EXACT
    assert match(["/scratch/a.jpg"], ["/scratch/b.jpg"]).match is Match.DIFFERENT


def test_excluded_field_does_not_count_even_if_it_was_recorded():
    finding = match({"x": 1, "at": 5}, {"x": 1, "at": 6}, is_excluded=lambda name: name == "batch.at")
    assert finding.match is Match.EXACT


def test_iterator_is_not_used_up():
    rows = iter([1, 2])
    digest_batch({"rows": rows, "lazy": (row for row in rows)})
    assert list(rows) == [1, 2]


def test_too_few_floats_leave_no_sums_to_solve():
    assert digest_batch([0.25, torch.tensor([3.0, 4.0])])["sketch"] == []


def test_digest_is_that_of_the_stored_version():
    """If this must change, so must `fingerprint.VERSION`, or running jobs would get false alarms."""
    digest = digest_batch({"x": torch.arange(6.0).view(2, 3), "y": [1, "a", 0.5]})
    assert digest["fields"] == {
        "2cba9e9d": ["dcd21c42ccaa9d2a", "ae6ea12cdadf1e0b"],
        "43c2ec37": ["5da9c77a7c72de31", "afea63673f8fa576"],
    }
    assert digest["sketch"] == pytest.approx([0.4862128, 1.1879274])
