"""Unchanged shards are copied within the store, and not uploaded again."""

import fsspec
import pytest
import torch

from lightning_preempt import ShardedCheckpointIO, list_checkpoints, load_checkpoint
from lightning_preempt._store.buckets import Bucket
from lightning_preempt._store.checkpoint import read_manifest
from lightning_preempt._store.store import Store
from tests.support.attempts import open_job
from tests.support.processes import note
from tests.support.training import JOB, Model, Script, digest


class Adapted(Model):
    """Frozen and trained tensors alternate, as under LoRA."""

    def __init__(self):
        super().__init__()
        for _ in range(8):
            self.backbone.extend([torch.nn.Linear(8, 8), torch.nn.Linear(8, 20_000), torch.nn.Linear(20_000, 8)])
            self.backbone[-2:].requires_grad_(False)


def note_traffic():
    put, copy = Bucket.put, Bucket.copy

    def step(path):
        return int(path.split("-step")[1].split("/")[0])

    def noted_put(self, path, chunks, timeout):
        if "-step" in path:
            note("put", [step(path), sum(map(len, chunks))])
        return put(self, path, chunks, timeout)

    Bucket.put = noted_put
    Bucket.copy = lambda self, source, version, path, *rest: (
        note("copy", [step(source), step(path)]),
        copy(self, source, version, path, *rest),
    )[1]


@pytest.mark.parametrize(("kind", "ranks"), [("azure", 1), ("s3", 1), ("s3", 2), ("gcs", 1)])
def test_fine_tuning_uploads_little_from_the_third_save_on(kind, ranks, open_place):
    place = open_place(kind)
    script = Script(Adapted, val=None, trainer={"max_steps": 5}, ranks=ranks)
    run = script.launch(place.url, storage_options=place.options, before=note_traffic).ok()
    events = [event for rank in range(ranks) for event in run.events(rank)]
    uploaded = [sum(seen[1] for key, seen in events if key == "put" and seen[0] == step) for step in range(1, 6)]
    assert min(uploaded[:2]) > 1e7 > 10 * max(uploaded[2:])
    assert {tuple(seen) for key, seen in events if key == "copy"} == {(1, 3), (2, 4), (3, 5)}
    for found in list_checkpoints(f"{place.url}/{JOB}", storage_options=place.options)[::-1]:
        weights = digest(load_checkpoint(found.url, storage_options=place.options)["state_dict"])
    assert weights == run["result"][2]


@pytest.mark.parametrize("kind", ["azure", "s3", "gcs"])
@pytest.mark.parametrize("fate", ["overwritten", "deleted"])
def test_source_that_has_changed_is_not_trusted(kind, fate, open_place):
    place = open_place(kind)
    io, state, first = (
        ShardedCheckpointIO(storage_options=place.options),
        {"w": torch.rand(200_000)},
        Store.open(*place) / "1",
    )
    for name in "12":
        io.save_checkpoint(state, f"{place.url}/{name}")
    io.wait()
    shard, size = next(item for item in first.list().items() if item[0].endswith(".safetensors"))
    first.put(shard, bytes(size)) if fate == "overwritten" else first.delete(shard)
    io.save_checkpoint(state, f"{place.url}/3")
    assert io.load_checkpoint(f"{place.url}/3")["w"].equal(state["w"])


def frozen_saves(place, *steps):
    """One attempt. Returns the steps that each of its saves copied from, and those that uploaded the frozen weight."""
    manager, copies, uploads = open_job(place.url, storage_options=place.options), {}, []
    manager.load_latest()
    manager.claim({})
    weight, put, copy = torch.arange(200_000.0), Bucket.put, Bucket.copy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Bucket, "copy", lambda *each: (copies.update({step: int(each[1].split("-step")[1][0])}), copy(*each))[1]
        )
        patch.setattr(Bucket, "put", lambda *each: ("safetensors" in each[1] and uploads.append(step), put(*each))[1])
        for step in steps:
            manager.save({"weight": weight}, {"step": step}).start()
            manager.wait()
    assert load_checkpoint(manager.job.folder(manager.name).url, storage_options=place.options)["weight"].equal(weight)
    return copies, uploads


@pytest.mark.parametrize("kind", ["azure", "s3"])
def test_saves_after_a_resume_go_on_copying_from_two_back(kind, open_place):
    place = open_place(kind)
    assert frozen_saves(place, 1, 2) == ({}, [1, 2])
    assert frozen_saves(place, 3) == ({3: 1}, [])
    assert frozen_saves(place, 4, 5, 6) == ({4: 2, 5: 3, 6: 4}, [])


@pytest.mark.parametrize("rots", [False, True])
def test_copy_from_the_only_checkpoint_is_read_back(open_place, rots, monkeypatch):
    place, copy = open_place("s3"), Bucket.copy
    frozen_saves(place, 1)

    def rotten(self, source, version, path, size, timeout):
        copy(self, source, version, path, size, timeout)
        return fsspec.filesystem("s3", **place.options).pipe_file(path, bytes(size))["ETag"]

    if rots:
        monkeypatch.setattr(Bucket, "copy", rotten)
    assert frozen_saves(place, 2) == ({2: 1}, [2] * rots)


def test_damage_that_was_passed_over_is_not_copied_from_its_source(open_place):
    place = open_place("s3")
    frozen_saves(place, 1, 2, 3)
    newest, _, oldest = (
        Store.open(found.url, place.options)
        for found in list_checkpoints(f"{place.url}/{JOB}", storage_options=place.options)
    )
    shard, size = next(item for item in oldest.list().items() if item[0].endswith(".safetensors"))
    newest.put(shard, bytes(size))
    # Rot, which leaves the version as the manifest has it.
    manifest = read_manifest(oldest)
    manifest.versions[shard] = oldest.put(shard, bytes(size))
    oldest.put("manifest.json", manifest.encode())
    assert frozen_saves(place, 4) == ({4: 1}, [4])
