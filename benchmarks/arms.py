"""The state that is saved, and the ways of saving it that are compared."""

import os
from pathlib import Path

import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils._pytree import tree_leaves

from benchmarks.dcp import Dcp
from lightning_preempt import ShardedCheckpointIO

OURS, COPY = "lightning-preempt", "bare copy"


def gpt2(layers=12, width=768, vocabulary=50257):
    """GPT-2's weights with Adam's state: 1.49 GB by default."""
    block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block += [(shape[1],) for shape in block] + [(width,)] * 4
    shapes = [(vocabulary, width), (1024, width), *block * layers, (width,), (width,)]
    return {
        "state_dict": {f"p{index}": torch.rand(shape) for index, shape in enumerate(shapes)},
        "optimizer": {
            f"p{index}": {"step": torch.ones(()), "exp_avg": torch.rand(shape), "exp_avg_sq": torch.rand(shape)}
            for index, shape in enumerate(shapes)
        },
    }


def small_gpt2():
    """0.26 GB."""
    return gpt2(layers=4, width=512, vocabulary=16384)


def size(state):
    return sum(tensor.nbytes for tensor in tree_leaves(state))


def change(state):
    """As a training step would, so that no shard can be spared its upload."""
    for tensor in tree_leaves(state):
        tensor.add_(1)


def flush(path, *, forget=False):
    """Syncs what lies at a local path, and with `forget` drops it from the page cache."""
    for file in [Path(path), *Path(path).rglob("*")] if "://" not in path else []:
        if file.is_file():
            with open(file) as opened:
                os.fsync(opened.fileno())
                if forget:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Arm:
    """`save` returns when training could go on, and `wait` when the checkpoint is written."""

    def __init__(self, io):
        self.io = io

    def save(self, state, path):
        self.io.save_checkpoint(state, path)

    def wait(self):
        getattr(self.io, "wait", self.io.teardown)()

    def load(self, state, path):
        return self.io.load_checkpoint(path)


class BareCopy:
    buffers = load = None

    def save(self, state, path):
        self.buffers = self.buffers or [torch.empty(each.shape, pin_memory=each.is_cuda) for each in tree_leaves(state)]
        for buffer, tensor in zip(self.buffers, tree_leaves(state), strict=True):
            buffer.copy_(tensor)

    def wait(self):
        pass


ARMS = {
    COPY: BareCopy,
    OURS: lambda: Arm(ShardedCheckpointIO()),
    "Lightning default": lambda: Arm(TorchCheckpointIO()),
    "Lightning AsyncCheckpointIO": lambda: Arm(AsyncCheckpointIO(TorchCheckpointIO())),
    "DCP async_save": Dcp,
}
