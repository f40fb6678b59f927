"""A user's script, for tests that launch it as a command. The environment says what it should do."""

import json
import os
import signal
import sys
import time

from lightning_preempt import PreemptCheckpoint, ShardedCheckpointIO, list_checkpoints  # isort: skip

import importlib

import torch
from torch.utils.data import DataLoader

from tests.support.internals import has_had_notice, set_limits

PACKAGE = os.environ.get("PACKAGE", "lightning.pytorch")
pl = importlib.import_module(PACKAGE)


def report(**values):
    os.write(1, f"\nREPORT {json.dumps(values)}\n".encode())


class Model(pl.LightningModule):
    def __init__(self, width: int = 8):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            report(rate=self.trainer.optimizers[0].param_groups[0]["lr"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return DataLoader(torch.arange(96.0).view(32, 3) / 96, batch_size=8 // self.trainer.world_size, shuffle=True)

    def on_train_start(self):
        if self.global_rank == 0:
            report(start=self.global_step)
        set_limits(SLOW_STEP_SECONDS=0.0)  # So that all ranks stop at the very step at which one is signalled.
        self.is_first_attempt = self.global_step == 0

    def on_train_batch_end(self, *_):
        if self.global_step == 6 and self.is_first_attempt and self.global_rank == self.trainer.world_size - 1:
            self.meet_fate(os.environ.get("FATE"))

    def on_train_end(self):
        if self.global_rank == 0:
            report(weights=[parameter.tolist() for parameter in self.parameters()])

    def meet_fate(self, fate):
        if fate in ("kill", "kill all"):
            job_url = next(each.job_url for each in self.trainer.callbacks if isinstance(each, PreemptCheckpoint))
            while [found.step for found in list_checkpoints(job_url)[:1]] != [5]:
                time.sleep(0.01)
            os.kill(0 if fate == "kill all" else os.getpid(), signal.SIGKILL)
        elif fate == "term":
            os.kill(os.getpid(), signal.SIGTERM)
        elif fate in ("term parent", "await signal"):
            if fate == "term parent":
                os.kill(os.getppid(), signal.SIGTERM)
            report(waiting=True)
            while not has_had_notice(self.trainer):
                time.sleep(0.01)


class Hello(pl.Callback):
    def on_fit_start(self, trainer, module):
        report(hello=True)


def main():
    torch.set_num_threads(1)
    if sys.argv[1] == "fit":
        importlib.import_module(f"{PACKAGE}.cli").LightningCLI(Model)
        return
    settings = json.loads(sys.argv[1])
    pl.seed_everything(0)
    dirpath = settings.pop("dirpath", None)
    plugins = [ShardedCheckpointIO()] if settings.pop("plugin", False) else None
    callbacks = [PreemptCheckpoint(dirpath, every_n_train_steps=5)] if dirpath else []
    model = Model()
    pl.Trainer(max_epochs=3, accelerator="cpu", barebones=True, callbacks=callbacks, plugins=plugins, **settings).fit(
        model
    )
    report(after_fit=[parameter.tolist() for parameter in model.parameters()])


if __name__ == "__main__":
    main()
