"""A small training script whose every part can be swapped, and which records all that it sees."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning as L
import numpy as np
import torch
import xxhash
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_preempt import PreemptCheckpoint, list_checkpoints
from tests.support.internals import settle
from tests.support.processes import Launch, kill_job, note

JOB = "job"


class Samples(Dataset):
    def __init__(self, size=16, noisy=False):
        self.features = torch.randn(size, 5, generator=torch.Generator().manual_seed(size))
        self.noisy = noisy

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        noise = torch.randn(5) + np.random.rand() + random.random() if self.noisy else 0
        return self.features[index] + 0.1 * noise


def loader(size=16, noisy=False, **options):
    if not {"sampler", "batch_sampler"} & options.keys():
        options.setdefault("shuffle", True)
    if "batch_sampler" not in options:
        options.setdefault("batch_size", 4)
    return DataLoader(Samples(size, noisy), **options)


class Model(L.LightningModule):
    """Dropout, batch norm, Adam and a schedule: whatever state is lost, the result changes."""

    def __init__(self, width=8):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(width, 1))

    def loss(self, batch):
        if isinstance(batch, dict):
            batch = torch.cat([part for part in batch.values() if part is not None])
        return (self.head(self.backbone(batch[:, :4])) - batch[:, 4:]).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=4, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), batch_size=4)

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def digest(value):
    if isinstance(value, dict):
        return digest(list(value.values()))
    if isinstance(value, list | tuple):
        return xxhash.xxh64_hexdigest(" ".join(map(digest, value)).encode())
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        return xxhash.xxh64_hexdigest(value.detach().cpu().double().contiguous().numpy().tobytes())
    return repr(value)


class Recorder(L.Callback):
    def metrics(self, trainer):
        return {name: float(value) for name, value in trainer.callback_metrics.items()}

    def on_train_start(self, trainer, module):
        note("start", trainer.global_step)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        rates = [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        seen = [trainer.global_step, digest(batch), digest(outputs), rates, self.metrics(trainer)]
        note(f"batch {trainer.current_epoch}.{batch_idx}", seen)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            note(f"validation {trainer.fit_loop.total_batch_idx}", self.metrics(trainer))

    def on_train_epoch_end(self, trainer, module):
        note(f"epoch {trainer.current_epoch}", self.metrics(trainer))


class At(L.Callback):
    """Calls `action(trainer)` once, in `hook`, at or after `step`, on one rank."""

    def __init__(self, step, action, hook="on_train_batch_end", rank=0):
        done = False  # As an attribute, a resume would bring it back.

        def act(trainer, *_, **__):
            nonlocal done
            is_time = trainer.global_step >= step and not trainer.sanity_checking and not done
            if is_time and rank in (None, trainer.global_rank):
                done = True
                action(trainer)

        setattr(self, hook, act)


def kill_at(step, hook="on_train_batch_end"):
    return At(step, lambda trainer: (settle(trainer), kill_job()), hook)


@dataclass
class Script:
    model: Callable = Model
    train: Callable | None = loader
    val: Callable | None = lambda: loader(8, shuffle=False)
    datamodule: Callable | None = None
    callbacks: Callable = list
    trainer: dict | Callable = field(default_factory=dict)
    ranks: int = 1
    seed: int | None = 3

    def make_trainer(self, *callbacks, **changes):
        settings = {
            "max_epochs": 3,
            "accelerator": "cpu",
            "devices": self.ranks,
            "strategy": "ddp" if self.ranks > 1 else "auto",
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            **(self.trainer() if callable(self.trainer) else self.trainer),
            **changes,
        }
        return L.Trainer(callbacks=[Recorder(), *self.callbacks(), *callbacks], **settings)

    def data(self):
        if self.datamodule:
            return {"datamodule": self.datamodule()}
        return {"train_dataloaders": self.train(), "val_dataloaders": self.val and self.val()}

    def main(self, dirpath=None, *callbacks, ckpt_path=None, **options):
        if self.seed is None:
            os.environ.pop("PL_GLOBAL_SEED", None)
            torch.seed()
        else:
            L.seed_everything(self.seed, workers=True, verbose=False)
        if dirpath:
            cadence = {} if "train_time_interval" in options else {"every_n_train_steps": 1}
            callbacks = [*callbacks, PreemptCheckpoint(dirpath, **{"job_id": JOB, **cadence, **options})]
        trainer, model = self.make_trainer(*callbacks), self.model()
        trainer.fit(model, **self.data(), ckpt_path=ckpt_path)
        note("result", [trainer.global_step, trainer.current_epoch, digest(model.state_dict())])

    def launch(self, dirpath=None, *callbacks, before=lambda: None, **options):
        """Without a `dirpath`, there is no PreemptCheckpoint."""
        return Launch(lambda: (before(), self.main(dirpath, *callbacks, **options)), self.ranks)

    def result(self):
        return self.launch().ok()["result"]


def steps(dirpath, job=JOB, storage_options=None):
    return [found.step for found in list_checkpoints(f"{dirpath}/{job}", storage_options=storage_options)]
