"""A loop in plain PyTorch that survives preemption: python loop.py DIRPATH, alone or under torchrun."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_preempt import PreemptLoop


def main(dirpath: str) -> None:
    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    data = TensorDataset(points, (points.norm(dim=1) > 1).long())
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler(data, ranks, rank)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": 0.0}
    with PreemptLoop(dirpath, state) as loop:
        for epoch in loop.epochs(1, 31):
            sampler.set_epoch(epoch)
            state["loss"] = 0.0
            for _, (inputs, labels) in loop.enumerate(loader):
                loss = nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                state["loss"] += loss.item() / len(loader)
            scheduler.step()
            if rank == 0:
                print(f"Epoch {epoch}: loss {state['loss']:.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
