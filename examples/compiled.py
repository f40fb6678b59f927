"""TORCHINDUCTOR_CACHE_DIR=$PWD/compile-cache python compiled.py s3://my-bucket/runs

Trains a compiled model, and keeps the compiler's cache across attempts.
"""

import os
import sys

import lightning as L
import torch

from lightning_preempt import PreemptCheckpoint


class Encoder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.model = torch.compile(torch.nn.TransformerEncoder(layer, 2))

    def training_step(self, batch):
        return (self.model(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main(dirpath: str) -> None:
    L.seed_everything(0)
    data = torch.utils.data.DataLoader(torch.randn(64, 16, 64), 8, shuffle=True)
    callback = PreemptCheckpoint(dirpath, sync_dirs=[os.environ["TORCHINDUCTOR_CACHE_DIR"]])
    L.Trainer(max_epochs=3, callbacks=[callback], enable_checkpointing=False, logger=False).fit(Encoder(), data)


if __name__ == "__main__":
    main(*sys.argv[1:])
