"""python -m benchmarks.preempted_job ARM URL LAYERS STEPS EVERY: one attempt of the job that `preemption` times."""

import json
import os
import signal
import sys
import time

import fsspec
import lightning as L
import torch
import xxhash
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

WAIT_SECONDS = 0.07


def report(event, value=None):
    os.write(1, f"{json.dumps([event, time.time(), value])}\n".encode())


class Model(L.LightningModule):
    """12.6 MB a layer with Adam. A step is real arithmetic, and then a wait for the imagined accelerator."""

    steps_before = 0  # That the Trainer does not know of.

    def __init__(self, layers):
        super().__init__()
        self.dropout = torch.nn.Dropout(0.1)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(1024, 1024) for _ in range(layers))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(0, 1, 256 * 1024).view(256, -1), 2, shuffle=True)

    def training_step(self, batch):
        time.sleep(WAIT_SECONDS)
        return sum(layer(self.dropout(batch)).square().mean() for layer in self.layers)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4, fused=True)

    def on_train_batch_start(self, *_):
        report("step begins", self.steps_before + self.global_step)


class DcpCheckpoint(L.Callback):
    """Saves with `async_save` on a cadence and on SIGTERM, and resumes from the newest that has its metadata."""

    def __init__(self, url, steps, every):
        from benchmarks.dcp import Dcp  # Each arm pays for its own imports.

        self.url, self.steps, self.every = url, steps, every
        self.dcp, self.is_saving, self.is_preempted = Dcp(), False, False

    def state(self, trainer):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(trainer.lightning_module, trainer.optimizers)
        return {"model": model, "optimizer": optimizer}

    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_preempted", True))
        saved = [int(path.split("/")[-2]) for path in fsspec.filesystem("s3").glob(f"{self.url}/*/.metadata")]
        if saved:
            module.steps_before = max(saved)
            self.dcp.load_into(self.state(trainer), f"{self.url}/{module.steps_before}")

    def on_train_batch_end(self, trainer, module, *_):
        step = module.steps_before + trainer.global_step
        if self.is_preempted or step % self.every == 0:
            if self.is_saving:
                self.dcp.wait()
            self.dcp.save(self.state(trainer), f"{self.url}/{step}")
            self.is_saving = True
        if self.is_preempted:
            self.dcp.wait()
            sys.exit(143)
        if step == self.steps:
            self.dcp.wait()
            trainer.should_stop = True


def main(arm, url, layers, steps, every):
    L.seed_everything(0, verbose=False)
    torch.set_num_threads(1)
    callbacks, ckpt_path = [], None
    if arm == "lightning-preempt":
        from lightning_preempt import PreemptCheckpoint

        callbacks = [PreemptCheckpoint(url, job_id=1, every_n_train_steps=every)]
    elif arm == "DCP":
        callbacks = [DcpCheckpoint(url, steps, every)]
    elif arm != "undisturbed":
        # It writes one file a save, and also saves on SIGTERM.
        settings = {"save_top_k": 1, "enable_version_counter": False, "save_on_exception": True}
        callbacks = [ModelCheckpoint(url, "last", every_n_train_steps=every, **settings)]
        # In a bucket, ckpt_path="last" finds nothing and starts over, so the peers are given what it should find.
        ckpt_path = last if fsspec.filesystem("s3").exists(last := f"{url}/last.ckpt") else None
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=callbacks,
        plugins=[AsyncCheckpointIO()] if arm == "AsyncCheckpointIO" else None,
        logger=False,
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Model(layers)
    report("fit begins")
    trainer.fit(model, ckpt_path=ckpt_path)
    report("finished", xxhash.xxh64_hexdigest(b"".join(each.detach().numpy().tobytes() for each in model.parameters())))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
