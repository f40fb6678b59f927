"""Loops of many styles. Each takes a `run`, which stands for the loop or its absence, and notes what it sees."""

import itertools
import os
import signal
from collections import deque
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import click
import lightning as L
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from tqdm import tqdm

from lightning_preempt import PreemptLoop
from tests.support.processes import Launch, kill_job, note
from tests.support.training import JOB, Samples, digest, loader


class Unprotected:
    """What the script did before it had the loop."""

    def __init__(self, max_steps=None):
        self.max_steps, self.step = max_steps or 1e9, 0

    def epochs(self, *bounds):
        return itertools.takewhile(lambda _: self.step < self.max_steps, range(*bounds))

    def enumerate(self, batches, start=0):
        batches = enumerate(batches, start)
        while (self.step < self.max_steps or not torch.is_grad_enabled()) and (pair := next(batches, None)):
            yield pair


class Run:
    def __init__(self, store=None, dies_at=None, by=signal.SIGKILL, **options):
        self.store, self.dies_at, self.by, self.options = store, dies_at, by, options

    def protect(self, state, **options):
        options = {**options, **self.options}
        self.plain = Unprotected(options.get("max_steps"))
        if not self.store:
            return nullcontext(self.plain)
        defaults = {"job_id": JOB, "every_n_train_steps": 1, "exclude_state": ["run"]}  # It counts its own steps.
        self.loop = PreemptLoop(self.store, state, **{**defaults, **options})
        return self.loop

    def stepped(self, *seen):
        self.plain.step += 1
        step = self.loop.step if self.store else self.plain.step
        note(f"step {step}", digest(seen))
        if step == self.dies_at and (self.by == signal.SIGKILL or os.environ.get("LOCAL_RANK", "0") == "0"):
            self.die()

    def die(self):
        if self.by == signal.SIGKILL:
            session = self.loop._course.session
            session.manager.wait()
            session.attempt.check.wait()
            if dist.is_initialized():
                dist.barrier()
            kill_job()
        os.kill(os.getpid(), self.by)


def launch(script, ranks=1, *arguments, **options):
    def main():
        L.seed_everything(3, verbose=False)
        note("result", digest(script(Run(*arguments, **options))))

    return Launch(main, ranks)


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))


def loss_of(model, batch):
    return (model(batch[:, :4]) - batch[:, 4:]).square().mean()


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        total = sum(float(loss_of(model, batch)) for batch in batches)
    model.train()
    return total


def tutorial(
    run, make_loader=lambda: loader(16, noisy=True), rate=0.02, epochs=3, optimizer=torch.optim.Adam, gamma=0.8
):
    """It clears the gradients before the backward pass, counts from 1, and evaluates after each epoch."""
    model, train, held_out = make_model(), make_loader(), loader(8, num_workers=0)
    optimizer = optimizer(model.parameters(), lr=rate)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "history": [], "best": None}
    with run.protect(state) as loop:
        noise = torch.randn(3)
        for epoch in loop.epochs(1, epochs + 1):
            state["total"] = torch.rand(()).item()
            optimizer.param_groups[0]["weight_decay"] += 0.01
            for index, batch in loop.enumerate(train, 1):
                optimizer.zero_grad()
                (loss := loss_of(model, batch)).backward()
                optimizer.step()
                state["total"] += loss.item()
                note(f"rate {epoch}.{index}", optimizer.param_groups[0]["lr"])
                run.stepped(epoch, index, batch, loss, noise)
            state["history"].append([state["total"], evaluate(model, held_out)])
            state["best"] = f"epoch{epoch}.pt"
            schedule.step()
    return model.state_dict(), state["history"], state["best"]


def with_workers(run):
    return tutorial(run, lambda: loader(16, noisy=True, num_workers=2, persistent_workers=True))


def with_own_generator(run, **options):
    return tutorial(run, lambda: loader(16, generator=torch.Generator().manual_seed(1)), **options)


class Stream(IterableDataset):
    def __iter__(self):
        order = torch.randperm(16, generator=torch.Generator().manual_seed(int(torch.randint(99, ()))))
        return iter(Samples(16).features[order])


def streaming(run):
    return tutorial(run, lambda: DataLoader(Stream(), 4))


