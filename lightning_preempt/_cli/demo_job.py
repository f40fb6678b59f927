"""The demo's training script: a classifier for three interleaved spirals.

Rank 0 reports each step on stdout and waits for a line on stdin, so that the demo can kill it at a chosen step.
"""

import hashlib
import logging
import sys
import warnings
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_preempt import PreemptCheckpoint

POINTS = 2048
ARMS = 3
BATCH_SIZE = 32


def spirals() -> TensorDataset:
    arm = torch.arange(POINTS) % ARMS
    radius = torch.rand(POINTS)
    angle = 2 * torch.pi * (arm / ARMS + radius) + 0.2 * torch.randn(POINTS)
    return TensorDataset(3 * torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


class Classifier(pl.LightningModule):
    """Has dropout, batch norm and Adam, so that any lost state shows."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Linear(2, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(128, ARMS))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.002)

    def on_train_batch_end(self, outputs: Any, batch: object, batch_idx: int) -> None:
        if self.global_rank == 0:
            print("step", self.global_step, float(outputs["loss"]), flush=True)
            if not sys.stdin.readline():
                raise SystemExit("The demo has gone.")


def train(devices: int, steps: int, every: int, dirpath: str = "", job_id: str = "") -> None:
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    pl.seed_everything(0)
    model = Classifier()
    trainer = pl.Trainer(
        callbacks=[PreemptCheckpoint(dirpath, job_id=job_id, every_n_train_steps=every, notices="off")]
        if dirpath
        else [],
        max_steps=steps,
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        plugins=[LightningEnvironment()],
        barebones=True,
    )
    trainer.fit(model, DataLoader(spirals(), batch_size=max(2, BATCH_SIZE // devices), shuffle=True, drop_last=True))
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print("weights", hashlib.sha256(weights).hexdigest(), flush=True)


if __name__ == "__main__":
    train(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
