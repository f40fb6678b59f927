"""What every backend must do."""

import os
import random

import pytest
import torch

from lightning_preempt import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    ShardedCheckpointIO,
    list_checkpoints,
    load_checkpoint,
)
from lightning_preempt._io import plan
from lightning_preempt._store.store import MissingObjectError, Store

pytestmark = pytest.mark.core


@pytest.fixture(params=["folder", "memory", "azure", "gcs", "s3"])
def place(request, open_place):
    return open_place(request.param)


@pytest.fixture
def store(place):
    return Store.open(*place)


def test_objects_come_back_whole(store):
    data = os.urandom(3 << 20)
    store.put("a/b/large", data[:10], memoryview(data)[10:])
    store.put("a/empty")
    assert store.get("a/b/large") == data
    assert store.get("a/empty") == b""
    assert store.list() == {"a/b/large": len(data), "a/empty": 0}


def test_nothing_is_there_at_first(store):
    assert store.list() == {}
    with pytest.raises(MissingObjectError):
        store.get("absent")
    store.delete("absent")


def test_listing_is_never_stale_and_stays_in_its_folder(store, place):
    store.put("job-10/x", b"1")
    assert (store / "job-1").list() == {}
    Store.open(*place).put("job-1/y", b"22")
    assert (store / "job-1").list() == {"y": 2}
    assert (store / "job-1/y").list() == {}


def test_names_are_not_patterns(store):
    for key in ("r[1]/x", "r1/x", "r*/x", "a b é/x"):
        store.put(key, key.encode())
    store.delete("r[1]/x")
    store.delete("r*/x")
    assert store.list().keys() == {"r1/x", "a b é/x"}
    assert store.get("a b é/x") == "a b é/x".encode()


def test_checkpoint_is_saved_replaced_and_removed(place, store, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 4096)
    io = ShardedCheckpointIO(storage_options=place.options)
    for step in (1, 2):
        io.save_checkpoint({"global_step": step, "weights": torch.arange(5000.0) * step}, place.url)
    io.wait()
    assert [found.step for found in list_checkpoints(place.url, storage_options=place.options)] == [2]
    assert sum(key.endswith(".safetensors") for key in store.list()) == 5
    assert load_checkpoint(place.url, storage_options=place.options)["weights"].equal(torch.arange(5000.0) * 2)
    io.remove_checkpoint(place.url)
    assert store.list() == {}
    with pytest.raises(CheckpointNotFoundError):
        io.load_checkpoint(place.url)


def test_damage_is_found(place, store):
    io = ShardedCheckpointIO(storage_options=place.options)
    io.save_checkpoint({"weights": torch.ones(100)}, place.url)
    io.wait()
    shard = next(key for key in store.list() if key.endswith(".safetensors"))
    store.put(shard, store.get(shard)[:-1], b"\0")
    with pytest.raises(DamagedCheckpointError, match=r"rank0-shared0\.safetensors does not match its checksum"):
        io.load_checkpoint(place.url)


def test_ordinary_file_loads(place, store, tmp_path):
    torch.save({"weights": torch.ones(3)}, tmp_path / "plain")
    store.put("plain.ckpt", (tmp_path / "plain").read_bytes())
    io = ShardedCheckpointIO(storage_options=place.options)
    assert io.load_checkpoint(f"{place.url}/plain.ckpt")["weights"].tolist() == [1, 1, 1]
    io.remove_checkpoint(f"{place.url}/plain.ckpt")
    assert store.list() == {}


def test_requests_leave_the_global_generator_alone(store):
    before = random.getstate()
    store.put("x", b"1")
    store.get("x")
    store.list()
    store.delete("x")
    assert random.getstate() == before
