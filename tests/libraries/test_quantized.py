"""torchao's weights and optimizer states, which are tensors made of other tensors."""

import importlib

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_preempt import load_checkpoint
from tests.support.processes import note
from tests.support.training import JOB, Model, Script, digest, kill_at, loader


class Wide(Model):
    def __init__(self):
        importlib.import_module("torchao.optim")  # As at the top of a script.
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 128), torch.nn.Tanh(), torch.nn.Linear(128, 128))
        self.head = torch.nn.Linear(128, 1)

    def on_train_end(self):
        note("trained", digest(self.loss(torch.ones(2, 5))))


class EightBitAdam(Wide):
    def configure_optimizers(self):
        from torchao.optim import AdamW8bit

        return AdamW8bit(self.parameters(), lr=0.01)


class Sharded(EightBitAdam):
    def configure_model(self):
        for layer in (self.backbone, self.head):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class Int8Training(EightBitAdam):
    def __init__(self):
        from torchao.prototype.quantized_training import int8_weight_only_quantized_training
        from torchao.quantization import quantize_

        super().__init__()
        quantize_(self.backbone[2], int8_weight_only_quantized_training())


class FrozenInt8(Wide):
    def __init__(self):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        super().__init__()
        quantize_(self.backbone.requires_grad_(False), Int8WeightOnlyConfig())

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.01)


def sharded(ranks):
    return Script(
        Sharded, lambda: loader(32), None, ranks=ranks, trainer=lambda: {"strategy": ModelParallelStrategy(ranks, 1)}
    )


SCRIPTS = {
    "8-bit optimizer": Script(EightBitAdam),
    "8-bit optimizer under FSDP2": sharded(2),
    "int8 training": Script(Int8Training),
    "frozen int8 weights": Script(FrozenInt8),
}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setattr("tests.support.training.digest", lambda value: digest(value) if torch.is_tensor(value) else "")


@pytest.mark.parametrize("name", SCRIPTS)
def test_resume_is_exact(name, tmp_path):
    script = SCRIPTS[name]
    script.launch(tmp_path, kill_at(7)).killed()
    run = script.launch(tmp_path).ok()
    assert (run["start"], run["trained"]) == (6, script.launch().ok()["trained"])
    assert "is verified" in run.output
    assert "bit-identical" not in run.output


def test_inner_tensors_go_into_shards_and_not_through_pickle(tmp_path):
    from torchao.optim.subclass_8bit import OptimState8bit

    SCRIPTS["8-bit optimizer"].launch(tmp_path).ok()
    assert type(load_checkpoint(tmp_path / JOB)["optimizer_states"][0]["state"][2]["exp_avg"]) is OptimState8bit
    assert not any('"pickle"' in path.read_text() for path in tmp_path.rglob("rank0-state.json"))


def test_quantized_shards_are_refused_on_another_mesh(tmp_path):
    sharded(2).launch(tmp_path, kill_at(3)).killed()
    sharded(4).launch(tmp_path).refused("loads only on the mesh that saved it")
