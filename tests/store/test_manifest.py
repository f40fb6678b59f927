import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_preempt import (
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    ShardedCheckpointIO,
    list_checkpoints,
    load_checkpoint,
)
from lightning_preempt._cli.main import main
from lightning_preempt._store.manifest import MAX_MANIFEST_BYTES, Manifest, checksum, seal

SHARD = "rank0-shared0.safetensors"
GOOD = {
    "format": 1,
    "summary": {},
    "files": {"rank0-state.json": [2, "0" * 32], SHARD: [88, "0" * 32]},
    "shared": {"w": ["float32", 4, [2, 3], [[SHARD, 64, [0, 0], [2, 3]]]]},
    "private": [{}],
    "synced": {},
}


def sealed(content):
    return seal(json.dumps(content).encode())


@pytest.fixture
def folder(tmp_path):
    io = ShardedCheckpointIO()
    io.save_checkpoint({"w": torch.ones(2, 3)}, tmp_path)
    io.wait()
    return Path(list_checkpoints(tmp_path)[0].url)


def test_every_flipped_bit_is_damage_and_never_a_newer_format():
    data = Manifest.decode(sealed(GOOD)).encode()
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedCheckpointError):
            Manifest.decode(bytes(flipped))


def test_newer_format_is_refused_by_name():
    with pytest.raises(IncompatibleCheckpointError, match=r"format version 4.*Upgrade"):
        Manifest.decode(sealed({"format": 4, "anything": "else"}))


@pytest.mark.parametrize(
    "change",
    [
        {"files": {**GOOD["files"], "../../etc/passwd": [1, "0" * 32]}},
        {"shared": {"w": ["float32", 4, [1 << 40], [[SHARD, 64, [0], [1 << 40]]]]}},
        {"shared": {"w": ["float32", 4, [1 << 40], []]}},
        {"shared": {"w": ["float32", 4, [6], [[SHARD, 64, [1], [6]]]]}},
        {"shared": {"w": ["float32", 4, [6], [["/etc/passwd", 0, [0], [6]]]]}},
        {"shared": {f"w{index}": GOOD["shared"]["w"] for index in range(100)}},
        {"private": []},
        {"synced": {"folder:a": {"../x": [0, []]}}},
        {"synced": {"folder:a": {"/x": [0, []]}}},
        {"synced": {"folder:a": {"x": [1, ["../../secret"]]}}},
    ],
)
def test_absurd_claim_is_refused(change):
    with pytest.raises(IncompatibleCheckpointError, match="malformed"):
        Manifest.decode(sealed({**GOOD, **change}))


def test_deep_nesting_is_refused():
    with pytest.raises(IncompatibleCheckpointError, match="malformed"):
        Manifest.decode(seal(b"[" * 1_000_000))


def test_oversized_manifest_is_refused_unread(folder):
    with open(folder / "manifest.json", "r+b") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)
    tracemalloc.start()
    try:
        with pytest.raises(IncompatibleCheckpointError, match="larger than"):
            load_checkpoint(folder)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "tree", [b"[" * 100_000, b'{"eval":"1"}', b'{"tensor":["absent",null]}', b'{"numpy":["|O",[1],"AAAAAAAAAAA="]}']
)
def test_malformed_state_with_a_right_checksum_is_refused_and_is_no_damage(tree, folder):
    content = json.loads((folder / "manifest.json").read_bytes())["manifest"]
    content["files"]["rank0-state.json"] = [len(tree), checksum(tree)]
    (folder / "rank0-state.json").write_bytes(tree)
    (folder / "manifest.json").write_bytes(sealed(content))
    with pytest.raises(IncompatibleCheckpointError, match="not damaged, but cannot be loaded"):
        load_checkpoint(folder)


def test_absurd_size_of_a_file_is_never_allocated(folder):
    content = json.loads((folder / "manifest.json").read_bytes())["manifest"]
    content["files"][SHARD][0] = 1 << 50
    (folder / "manifest.json").write_bytes(sealed(content))
    with pytest.raises(DamagedCheckpointError, match=f"bytes instead of {1 << 50}"):
        load_checkpoint(folder)
    assert f"bytes instead of {1 << 50}" in CliRunner().invoke(main, ["verify", str(folder)]).output


def test_save_never_commits_a_manifest_that_a_load_would_refuse(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_preempt._store.manifest.MAX_MANIFEST_BYTES", 2000)
    io = ShardedCheckpointIO()
    io.save_checkpoint({"few": torch.ones(1)}, tmp_path)
    io.save_checkpoint({str(index): torch.ones(1) for index in range(100)}, tmp_path)
    with pytest.raises(IncompatibleCheckpointError, match="a load would refuse it"):
        io.wait()
    assert load_checkpoint(tmp_path).keys() == {"few"}


def test_tensor_with_more_dimensions_than_a_manifest_takes(tmp_path):
    io, qubits = ShardedCheckpointIO(), torch.arange(4.0).view(2, 2, *[1] * 38)
    io.save_checkpoint({"qubits": qubits}, tmp_path)
    assert io.load_checkpoint(tmp_path)["qubits"].equal(qubits)


def test_modes_of_format_2_are_read_without_special_bits():
    manifest = Manifest.decode(sealed({**GOOD, "synced": {"a": {"x": [0, []]}}, "modes": {"a": {"x": 0o4755}}}))
    assert manifest.synced["a"]["x"].mode == 0o755
    assert Manifest.decode(manifest.encode()).synced == manifest.synced


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just(SHARD),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def mutated(node, data):
    if not node or not isinstance(node, list | dict) or data.draw(st.integers(0, 5)) == 0:
        return data.draw(ANY_JSON)
    copy = node.copy()
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    copy[key] = mutated(node[key], data)
    return copy


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.data())
def test_parser_gives_a_manifest_or_one_of_our_errors(data):
    with suppress(DamagedCheckpointError, IncompatibleCheckpointError):
        manifest = Manifest.decode(sealed(mutated(GOOD, data)))
        assert all(piece.file in manifest.files for tensor in manifest.tensors() for piece in tensor.pieces)


@pytest.mark.parametrize("filling", [b"[],", b"{},", b"0,", b'"",'])
@pytest.mark.parametrize("key", [b"private", b"summary", b"unknown"])
def test_large_manifest_of_nonsense_is_refused_without_building_it(key, filling):
    data = seal(b'{"format":3,"%s":[%s0]}' % (key, filling * (1 << 20)))
    tracemalloc.start()
    try:
        with pytest.raises(IncompatibleCheckpointError, match="malformed"):
            Manifest.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("summary", [{"step": "7"}, {"time": []}, {"attempt": 3}, {"finite": "no"}, []])
def test_summary_of_other_types_is_refused(summary):
    with pytest.raises(IncompatibleCheckpointError, match="malformed"):
        Manifest.decode(sealed({**GOOD, "summary": summary}))
