"""Things that other people's scripts and libraries do, none of which tells us about its state."""

import collections
import copy
import itertools
import os
import random

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests.support.kinds import schedulers, share_of_worker
from tests.support.training import Model, Samples, loader


class Unsaved(Model):
    """Saves neither its counters, nor a submodule's temperature, nor its centre, nor its replay buffer."""

    def __init__(self):
        super().__init__()
        self.steps, self.head.temperature, self.memory, self.is_first = 0, 2.0, collections.deque(maxlen=3), False
        self.register_buffer("centre", torch.zeros(5), persistent=False)

    def on_train_start(self):
        self.pid = os.getpid()

    def on_train_epoch_start(self):
        self.is_first, self.teacher = True, [copy.deepcopy(self.head)]
        if self.current_epoch == 1:
            self.head[0].p = 0.5

    def training_step(self, batch, batch_idx):
        assert self.pid == os.getpid()
        self.steps += 1 + self.is_first
        self.is_first, self.head.temperature = False, self.head.temperature * 0.9
        self.centre.lerp_(batch.mean(0), 0.1)
        self.memory.append(batch - self.centre)
        pull = (self.head[1].weight - self.teacher[0][1].weight.detach()).square().sum()
        return self.loss(random.choice(self.memory)) * self.steps / self.head.temperature + pull


class CastsItself(Model):
    def on_train_start(self):
        self.to(torch.bfloat16)

    def loss(self, batch):
        return super().loss(batch.bfloat16())


class ClipsLater(Model):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.gradient_clip_val = 0.01


class Experience(IterableDataset):
    def __init__(self, memory):
        self.memory = memory

    def __iter__(self):
        yield from random.sample(self.memory, 12)


class Agent(Model):
    """As in reinforcement learning, each step adds to the buffer that the stream draws from."""

    def __init__(self):
        super().__init__()
        self.memory = collections.deque(Samples().features, maxlen=20)

    def train_dataloader(self):
        return DataLoader(Experience(self.memory), 4)

    def training_step(self, batch, batch_idx):
        self.memory.append(torch.randn(5))
        return self.loss(batch)


class Staged(Model):
    """Sets its optimizers up again, at an epoch's start and in mid-epoch."""

    stage = 0

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.next_stage()

    def on_train_batch_end(self, *_):
        if self.global_step == 10:
            self.next_stage()

    def next_stage(self):
        self.stage += 1
        self.trainer.strategy.setup_optimizers(self.trainer)

    def configure_optimizers(self):
        if self.stage == 0:
            return super().configure_optimizers()
        optimizer = torch.optim.SGD(
            self.head.parameters() if self.stage == 1 else self.parameters(), 0.05, momentum=0.9
        )
        return [optimizer], [
            {"scheduler": schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)), "interval": "step"}
        ]


class SwapsOptimizer(Model):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.RMSprop(self.parameters(), lr=0.01)]


class Grows(Model):
    """Adds a layer at an epoch's start, replaces one in mid-epoch, and lengthens a buffer at every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("losses", torch.zeros(0))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.extend([nn.Linear(8, 8), nn.GELU()])
            self.trainer.optimizers[0].add_param_group({"params": self.backbone[3].parameters()})

    def on_train_batch_end(self, outputs, *_):
        self.losses = torch.cat([self.losses, outputs["loss"].reshape(1)])
        if self.global_step == 6:
            self.head[1] = nn.Linear(8, 1, bias=False)
            self.trainer.optimizers[0].add_param_group({"params": self.head[1].parameters(), "lr": 0.1})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Modal(torch.optim.SGD):
    """Like a schedule-free optimizer, it has other weights for evaluation. It keeps fp64 state, and a counter."""

    count = 0

    def train(self, mode=True):
        if self.param_groups[0].get("training", True) != mode:
            self.param_groups[0]["training"] = mode
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(1 / 0.9 if mode else 0.9)

    def step(self, closure):
        assert self.param_groups[0].get("training", True)
        closure()
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().double())
            parameter.data.lerp_(master.sub_(parameter.grad, alpha=0.03 / self.count).float(), 0.5)


class DisturbsWhenSaved(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["token"] = torch.rand(()).item(), random.random()
        self.eval().trainer.optimizers[0].train(False)
        checkpoint["state_dict"] = {name: value.half() for name, value in checkpoint["state_dict"].items()}

    def configure_optimizers(self):
        return Modal(self.parameters(), lr=0.01)


class ByStep(Model):
    def train_dataloader(self):
        data = loader()
        data.dataset.features *= 1 + self.global_step / 10 + getattr(self, "last_loss", 0)
        return data

    def on_train_batch_end(self, outputs, *_):
        self.last_loss = outputs["loss"].item()


class EditsTheData(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.train_dataloader.dataset.noisy = True

    def on_train_epoch_start(self, trainer, module):
        dataset = trainer.train_dataloader.dataset
        random.shuffle(dataset.features)
        if trainer.current_epoch == 1:
            dataset.noisy = False


class Listed(Samples):
    def __init__(self):
        super().__init__()
        self.features = list(self.features)


class CountsPasses:
    passes = 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(16), 16))


class SeedsAtFirstUse:
    """As transformers' collators do, in each process."""

    def __init__(self):
        self.sources, self.owner_pid = {}, None

    def __call__(self, samples):
        if self.owner_pid != os.getpid():
            self.sources["scale"], self.owner_pid = random.Random(1), os.getpid()
        return default_collate(samples) * self.sources["scale"].uniform(0.5, 2)