def accumulating(run):
    """With a loss scaler that skips a step, windows across epochs, an average, and evaluations in and after a pass."""
    model, held_out = make_model(), loader(8, noisy=True, num_workers=1, persistent_workers=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    average = torch.optim.swa_utils.AveragedModel(model)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scaler": scaler,
        "average": average,
        "batches": 0,
        "sum": torch.zeros(1),
    }
    with run.protect(state) as loop:
        for epoch in loop.epochs(4):
            for _, batch in loop.enumerate(loader(28, noisy=True)):
                state["batches"] += 1
                scaler.scale(loss_of(model, batch) * (float("inf") if state["batches"] == 7 else 1)).backward()
                if state["batches"] % 2:
                    continue
                scale = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                average.update_parameters(model)
                if state["batches"] % 6 == 0:
                    state["sum"] += evaluate(model, (each for _, each in loop.enumerate(held_out)))
                if scaler.get_scale() >= scale:
                    run.stepped(batch, scale, state["sum"])
            note(f"epoch {epoch}", evaluate(model, (each for _, each in loop.enumerate(held_out))))
    return model.state_dict(), average.state_dict(), state["sum"]


def adversarial(run):
    """Two optimizers in lists, of which one step leaves gradients on the other's model, and a bare parameter."""
    models, scale = [nn.Linear(2, 5), nn.Linear(5, 1)], nn.Parameter(torch.ones(()))
    optimizers = [torch.optim.Adam([*models[0].parameters(), scale]), torch.optim.RMSprop(models[1].parameters())]
    with run.protect({"models": models, "optimizers": optimizers, "scale": scale}) as loop:
        for _ in loop.epochs(3):
            for _, batch in loop.enumerate(loader()):
                (models[1](models[0](torch.randn(4, 2)).detach()).mean() - models[1](batch).mean()).backward()
                optimizers[1].step()
                optimizers[1].zero_grad()
                optimizers[0].zero_grad()
                (-scale * models[1](models[0](torch.randn(4, 2))).mean()).backward()
                optimizers[0].step()
                run.stepped(batch, scale)
    return [each.state_dict() for each in models]


def drawing(run, steps_of=lambda loop: (step for step, _ in loop.enumerate(range(12))), **options):
    """It counts steps, and draws each batch a step ahead."""
    model, data = make_model(), Samples(64).features
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "batch": data[:4]}
    with run.protect(state, **options) as loop:
        for step in steps_of(loop):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            loss = loss_of(model, state["batch"])
            start = int(torch.randint(60, ()))
            state["batch"] = data[start : start + 4]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.stepped(loss, data)
    return model.state_dict()


def steps_as_epochs(run):
    return drawing(run, lambda loop: loop.epochs(12))


def endless(run):
    return drawing(run, lambda loop: (step for step, _ in loop.enumerate(itertools.count())), max_steps=12)


def own_epochs(run):
    return drawing(run, lambda loop: (step for _ in range(9) for step, _ in loop.enumerate(loader())), max_steps=12)


def train_one_epoch(run, model, optimizer, batches):
    for _, batch in batches:
        (loss := loss_of(model, batch if torch.is_tensor(batch) else torch.cat(batch))).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.stepped(batch, loss)


def in_a_helper(run, batches_of=lambda loop, train: tqdm(loop.enumerate(train))):
    """It has no block of its own, and its steps are in another function."""
    model, train = make_model(), loader(16, noisy=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    with ExitStack() as stack:
        loop = stack.enter_context(run.protect({"model": model, "optimizer": optimizer}))
        for _ in loop.epochs(3):
            train_one_epoch(run, model, optimizer, batches_of(loop, train))
    return model.state_dict()


def loader_in_a_bar(run):
    return in_a_helper(run, lambda loop, train: loop.enumerate(tqdm(train)))


def zipped(run):
    return in_a_helper(run, lambda loop, train: loop.enumerate(zip(train, loader(20), strict=False)))


def shuffled_by_hand(run):
    return in_a_helper(run, lambda loop, train: loop.enumerate(train.dataset.features[torch.randperm(16)].split(4)))


def leaving_bars(run):
    """Each bar outlives the `break`, and holds on to its `enumerate`."""
    model, train, held_out = make_model(), loader(24, noisy=True), loader(8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    state = {"model": model, "optimizer": optimizer, "losses": deque(maxlen=2)}
    with run.protect(state) as loop:
        for _ in loop.epochs(3):
            with torch.no_grad():
                next(loop.enumerate(held_out))  # Nothing holds this one.
            bar = tqdm(loop.enumerate(train))
            for index, batch in bar:
                train_one_epoch(run, model, optimizer, [(index, batch)])
                if index == 3:
                    break
            with torch.no_grad():
                first_two = tqdm(itertools.islice(loop.enumerate(held_out), 2))
                state["losses"].append(evaluate(model, (batch for _, batch in first_two)))
                looked_at = loop.enumerate(held_out)
                next(looked_at)
    return model.state_dict(), list(state["losses"])


class Annealer:
    def __init__(self):
        self.scale = torch.ones(())

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, saved):
        self.scale = saved["scale"]


def preparing_epochs(run):
    """The start of each epoch changes the state, and keeps what it then reads in local variables."""
    model, data = make_model(), Samples(16).features
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: [1, 0.9, 0.8, 0.7][epoch])
    values = {"order": np.arange(16), "count": torch.zeros(()), "offset": torch.zeros(()), "annealer": Annealer()}
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, **values}
    with run.protect(state) as loop:
        for _ in loop.epochs(3):
            np.random.shuffle(state["order"])
            state["count"] += 1
            state["offset"] = state["offset"] - 0.1
            state["annealer"].scale *= 0.9
            optimizer._opt_called = True  # Or torch warns of this order.
            schedule.step()
            scale = state["count"] * state["annealer"].scale * optimizer.param_groups[0]["lr"]
            rows = data[state["order"]] * scale + state["offset"]
            for index, batch in loop.enumerate(rows.split(4)):
                state["count"] += 0.1
                train_one_epoch(run, model, optimizer, [(index, batch)])
    return model.state_dict(), state["count"], state["offset"], state["order"].tolist()


