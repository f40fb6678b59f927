"""FSDP2, tensor parallelism and ZeRO, over gloo."""

import json

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, XLAStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_preempt import ConfigurationError, PreemptCheckpoint, load_checkpoint
from tests.support import marks
from tests.support.damage import folders, note_reads
from tests.support.internals import plan
from tests.support.kinds import Ema
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues, assert_exact_everywhere
from tests.support.training import JOB, At, Model, Script, digest, kill_at, loader


class Parallel(Model):
    """The last layer has one row, so under FSDP most ranks hold none of it."""

    def __init__(self, width=24):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 8))

    def configure_model(self):
        mesh = getattr(self, "device_mesh", None)
        if mesh is None or hasattr(self.head, "reshard"):
            return
        if mesh["tensor_parallel"].size() > 1:
            parallelize_module(self.backbone, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if mesh["data_parallel"].size() > 1 or mesh.size() == 1:
            for part in (self.backbone, self.head):
                fully_shard(part, mesh=mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch).item(), batch_size=4)

    def on_train_batch_start(self, batch, batch_idx):
        for part in (self.backbone, self.head):
            getattr(part, "reshard", int)()
        note(f"state {self.global_step}", [digest(self.state_dict()), digest(self.optimizers().state_dict()["state"])])


def script(data, tensor, width=24, **settings):
    def trainer():
        return {"strategy": ModelParallelStrategy(data, tensor), "max_epochs": 2, **settings}

    return Script(
        lambda: Parallel(width), lambda: loader(48 if width != 24 else 12 * data), ranks=data * tensor, trainer=trainer
    )


@pytest.mark.parametrize(
    "mesh", [(2, 1), pytest.param((1, 2), marks=marks.sharded), pytest.param((2, 2), marks=marks.sharded)], ids=str
)
def test_resume_on_the_same_mesh_is_exact(tmp_path, mesh):
    assert_exact_everywhere(script(*mesh), tmp_path)


def test_callbacks_dtensors_come_back_as_such(tmp_path):
    class LateEma(Ema):
        on_fit_start = lambda self, trainer, module: Ema.setup(self, trainer, module, "fit")  # noqa: E731
        setup = on_validation_start = on_validation_end = lambda *_, **__: None

        def on_train_end(self, trainer, module):
            note("average", digest(self.average))

    job = script(2, 1, limit_val_batches=0)
    job.launch(tmp_path, LateEma(), kill_at(3)).killed()
    assert_continues(job.launch(tmp_path, LateEma()).ok(), job.launch(None, LateEma()).ok(), 2, 2)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, 1), (4, 1)),
        ((1, 2), (2, 2)),
        pytest.param((4, 1), (1, 1), marks=marks.sharded),
        pytest.param((2, 1), (3, 1), marks=marks.sharded),
        pytest.param(None, (2, 1), marks=marks.sharded),
    ],
    ids=str,
)
def test_another_mesh_gets_the_same_bits(tmp_path, before, after, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 512)
    first_script = script(*before, width=100) if before else Script(lambda: Parallel(100), lambda: loader(48))
    first = first_script.launch(tmp_path, kill_at(3)).killed()
    saved = load_checkpoint(tmp_path / JOB)
    assert [digest(saved["state_dict"]), digest(saved["optimizer_states"][0]["state"])] == first["state 2"]
    assert all(type(tensor) is torch.Tensor for tensor in saved["state_dict"].values())
    stored = {path.name for path in folders(tmp_path)[0].glob("*-part*")}
    run = script(*after, width=100).launch(tmp_path, before=note_reads).ok()
    assert (run["start"], run["state 2"]) == (2, first["state 2"])
    if (before, after) == ((2, 1), (4, 1)):
        for rank in range(4):
            parts = {name for key, name in run.events(rank) if key == "read"} & stored
            assert parts
            assert all(name.startswith(f"rank{rank // 2}") for name in parts)


def test_tensor_parallel_ranks_draw_alike_after_a_change_of_mesh(tmp_path):
    Script(lambda: Parallel(100), lambda: loader(48)).launch(tmp_path, kill_at(3)).killed()
    script(2, 1, width=100).launch(tmp_path, kill_at(5)).killed()
    draw = At(5, lambda _: note("draw", torch.rand(()).item()), rank=None)
    run = script(1, 2, width=100).launch(tmp_path, draw).ok()
    assert (run["start"], run["draw"]) == (4, dict(run.events(1))["draw"])


def test_each_rank_stores_only_its_own_part(tmp_path):
    script(2, 1, width=1000).launch(tmp_path, kill_at(3)).killed()
    manifest = json.loads((folders(tmp_path)[0] / "manifest.json").read_text())["manifest"]
    pieces = manifest["shared"]["optimizer_states/0/state/0/exp_avg"][3]
    assert [(file[:10], offset, shape) for file, _, offset, shape in pieces] == [
        ("rank0-part", [0, 0], [500, 4]),
        ("rank1-part", [500, 0], [500, 4]),
    ]


def test_sharded_checkpoint_serves_for_evaluation(tmp_path):
    job = script(2, 1)
    weights = job.launch(tmp_path).ok()["result"][2]

    def main():
        callback, model = PreemptCheckpoint(tmp_path, job_id=JOB), Parallel()
        job.make_trainer(callback, inference_mode=False).validate(model, loader(), ckpt_path=callback.job_url)
        note("weights", digest(model.state_dict()))

    assert Launch(main, 2).ok()["weights"] == weights


class Zero(Model):
    def configure_optimizers(self):
        optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def test_zero_redundancy_optimizer_is_exact_but_not_resizable(tmp_path):
    assert_exact_everywhere(Script(Zero, ranks=2), tmp_path)
    Script(Zero, ranks=3).launch(tmp_path / "whole").refused("split over 2 ranks", "Run it on 2 again")


def test_strategy_that_we_do_not_know_is_refused(tmp_path):
    trainer = L.Trainer(logger=False)
    trainer._accelerator_connector.strategy = object.__new__(XLAStrategy)  # It cannot be made on this machine.
    with pytest.raises(ConfigurationError, match=r"under XLAStrategy.*DDP.*ModelParallelStrategy"):
        PreemptCheckpoint(tmp_path).setup(trainer, Model(), "fit")