class Reshuffles:
    def __init__(self):
        self.times = -1

    def __call__(self, indices):
        self.times += 1
        return random.Random(self.times).sample(indices, len(indices))


class Pipeline(IterableDataset):
    """As in WebDataset, a stage deep within counts the passes."""

    def __init__(self):
        self.samples, self.stages = Samples(), [share_of_worker, Reshuffles()]

    def __iter__(self):
        order = list(range(16))
        for stage in self.stages:
            order = stage(order)
        yield from (self.samples[index] for index in order)


class Buffered(IterableDataset):
    """As in `datasets`, its state leaves out what lies in the shuffle buffer."""

    def __init__(self):
        self.samples, self.read, self.start = Samples(24), 0, 0

    def __iter__(self):
        order, buffer, chance = share_of_worker(list(range(24))), [], random.Random(0)
        start, self.start = self.start, 0
        for self.read in range(start + 1, len(order) + 1):
            buffer.append(order[self.read - 1])
            if len(buffer) == 6:
                yield self.samples[buffer.pop(chance.randrange(6))]
        yield from (self.samples[index] for index in buffer)

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = state["read"]


class FailsOnItsOwnState(Buffered):
    def __iter__(self):
        if self.start and self.start < 24:
            raise IndexError
        return super().__iter__()


class Endless:
    """As in GluonTS, each epoch is the next slice of one generator."""

    def __init__(self, lazily=False):
        self.batches = None if lazily else self.generate(Samples().features)

    def generate(self, features):
        for start in itertools.cycle(range(11)):
            yield features[start : start + 4] + np.random.rand()

    def __iter__(self):
        self.batches = self.batches or self.generate(Samples().features)
        yield from itertools.islice(self.batches, 3)


class RemakesItsIterator(Endless):
    def __iter__(self):
        self.batches = None
        return super().__iter__()


class Rows(IterableDataset):
    def __init__(self):
        self.samples, self.skip, self.epoch = Samples(), 0, 0

    def __iter__(self):
        return (self.samples[index] for index in random.Random(self.epoch).sample(range(16), 16)[self.skip :])


class LazyLoader(DataLoader):
    """As in LitData, it starts at the first batch, and stays in its resuming mode until a pass runs out."""

    is_resuming, given = False, 0

    def __len__(self):
        return 4

    def __iter__(self):
        if not self.is_resuming:
            self.given, self.dataset.skip = 0, 0
            self.dataset.epoch += 1
        for batch in super().__iter__():
            self.given += 1
            yield batch
        self.is_resuming = False

    def state_dict(self):
        return {"given": self.given, "epoch": self.dataset.epoch}

    def load_state_dict(self, state):
        self.given, self.dataset.epoch = state["given"], state["epoch"]
        self.dataset.skip, self.is_resuming = 4 * self.given, 0 < self.given < 4


class StepsItsOwnScheduler(Model):
    """And scales its own loss, with an optimizer beside the Trainer's."""

    def __init__(self):
        super().__init__()
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.scaler.scale(loss := self.loss(batch)))
        self.scaler.step(self.optimizers())
        self.scaler.step(self.beside)
        self.scaler.update()
        self.warmup.step()
        return loss * self.scaler.get_scale()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), lr=0.02)
        self.beside = torch.optim.Adam(self.backbone.parameters(), lr=0.01)
        self.warmup = schedulers.LinearLR(optimizer, 0.1, total_iters=10)
        return optimizer


class LazyHead(Model):
    def __init__(self):
        super().__init__()
        self.late = nn.LazyLinear(1)

    def loss(self, batch):
        return super().loss(batch) + (self.late(batch).square().mean() if self.global_step >= 6 else 0)


class Widening:
    """Batches that a callback makes larger within an epoch."""

    size = 2

    def __iter__(self):
        order = torch.randperm(16).tolist()
        while len(order) > 1:
            batch, order = order[: self.size], order[self.size :]
            yield batch


class Widens(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.train_dataloader.batch_sampler.size = 2 + trainer.global_step // 2


class Calls(IterableDataset):
    def __init__(self, produce):
        self.produce = produce

    def __iter__(self):
        return self.produce()


class SeedsFromTheStep(Model):
    def collect(self):
        yield from Samples().features[random.Random(self.global_step).sample(range(16), 16)]

    def train_dataloader(self):
        return DataLoader(Calls(self.collect), 4)


class Image(torch.Tensor):
    pass


class KeepsAnImage(Model):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(5).as_subclass(Image)

    def training_step(self, batch, batch_idx):
        assert type(self.mean) is Image
        self.mean.lerp_(batch.mean(0), 0.5)
        return self.loss(batch - self.mean.as_subclass(torch.Tensor))


class FindsItsBatchSize(Model):
    batch_size = 2

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)


class Quantized(Model):
    """Its observers size their buffers at first use."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 1), quantization.DeQuantStub())
        self.head.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        quantization.prepare_qat(self.head, inplace=True)


class KeepsExtremes(Model):
    """The metric has those in plain attributes."""

    def __init__(self):
        super().__init__()
        self.extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())

    def training_step(self, batch, batch_idx):
        self.extremes.update(batch.sum())
        found = self.extremes.compute()
        return self.loss(batch) * (1 + found["max"] - found["min"])
