"""Any state tree comes back as it went in."""

import argparse
import collections
import datetime
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.torch import load_file

from lightning_preempt import ConfigurationError, IncompatibleCheckpointError, ShardedCheckpointIO, load_checkpoint
from tests.support.internals import Folder, plan

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "qint" not in str(d).replace("qu", "q")}, key=str
)


class Custom:
    def __init__(self, value):
        self.value = value


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 256)


@pytest.fixture
def round_trip(tmp_path):
    def round_trip(state, **options):
        io = ShardedCheckpointIO(**options)
        io.save_checkpoint(state, tmp_path)
        return io.load_checkpoint(tmp_path)

    return round_trip


def random_bits(dtype, *shape):
    bits = torch.randint(
        0, 2 if dtype is torch.bool else 256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8
    )
    return bits.view(dtype).reshape(shape) if len(bits) else torch.empty(shape, dtype=dtype)


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return (
        tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).tolist()
        if tensor.numel()
        else []
    )


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        for attribute in ("dtype", "shape", "layout", "requires_grad"):
            assert getattr(got, attribute) == getattr(wanted, attribute)
        assert bits(got.to_dense()) == bits(wanted.to_dense())
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == wanted or repr(got) == repr(wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_shape(dtype, round_trip):
    large = random_bits(dtype, 3, 7, 101)
    state = [
        large,
        large[:, ::2, 1::3],
        large[1, 2, 3],
        large[:0],
        large[0, 0].expand(2, 101),
        random_bits(torch.uint8, 3),
    ]
    assert_same(round_trip(state), state)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_special_tensors(round_trip):
    dense = torch.randn(4, 6).relu()
    uncoalesced = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,))
    state = [
        *(dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2)), uncoalesced),
        torch.zeros(3).to_sparse(),
        torch.randn(3, dtype=torch.cfloat).conj(),
        torch.randn(3, dtype=torch.cfloat).conj().imag,
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True),
    ]
    got = round_trip(state)
    assert_same(got, state)
    assert [got[0].is_coalesced(), got[4].is_coalesced()] == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensor(round_trip):
    tensor = torch.quantize_per_tensor(torch.randn(5), 0.1, 3, torch.qint8)
    assert round_trip({"q": tensor})["q"].equal(tensor)


def test_channels_last_keeps_its_layout(round_trip):
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    got = round_trip(tensor)
    assert got.equal(tensor)
    assert got.stride() == tensor.stride()


def test_tied_weights_are_stored_once_and_metadata_survives(round_trip, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50, bias=False), torch.nn.BatchNorm1d(1))
    model[1].weight = model[0].weight
    got = round_trip({"state_dict": model.state_dict()})["state_dict"]
    assert_same(got, model.state_dict())
    assert got["0.weight"].data_ptr() == got["1.weight"].data_ptr()
    assert got._metadata == model.state_dict()._metadata
    stored = sum(tensor.numel() for path in tmp_path.rglob("*.safetensors") for tensor in load_file(path).values())
    assert stored == 50 * 8 + 5


def test_python_values(round_trip):
    state = {
        1: "an integer key",
        "1": "and its twin",
        (1, "a"): (1, [2.5, None, True], ()),
        None: [float("nan"), float("-inf"), -0.0, 10**30, 1j, "\udcff\n", b"\0", bytearray(b"x"), b"y" * 20_000],
        "a/b": torch.ones(1),
        "a": {"b": torch.zeros(1), "tensor": ["a/b", None]},
        "__metadata__": torch.ones(2),
        "collections": [{1}, frozenset("a"), range(3), collections.Counter("aab"), collections.deque([1], 4)],
        "default": collections.defaultdict(list, a=[1]),
        "torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)],
        "numpy": [
            np.float32(1.5),
            np.float64(2),
            np.arange(6).reshape(2, 3).T,
            np.array(["ab"]),
            np.array(3),
            np.ones(0),
        ],
        "others": [Path("a/b"), argparse.Namespace(lr=1), datetime.timedelta(1, 2), datetime.datetime(2020, 1, 2)],
        "config": OmegaConf.create({"a": [1, {"b": "${a[0]}"}]}),
    }
    assert_same(round_trip(state), state)


def test_shards_are_bounded_and_valid_safetensors(round_trip, tmp_path):
    round_trip({str(dtype): random_bits(dtype, 2, 150) for dtype in DTYPES})
    manifest = json.loads(next(tmp_path.rglob("manifest.json")).read_text())["manifest"]
    assert manifest["shared"]["torch.float32"][:3] == ["float32", 4, [2, 150]]
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in tmp_path.rglob("*.safetensors")]
    assert max(sizes) < 2 * plan.SHARD_BYTES
    assert sum(sizes) == sum(300 * dtype.itemsize for dtype in DTYPES)


def test_save_returns_before_the_upload_with_the_state_copied(tmp_path, monkeypatch):
    may_write, write = threading.Event(), Folder._write
    monkeypatch.setattr(Folder, "_write", lambda *arguments: (may_write.wait(), write(*arguments)))
    state, io = {"weights": torch.ones(500), "list": [1]}, ShardedCheckpointIO()
    io.save_checkpoint(state, tmp_path)
    state["weights"].zero_()
    state["list"].append(2)
    assert not list(tmp_path.iterdir())
    may_write.set()
    assert_same(io.load_checkpoint(tmp_path), {"weights": torch.ones(500), "list": [1]})


def test_stored_code_runs_only_on_request(round_trip, tmp_path, caplog):
    with pytest.raises(IncompatibleCheckpointError, match=r"checkpoint\['thing'\] is a .*Custom.*weights_only=False"):
        round_trip({"thing": Custom(3)})
    assert "will be refused" in caplog.text
    assert load_checkpoint(tmp_path, weights_only=False)["thing"].value == 3
    with torch.serialization.safe_globals([Custom]):
        assert load_checkpoint(tmp_path)["thing"].value == 3


def test_what_cannot_be_saved_is_named(round_trip):
    with pytest.raises(ConfigurationError, match=r"checkpoint\['a'\]\[0\] is a _thread.lock"):
        round_trip({"a": [threading.Lock()]})
    loop = []
    loop.append(loop)
    with pytest.raises(ConfigurationError, match="contains itself"):
        round_trip(loop)


@pytest.mark.parametrize("has_saved", [False, True])
def test_plugin_works_after_being_pickled_as_ddp_spawn_does(tmp_path, has_saved):
    io = ShardedCheckpointIO(weights_only=False)
    if has_saved:
        io.save_checkpoint({"value": 1}, tmp_path / "before")
    copy = pickle.loads(pickle.dumps(io))
    io.wait()
    copy.save_checkpoint({"value": Custom(2)}, tmp_path / "after")
    assert copy.load_checkpoint(tmp_path / "after")["value"].value == 2


TENSORS = st.builds(
    lambda d, shape: random_bits(d, *shape), st.sampled_from(DTYPES), st.lists(st.integers(0, 9), max_size=3)
)
KEYS = st.text(max_size=4) | st.integers() | st.tuples(st.integers(), st.booleans())
TREES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | TENSORS
    | TENSORS.map(lambda t: t.transpose(0, -1)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(TREES)
def test_any_tree(round_trip, tree):
    assert_same(round_trip(tree), tree)
