"""What each rank stores under DDP, and how the ranks stay in step."""

import itertools
import json
import os
import threading
import time

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy

from lightning_preempt._io import plan, reader, relay
from lightning_preempt._manager import access
from lightning_preempt._store.backends import Folder
from tests.support.damage import flip, folders, note_reads
from tests.support.internals import session_of
from tests.support.processes import Launch
from tests.support.sweep import CAVEAT, assert_continues
from tests.support.training import At, Model, Script, kill_at, loader, steps
from tests.support.waiting import wait_until


class Wide(Model):
    """Has a parameter that DDP is told to leave alone, and state that only rank 1 has."""

    _ddp_params_and_buffers_to_ignore = ("local", ".local")  # DDP spells it both ways.

    def __init__(self):
        super().__init__(width=4096)
        self.local = torch.nn.Parameter(torch.ones(()))

    def loss(self, batch):
        return super().loss(batch) * self.local

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 1:
            checkpoint["only here"] = torch.ones(3)

    def on_load_checkpoint(self, checkpoint):
        assert ("only here" in checkpoint) == (self.global_rank == 1)


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_uploads_its_share_and_its_private_state(tmp_path, ranks):
    script = Script(Wide, lambda: loader(48), ranks=ranks, trainer={"max_epochs": 1})
    script.launch(tmp_path, kill_at(3)).killed()
    manifest = json.loads((folders(tmp_path)[0] / "manifest.json").read_text())["manifest"]
    shares = [
        sum(size for name, (size, _) in manifest["files"].items() if name.startswith(f"rank{rank}-shared"))
        for rank in range(ranks)
    ]
    assert max(shares) <= 1.1 * sum(shares) / ranks
    assert sum(shares) < 1.1 * 3 * sum(parameter.nbytes for parameter in Wide().parameters())
    assert {"state_dict/backbone.0.weight", "optimizer_states/0/state/1/exp_avg"} <= manifest["shared"].keys()
    assert all({"state_dict/backbone.1.running_mean", "state_dict/local"} <= own.keys() for own in manifest["private"])
    assert_continues(script.launch(tmp_path).ok(), script.launch().ok(), 2, ranks)


def test_damage_that_one_rank_finds_makes_all_fall_back(tmp_path):
    script = Script(ranks=2)
    script.launch(tmp_path, kill_at(5)).killed()
    flip(folders(tmp_path)[0] / "rank1-private0.safetensors")
    run = script.launch(tmp_path).ok()
    assert run.output.count("Checkpoint at step 4 is damaged: rank1-private0") == 1
    assert_continues(run, script.launch().ok(), 3, 2)


def test_folder_that_the_ranks_do_not_share_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "VISIBILITY_SECONDS", 0.1)
    run = Launch(lambda: Script(ranks=2).main(tmp_path / os.environ["LOCAL_RANK"]), ranks=2)
    run.refused("Rank 0 cannot see what rank 1 wrote", "a mount that every node shares")


def test_ranks_may_mount_the_folder_at_different_paths(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").symlink_to(tmp_path / "0")

    def launch(*callbacks):
        return Launch(lambda: Script(ranks=2).main(tmp_path / os.environ["LOCAL_RANK"], *callbacks), ranks=2)

    launch(kill_at(4)).killed()
    assert_continues(launch().ok(), Script(ranks=2).launch().ok(), 3, 2)


@pytest.mark.parametrize(
    ("options", "is_exact"),
    [
        ({"find_unused_parameters": True}, True),
        ({"gradient_as_bucket_view": True}, True),
        ({"static_graph": True}, False),
    ],
)
def test_ddp_options_on_three_ranks(tmp_path, options, is_exact):
    script = Script(train=lambda: loader(24), ranks=3, trainer=lambda: {"strategy": DDPStrategy(**options)})
    script.launch(tmp_path, kill_at(4)).killed()
    run = script.launch(tmp_path).ok()
    assert (run["start"], CAVEAT in run.output) == (3, not is_exact)
    if is_exact:
        assert_continues(run, script.launch().ok(), 3, 3)


def test_unknown_strategy_is_refused(tmp_path):
    class Exotic(ParallelStrategy):
        root_device = torch.device("cpu")
        model_to_device = barrier = lambda *_: None
        broadcast = reduce = lambda self, value, *_, **__: value

    Script(trainer=lambda: {"strategy": Exotic()}).launch(tmp_path).refused("cannot protect a run under Exotic", "DDP")


def test_resume_reads_each_replicated_byte_from_the_store_once(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 8 << 10)
    script = Script(Wide, lambda: loader(48), ranks=3, trainer={"max_epochs": 1})
    script.launch(tmp_path, kill_at(3)).killed()
    stored = sorted(path.name for path in folders(tmp_path)[0].glob("rank*"))
    run = script.launch(tmp_path, before=note_reads).ok()
    assert sorted(name for rank in range(3) for key, name in run.events(rank) if key == "read") == stored
    assert run["result"] == script.result()


def test_files_are_passed_on_in_slices_while_later_ones_are_still_being_read(tmp_path, monkeypatch):
    def read_one_at_a_time_and_only_after_an_exchange():
        exchanged, read, pass_on = threading.Event(), Folder._read_into, relay.Relay.pass_on
        shards = itertools.count()
        relay.Relay.pass_on = lambda *each: (pass_on(*each), exchanged.set())
        Folder._read_into = lambda *each: (
            "shared" in each[1] and next(shards) and wait_until(exchanged.is_set),
            read(*each),
        )[1]
        reader.PARALLEL_REQUESTS = 1

    monkeypatch.setattr(plan, "SHARD_BYTES", 8 << 10)
    monkeypatch.setattr(relay, "TABLE_BYTES", 10_001)
    script = Script(Wide, lambda: loader(48), ranks=3, trainer={"max_epochs": 1})
    script.launch(tmp_path, kill_at(3)).killed()
    flip(folders(tmp_path)[0] / "rank1-shared3.safetensors")
    run = script.launch(tmp_path, before=read_one_at_a_time_and_only_after_an_exchange).ok()
    assert_continues(run, script.launch().ok(), 1, 3)


def test_upload_may_outlast_the_time_limit_of_a_collective(tmp_path, monkeypatch):
    write = Folder._write

    def slow_on_rank_1(self, path, chunks):
        if "rank1-shared0" in path:
            time.sleep(2)
        write(self, path, chunks)

    def lower_limit(trainer):
        session_of(trainer)._ranks._peers._seconds = 1

    monkeypatch.setattr(Folder, "_write", slow_on_rank_1)
    Script(ranks=2, val=None).launch(tmp_path, At(5, lower_limit, rank=None), every_n_train_steps=100).ok()
    assert steps(tmp_path) == [6]
