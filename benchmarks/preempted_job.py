"""python -m benchmarks.preempted_job ARM URL STEPS_BETWEEN_SAVES: one attempt of the job that `preemption` times."""

import json
import os
import sys
import time

import fsspec
import lightning as L
import torch
import xxhash
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

STEPS, STEP_SECONDS = 400, 0.1


def report(event, value=None):
    os.write(1, f"{json.dumps([event, time.time(), value])}\n".encode())


class Model(L.LightningModule):
    """50 MB with Adam. A step is real arithmetic, and then a wait for the imagined accelerator."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.1), *(torch.nn.Linear(1024, 1024) for _ in range(4)))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(0, 1, 256 * 1024).view(256, -1), 2, shuffle=True)

    def training_step(self, batch):
        time.sleep(STEP_SECONDS * 0.7)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4, fused=True)

    def on_train_batch_start(self, *_):
        report("step begins", self.global_step)


def main(arm, url, every):
    L.seed_everything(0, verbose=False)
    torch.set_num_threads(1)
    callbacks, ckpt_path = [], None
    if arm == "lightning-preempt":
        from lightning_preempt import PreemptCheckpoint

        callbacks = [PreemptCheckpoint(url, job_id=1, every_n_train_steps=every)]
    elif arm != "undisturbed":
        # It writes one file a save, and also saves on SIGTERM.
        settings = {"save_top_k": 1, "enable_version_counter": False, "save_on_exception": True}
        callbacks = [ModelCheckpoint(url, "last", every_n_train_steps=every, **settings)]
        # In a bucket, ckpt_path="last" finds nothing and starts over, so the peers are given what it should find.
        ckpt_path = last if fsspec.filesystem("s3").exists(last := f"{url}/last.ckpt") else None
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        callbacks=callbacks,
        plugins=[AsyncCheckpointIO()] if arm == "AsyncCheckpointIO" else None,
        logger=False,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model()
    report("fit begins")
    trainer.fit(model, ckpt_path=ckpt_path)
    report("finished", xxhash.xxh64_hexdigest(b"".join(each.detach().numpy().tobytes() for each in model.parameters())))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