@dataclass
class Outcome:
    loss: torch.Tensor


class Latest:
    """It cannot load the state that it begins with, and later holds a tensor that is part of a graph."""

    outcome = None

    def state_dict(self):
        return {"outcome": self.outcome}

    def load_state_dict(self, saved):
        self.outcome = Outcome(saved["outcome"].loss.clone())


def with_lazy_object(run):
    model, train = make_model(), loader(16)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    state = {"model": model, "optimizer": optimizer, "latest": Latest()}
    with run.protect(state) as loop:
        for _ in loop.epochs(3):
            with click.progressbar(loop.enumerate(train), length=4) as bar:
                for index, batch in bar:
                    state["latest"].outcome = Outcome(loss_of(model, batch))
                    train_one_epoch(run, model, optimizer, [(index, batch)])
    return model.state_dict(), state["latest"].outcome.loss


def with_rollouts(run):
    """Each epoch trains on what the weights gave at its start."""
    model, teacher = make_model(), make_model().eval()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    state = {"model": model, "teacher": teacher, "optimizer": optimizer, "rollout": None}
    with run.protect(state) as loop:
        for _ in loop.epochs(3):
            teacher.load_state_dict(model.state_dict())
            seen = torch.randn(16, 4)
            state["rollout"] = torch.cat([seen, teacher(seen).detach() + 1], 1)
            for index, rows in loop.enumerate(torch.randperm(16).split(4)):
                train_one_epoch(run, model, optimizer, [(index, state["rollout"][rows])])
    return model.state_dict(), teacher.state_dict()


def distributed(run, wrap=nn.parallel.DistributedDataParallel, batch_size=4):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=ranks)
    bare, data = make_model(), Samples(48)
    model = wrap(bare) if ranks > 1 else bare
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    sampler = DistributedSampler(data, ranks, int(os.environ.get("LOCAL_RANK", 0)))
    train = DataLoader(data, batch_size, sampler=sampler)
    with run.protect({"model": bare, "optimizer": optimizer}) as loop:
        for epoch in loop.epochs(3):
            sampler.set_epoch(epoch)
            for index, batch in loop.enumerate(train):
                (loss := loss_of(model, batch)).backward()
                optimizer.step()
                optimizer.zero_grad()
                note(f"samples {epoch}.{index}", batch[:, 0].tolist())
                run.stepped(batch, loss)
            note(f"epoch {epoch}", evaluate(model, [data.features]))
    getattr(model, "reshard", lambda: None)()
    return bare.state_dict()


def sharded(run):
    return distributed(run, lambda model: (fully_shard(model[0]), fully_shard(model))[1])


def with_fabric(run):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    fabric = L.Fabric(accelerator="cpu", strategy="ddp" if ranks > 1 else "auto", devices=ranks, precision="bf16-mixed")
    fabric.launch()
    model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.02))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    train, held_out = fabric.setup_dataloaders(loader(16 * ranks, noisy=True), loader(16))
    with run.protect({"model": model, "optimizer": optimizer, "schedule": schedule}) as loop:
        for epoch in loop.epochs(3):
            for _, batch in loop.enumerate(train):
                fabric.backward(loss := loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                run.stepped(batch, loss)
            note(f"epoch {epoch}", evaluate(model, held_out))
    return model.state_dict()
