"""Exact resume on a GPU. Without one, the same tests run on the CPU, and on a stand-in that refuses to mix devices."""

import os

import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from lightning_preempt import PreemptCheckpoint, ShardedCheckpointIO
from tests.support import habits, kinds, stand_in
from tests.support.backend import use_other_backend
from tests.support.processes import Launch, note
from tests.support.sweep import IS_THOROUGH, assert_exact_everywhere, assert_exact_in_a_sample
from tests.support.training import Model, Script, loader

GPUS = torch.cuda.device_count()
REAL = "cuda" if GPUS else "cpu"
SECOND = "cuda" if GPUS else "stand-in"


def on(device, **settings):
    def trainer():
        where = stand_in.trainer_settings() if device == "stand-in" else {"accelerator": device}
        return {**where, "deterministic": True, "max_epochs": 2, **{name: make() for name, make in settings.items()}}

    return trainer


class Fused(Model):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02, fused=True)


class MovesItsAverage(kinds.Ema):
    """Makes its copy on the host, and moves it once training starts."""

    def on_train_start(self, trainer, module):
        self.average = [each.to(module.device) for each in self.average]


class Collects(Model):
    """Keeps some of its state on the device and some on the host, and fails if either comes back elsewhere."""

    def __init__(self):
        super().__init__()
        self.outputs, self.on_host, self.on_device = [], torch.zeros(2), None
        self.scale = torch.nn.Parameter(torch.ones(()))
        self.everything = torchmetrics.CatMetric(compute_on_cpu=True)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.scale
        self.outputs.append({"here": batch[0], "there": batch[0].cpu()})
        self.on_host = self.on_host + batch[0, :2].cpu()
        self.on_device = batch if self.on_device is None else self.on_device + batch
        assert all(each.is_cpu for each in self.everything.value)
        self.everything.update(batch[0])
        return loss

    def on_train_epoch_end(self):
        self.log(
            "spread", sum(torch.stack([each[key] for each in self.outputs]).std().item() for key in ("here", "there"))
        )
        self.outputs.clear()


class CollectsMuch(Collects):
    """Its list of outputs is over the budget, and is kept as `include_state` would keep it."""

    def setup(self, stage):
        for ours in (each for each in self.trainer.callbacks if isinstance(each, PreemptCheckpoint)):
            scope = ours._fit.session._training.baseline.scope
            scope.bounds, scope.include = scope.bounds._replace(items=85), ["module.outputs"]


def scaler():
    return [MixedPrecision("16-mixed", REAL, torch.amp.GradScaler(REAL, 2.0**8, growth_interval=3))]


def with_workers():
    return loader(noisy=True, num_workers=2, pin_memory=bool(GPUS))


SCRIPTS = {
    "fp32": Script(trainer=on(REAL)),
    "bf16": Script(trainer=on(REAL, precision=lambda: "bf16-mixed")),
    "fp16 with a scaler": Script(trainer=on(REAL, plugins=scaler)),
    "loader workers": Script(train=with_workers, trainer=on(REAL)),
    "fused Adam": Script(Fused, trainer=on(SECOND)),
    "EMA": Script(callbacks=lambda: [MovesItsAverage()], trainer=on(SECOND)),
    "outputs and attributes": Script(Collects, trainer=on(SECOND)),
    "long list of outputs": Script(CollectsMuch, val=None, trainer=on(SECOND)),
    "torchmetrics": Script(kinds.WithMetrics, trainer=on(SECOND)),
    "unsaved attributes": Script(habits.Unsaved, trainer=on(SECOND)),
    "waiting gradients": Script(kinds.Manual, trainer=on(SECOND)),
    "saving that disturbs": Script(habits.DisturbsWhenSaved, trainer=on(SECOND)),
    "optimizers set up again": Script(habits.Staged, trainer=on(SECOND)),
}
# tests/state has the others for the CPU, and `make test-exact` runs them on the stand-in device.
ALWAYS = [
    "fp16 with a scaler",
    "fused Adam",
    "EMA",
    "outputs and attributes",
    "long list of outputs",
    "waiting gradients",
]


@pytest.mark.parametrize("name", SCRIPTS if GPUS or IS_THOROUGH else ALWAYS)
def test_resume_is_exact(name, tmp_path):
    check = assert_exact_everywhere if GPUS else assert_exact_in_a_sample
    check(SCRIPTS[name], tmp_path, caveat="module.outputs" * (name == "long list of outputs"))


class ValidatesAlone(Model):
    """Under any backend but gloo, Lightning would average with an operation that the CPU lacks."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4)


def as_two_nodes():
    """Two ranks may share one GPU if NCCL takes them for two hosts. A gloo group could not connect here."""
    rank = os.environ["LOCAL_RANK"]
    os.environ.update(NODE_RANK=rank, LOCAL_RANK="0", NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="no-such-interface")
    return DDPStrategy(process_group_backend="nccl" if GPUS else use_other_backend())


def test_ddp_needs_no_network_but_the_jobs_own(tmp_path):
    trainer = on(REAL, strategy=as_two_nodes, devices=lambda: 1, num_nodes=lambda: 2)
    assert_exact_everywhere(Script(ValidatesAlone, trainer=trainer, ranks=2), tmp_path)


@pytest.mark.parametrize("name", ["fp32", "fp16 with a scaler"] if GPUS else ["fp32"])
def test_resume_is_exact_with_a_copy_that_overlaps_the_step(name, tmp_path, monkeypatch):
    """That is off on CUDA until this has passed on a GPU."""
    monkeypatch.setattr("lightning_preempt._io.deferred.ON_CUDA", True)
    monkeypatch.setattr("lightning_preempt._io.shards.MIN_DEFERRED_BYTES", 8)
    assert_exact_everywhere(SCRIPTS[name], tmp_path)


def test_state_may_change_as_soon_as_a_save_returns(tmp_path):
    def main():
        state = {
            str(dtype): torch.randn(3000, 3000, device=REAL).to(dtype) for dtype in (torch.float32, torch.bfloat16)
        }
        state["turned"] = torch.randn(300, 500, device=REAL).T
        expected, io = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}, ShardedCheckpointIO()
        io.save_checkpoint(state, tmp_path)
        for tensor in state.values():
            tensor.zero_()
        loaded = io.load_checkpoint(tmp_path)
        note("same", all(loaded[name].equal(tensor) for name, tensor in expected.items()))

    assert Launch(main).ok()["same"]
