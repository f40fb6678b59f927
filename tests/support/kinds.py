"""Pieces of the scripts that people write."""

import random
from collections import namedtuple
from types import SimpleNamespace

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from tests.support.training import Model, Samples, loader


def scheduled(make, **settings):
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
            return [optimizer], [{"scheduler": make(optimizer, self.trainer), **settings}]

    return Scheduled


schedulers = torch.optim.lr_scheduler
ByEpoch = scheduled(lambda optimizer, _: schedulers.MultiStepLR(optimizer, [1, 2], 0.5), interval="epoch")
Plateau = scheduled(lambda o, _: schedulers.ReduceLROnPlateau(o, patience=0, threshold=0.9), monitor="val_loss")
OneCycle = scheduled(lambda o, t: schedulers.OneCycleLR(o, 0.1, t.estimated_stepping_batches), interval="step")


class Manual(Model):
    """The head steps at every batch. The backbone gathers its own gradients over three, across epochs too."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        backbone, head = self.optimizers()
        loss = self.loss(batch)
        self.manual_backward(loss)
        head.step()
        head.zero_grad()
        if self.trainer.fit_loop.total_batch_idx % 3 == 2:
            backbone.step()
            backbone.zero_grad()
            self.lr_schedulers().step()
        return {"loss": loss.detach()}

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.02) for part in (self.backbone, self.head)]
        return optimizers, [schedulers.ExponentialLR(optimizers[0], 0.5)]


class WithMetrics(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.errors = torchmetrics.MetricCollection(
            {"mse": torchmetrics.MeanSquaredError(), "rmse": torchmetrics.MeanSquaredError(squared=False)}
        )

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean(loss.detach())
        self.all.update(loss.detach())
        self.errors.update(batch[:, 0], batch[:, 1])
        self.log("mean", self.mean, on_step=True, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("total", loss, on_step=False, on_epoch=True, reduce_fx=sum, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.log_dict({"spread": self.all.compute().std(), **self.errors.compute()})
        self.errors.reset()


class EpochHooks(Model):
    """At each epoch's start it makes an attribute, and changes three kinds of saved state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("epochs_begun", torch.zeros(()))
        self.history = []

    def on_train_start(self):
        self.offset = torch.rand(())

    def on_train_epoch_start(self):
        self.scale = self.offset + self.current_epoch + torch.rand(())
        self.epochs_begun += 1
        self.history.append(random.random())
        self.optimizers().param_groups[0]["lr"] *= 0.5

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.scale * sum(self.history)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]


class Unfreezes(Model):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False).eval()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.requires_grad_(True).train()
            self.optimizers().optimizer.add_param_group({"params": self.backbone.parameters(), "lr": 0.005})

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.02)


class HeadOnly(Model):
    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.02)


class Deep(Model):
    """Enough layers that DDP's regrouping moves gradients between positions."""

    def __init__(self):
        super().__init__(width=33)
        self.backbone.extend([torch.nn.Linear(33, 33) for _ in range(3)])


class Ema(L.Callback):
    def setup(self, trainer, module, stage):
        self.average = [parameter.detach().clone() for parameter in module.parameters()]

    def on_train_batch_end(self, trainer, module, *_):
        for average, parameter in zip(self.average, module.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.3)

    def swap(self, trainer, module):
        for average, parameter in zip(self.average, module.parameters(), strict=True):
            held = parameter.detach().clone()
            parameter.data.copy_(average)
            average.copy_(held)

    on_validation_start = on_validation_end = swap

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class CountsItsOwnEpochs(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 16

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(16))


class LazyBatches(Sampler):
    """Draws each batch only when asked, from its own generator or from torch's."""

    def __init__(self, generator=None):
        self.rng = generator

    def __len__(self):
        return 6

    def __iter__(self):
        for _ in range(len(self)):
            yield self.rng.choice(16, 4).tolist() if self.rng else torch.randint(16, (4,)).tolist()


class OwnNoise(Samples):
    def __init__(self):
        super().__init__()
        self.augment = SimpleNamespace(rng=np.random.default_rng(5))

    def __getitem__(self, index):
        return super().__getitem__(index) + self.augment.rng.random()


Key = namedtuple("Key", "index")


class ByKey(Samples):
    def __getitem__(self, key):
        return super().__getitem__(key.index)


class AsksForLength(L.Callback):
    def setup(self, trainer, module, stage):
        assert trainer.estimated_stepping_batches == 12


def share_of_worker(indices):
    worker = get_worker_info()
    return indices[worker.id :: worker.num_workers] if worker else indices


class Stream(IterableDataset):
    """Shuffles at once, and adds noise as it goes."""

    def __init__(self, size=16):
        self.samples = Samples(size)

    def __iter__(self):
        order = share_of_worker(torch.randperm(len(self.samples)).tolist())
        return (self.samples[index] + random.random() for index in order)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


class ResumableStream(IterableDataset):
    def __init__(self):
        self.samples, self.position = Samples(noisy=True), 0

    def __iter__(self):
        order = share_of_worker(list(range(16)))
        while self.position < len(order):
            self.position += 1
            yield self.samples[order[self.position - 1]]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnLoader:
    """No DataLoader, but it can save its place. It resets only when the next pass begins."""

    def __init__(self):
        self.features, self.index, self.passes, self.loaded = Samples().features, 0, 0, False

    def __len__(self):
        return 4

    def __iter__(self):
        if not self.loaded:
            self.index, self.passes = 0, self.passes + 1
        self.loaded = False
        while self.index < 4:
            self.index += 1
            yield self.features[4 * self.index - 4 : 4 * self.index] * self.passes

    def state_dict(self):
        return {"index": self.index, "passes": self.passes}

    def load_state_dict(self, state):
        self.index, self.passes, self.loaded = state["index"], state["passes"], state["passes"] > 0


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield 2 * batch


class Curriculum(L.LightningDataModule):
    """Each loader that it makes depends on the epoch, on its own state and on a random draw."""

    def __init__(self):
        super().__init__()
        self.made = 0

    def train_dataloader(self):
        self.made += 1
        data = loader(12 + 4 * self.made)
        data.dataset.features += self.trainer.current_epoch + torch.rand(())
        return data

    def val_dataloader(self):
        data = loader(8, shuffle=False)
        data.dataset.features += torch.rand(())
        return data

    def state_dict(self):
        return {"made": self.made}

    def load_state_dict(self, state):
        self.made = state["made"]


class HoldsPosition(L.LightningDataModule):
    """Saves its stream's position by itself."""

    def __init__(self):
        super().__init__()
        self.stream = ResumableStream()
        self.stream.samples.noisy = False

    def train_dataloader(self):
        return DataLoader(self.stream, batch_size=4)

    def val_dataloader(self):
        return loader(8, shuffle=False)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class HoldsStatefulLoader(L.LightningDataModule):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def train_dataloader(self):
        return self.data

    def val_dataloader(self):
        return loader(8, shuffle=False)

    def state_dict(self):
        return self.data.state_dict()

    def load_state_dict(self, state):
        self.data.load_state_dict(state)
