"""Training changes what its layers are made of. That comes back, or the resume does not call itself verified."""

import copy

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn.utils import prune

from tests.support.sweep import assert_exact_in_a_sample
from tests.support.training import Model, Script, kill_at


def after_first_epoch(change, prepare=lambda module: None):
    class Changes(Model):
        def __init__(self):
            super().__init__()
            prepare(self)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                change(self)

    return Changes


class PromotesBuffers(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(0))
        self.register_buffer("noise", torch.zeros(5))

    def loss(self, batch):
        self.mean = 0.9 * self.mean + batch.mean()
        self.noise = 0.9 * self.noise + 0.1 * torch.from_numpy(np.random.rand(5))
        return super().loss(batch + self.mean + self.noise.float())


class MakesMetrics(Model):
    def __init__(self):
        super().__init__()
        self.by_task = nn.ModuleDict()
        self.tracker = torchmetrics.MetricTracker(torchmetrics.MeanSquaredError(), maximize=False)

    def training_step(self, batch, batch_idx):
        task = f"task{batch_idx % 2}"
        if task not in self.by_task:
            self.by_task[task] = torchmetrics.MeanMetric()
        self.log(f"{task} in this batch", self.by_task[task](batch.mean()))
        self.log(task, self.by_task[task].compute())
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_start(self):
        self.tracker.increment()

    def validation_step(self, batch, batch_idx):
        self.tracker.update(self.loss(batch)[None], torch.zeros(1))

    def on_validation_epoch_end(self):
        self.log("all epochs", self.tracker.compute_all().sum())


EXACT = {
    "pruning made permanent": after_first_epoch(
        lambda module: prune.remove(module.head[1], "weight"),
        lambda module: prune.l1_unstructured(module.head[1], "weight", 0.3),
    ),
    "weight norm removed": after_first_epoch(
        lambda module: nn.utils.remove_weight_norm(module.head[1]), lambda module: nn.utils.weight_norm(module.head[1])
    ),
    "spectral norm added": after_first_epoch(lambda module: nn.utils.spectral_norm(module.head[1])),
    "buffers of another dtype": PromotesBuffers,
    "metrics made on the way": MakesMetrics,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * ("metrics" in name)) for name in EXACT])
def test_resume_is_exact(name, tmp_path):
    assert_exact_in_a_sample(Script(EXACT[name]), tmp_path)


def test_buffer_from_an_autocast_follows_an_edited_precision(tmp_path):
    class Centres(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(8))

        def loss(self, batch):
            offset = self.head[1](self.centre).sum()
            self.centre = self.backbone[0](batch[:, :4]).detach().mean(0)
            return super().loss(batch) + offset

    Script(Centres, trainer={"precision": "bf16-mixed"}).launch(tmp_path, kill_at(7)).killed()
    assert Script(Centres).launch(tmp_path).ok()["start"] == 6


def test_buffers_that_hold_one_tensor_are_no_tie(tmp_path):
    def add_buffers(module):
        module.register_buffer("last", torch.zeros(()))
        module.register_buffer("best", torch.ones(()))

    assert_exact_in_a_sample(
        Script(after_first_epoch(lambda module: setattr(module, "best", module.last), add_buffers)), tmp_path
    )


def add_twin(module):
    module.twin = copy.deepcopy(module.head[1]).requires_grad_(False)
    module.criterion = nn.functional.mse_loss


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda module: setattr(module.twin, "weight", module.head[1].weight), "the ties between weights"),
        (lambda module: setattr(module.twin.weight, "data", module.head[1].weight.data), "the ties between weights"),
        (lambda module: setattr(module, "criterion", nn.functional.l1_loss), "module.criterion"),
    ],
    ids=["one parameter", "one memory", "another function"],
)
def test_what_cannot_come_back_makes_the_resume_partial(change, named, tmp_path):
    script = Script(after_first_epoch(change, add_twin))
    script.launch(tmp_path, kill_at(7)).killed()
    run = script.launch(tmp_path).ok()
    assert (run["start"], f"but {named} did not come back" in run.output) == (6, True), run.output
