"""A model with the things that flattening makes awkward, and how to see the whole of it."""

from contextlib import nullcontext

import lightning as L
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_preempt import load_checkpoint
from lightning_preempt._state.module import plain_name
from tests.support.processes import note
from tests.support.sharded import DeepSpeed, Fsdp
from tests.support.sweep import CAVEAT, assert_continues, assert_no_false_alarm
from tests.support.training import JOB, Model, Script, digest, kill_at, loader


class Block(nn.Module):
    """With a tied weight, one of three dimensions, a buffer, a counter and extra state."""

    def __init__(self, width):
        super().__init__()
        self.up, self.again = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.again.weight = self.up.weight
        self.cube = nn.Parameter(torch.rand(3, 5, width) / 10)
        self.register_buffer("mean", torch.zeros(width))
        self.seen = 0

    def forward(self, x):
        return self.again(self.up(x).tanh()) + self.cube.sum((0, 1)) - self.mean.to(x.dtype) + self.seen / 100

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Sharded(Model):
    """The last layer's bias has one item, so most ranks hold none of it."""

    def __init__(self, width=7, frozen=False, optimizer=torch.optim.Adam):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, width), Block(width), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(width, 1))
        self.backbone[0].requires_grad_(not frozen)
        self.make_optimizer, self.steps = optimizer, 0

    def loss(self, batch):
        return super().loss(batch).float() * (1 + self.steps / 10)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        block = next(each for each in self.modules() if isinstance(each, Block))
        block.mean.add_(batch.mean().item() / 10)
        block.seen, self.steps = block.seen + 1, self.steps + 1

    def configure_optimizers(self):
        trained = [each for each in self.trainer.model.parameters() if each.requires_grad]
        groups = [{"params": trained[:2]}, {"params": trained[2:], "lr": 0.01}]
        optimizer = self.make_optimizer(groups, lr=0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def whole_parameters(trainer):
    """Gathered by the strategy itself."""
    model, gathered = trainer.strategy.model, nullcontext()
    if FullyShardedDataParallel.fsdp_modules(model):
        gathered = FullyShardedDataParallel.summon_full_params(model, writeback=False)
    elif isinstance(trainer.strategy, DeepSpeed):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathered:
        named = trainer.lightning_module.named_parameters(remove_duplicate=False)
        return {plain_name(name): each.detach().clone() for name, each in named if "_flat_param" not in name}


class Gathers(L.Callback):
    def on_train_end(self, trainer, module):
        note("whole", {name: digest(each) for name, each in whole_parameters(trainer).items()})

    def on_fit_end(self, trainer, module):
        getattr(trainer.strategy.model, "empty_partition_cache", int)()  # Or the result would show what is cached.


def script(strategy, model=Sharded, ranks=2, samples=None, **settings):
    def trainer():
        return {"strategy": strategy(), "max_epochs": 2, **settings}

    return Script(
        model, lambda: loader(samples or 16 * ranks), callbacks=lambda: [Gathers()], trainer=trainer, ranks=ranks
    )


def fsdp(**options):
    return lambda: Fsdp(auto_wrap_policy={Block}, **options)


def zero(stage, extra=(), **options):
    """Some weights of stage 3 stay gathered, and the others do not."""
    extra = {"zero_optimization": {"stage3_param_persistence_threshold": 10}, **dict(extra)}
    return lambda: DeepSpeed(extra, stage=stage, **options)


def assert_exact(job, dirpath, *kills, **options):
    """Each kill is a step and where the next attempt must begin. Returns the undisturbed run."""
    reference, start = job.launch().ok(), 0
    for step, saved in kills:
        assert job.launch(dirpath, kill_at(step), **options).killed()["start"] == start
        start = saved
    run = job.launch(dirpath, **options).ok()
    assert run["start"] == start
    assert_continues(run, reference, start, job.ranks)
    assert_no_false_alarm(run)
    assert "is verified" in run.output
    assert CAVEAT not in run.output, run.output
    return reference


def assert_stored_whole(dirpath, reference, dtype=torch.float32, model=Sharded):
    """The unwrapped module loads the newest checkpoint, and then has the weights that the strategy gathered."""
    module = model()
    module.load_state_dict(load_checkpoint(dirpath / JOB)["state_dict"])
    weights = module.named_parameters(remove_duplicate=False)
    assert {name: digest(each.to(dtype)) for name, each in weights} == reference["whole"]
