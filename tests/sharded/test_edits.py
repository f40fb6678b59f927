"""An edit takes effect where the optimizer's state is sharded."""

import pytest
import torch
from torch import nn

from tests.sharded.scripts import Block, Sharded, fsdp, script, whole_parameters, zero
from tests.support import marks
from tests.support.processes import note
from tests.support.training import At, digest, kill_at


class Edited(Sharded):
    def __init__(self, rate=0.02, is_regrouped=False):
        super().__init__(frozen=is_regrouped)
        self.rate, self.strict_loading = rate, False
        if is_regrouped:
            self.backbone.append(nn.Linear(7, 7))

    def configure_model(self):
        if mesh := getattr(self, "device_mesh", None):
            for layer in (*(each for each in self.modules() if isinstance(each, Block | nn.Linear)), self):
                if not isinstance(layer, nn.Linear) or layer not in self.backbone[1].children():
                    torch.distributed.fsdp.fully_shard(layer, mesh=mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(
            [each for each in self.trainer.model.parameters() if each.requires_grad], self.rate
        )
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def rates(run):
    return {key: seen[3] for key, seen in run.events() if key.startswith("batch")}


def fsdp2():
    from lightning.pytorch.strategies import ModelParallelStrategy

    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(fsdp(), id="FSDP"),
        pytest.param(fsdp2, id="FSDP2"),
        pytest.param(zero(2), id="ZeRO 2", marks=marks.sharded),
        pytest.param(zero(3), id="ZeRO 3", marks=marks.sharded),
    ],
)
def test_new_rate_more_epochs_a_frozen_layer_and_an_added_one(tmp_path, strategy):
    def look(name):
        return lambda trainer: note(name, {key: digest(each) for key, each in whole_parameters(trainer).items()})

    script(strategy, Edited).launch(tmp_path, kill_at(6)).killed()
    second = script(strategy, lambda: Edited(0.001, is_regrouped=True), max_epochs=3)
    watcher = At(0, look("before"), "on_train_batch_start", rank=None)
    run, wanted = second.launch(tmp_path, watcher).ok(), rates(second.launch().ok())
    assert run["start"] == 5
    assert rates(run) == dict(list(wanted.items())[5:])
    moved = {name for name, weights in run["whole"].items() if weights != run["before"][name]}
    assert moved == run["whole"].keys() - {"backbone.0.weight", "backbone.0.bias"}
    assert "starts again" not in run.output
    assert "the state of optimizers" not in run.output
