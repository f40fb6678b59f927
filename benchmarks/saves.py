"""What one save takes from a real `fit`: its longest step, and all steps until its upload and pruning have ended."""

import contextlib
import statistics
import tempfile
import time

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from benchmarks.arms import OURS, BareCopy, flush, size
from benchmarks.dcp import Dcp
from benchmarks.fits import Stack, fit
from benchmarks.tools import bucket, in_own_process, timed
from lightning_preempt import PreemptCheckpoint
from lightning_preempt._io import shards
from lightning_preempt._lightning.fit_loop import FitLoop
from lightning_preempt._manager.manager import CheckpointManager
from lightning_preempt._session.attempt import RunningAttempt
from tests.support.processes import Launch, note

LAUNCHES = 200
BLOCKING = f"{OURS}, blocking copy"


def launch_kernels(count):
    """A model of an accelerator, as its host thread sees it: a little Python, and a wait."""
    for _ in range(count):
        sum(range(300))
        time.sleep(0.001)


class Modelled(L.LightningModule):
    """Has real weights and Adam's real state. Its arithmetic is left to the imagined accelerator."""

    def __init__(self, layers=12, width=2048, launches=LAUNCHES):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        self.launches = launches
        self._ddp_params_and_buffers_to_ignore = [f"layers.{index}.weight" for index in range(layers)]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(1_000_000), batch_size=1)

    def training_step(self, batch):
        launch_kernels(self.launches * 9 // 10)
        return sum((layer.bias - torch.rand(())).square().sum() for layer in self.layers)

    def configure_optimizers(self):
        return ModelledAdam(self.parameters(), self.launches // 10)


class ModelledAdam(torch.optim.Adam):
    def __init__(self, parameters, launches):
        super().__init__(parameters)
        self.launches = launches

    def step(self, closure):
        """A tenth of the launches. It changes every 256 KiB of the state, so that no shard is spared its upload."""
        loss = super().step(closure)
        for weight in (each for each in self.param_groups[0]["params"] if each.dim() == 2):
            state = self.state[weight]
            if not state:
                state.update(step=torch.zeros(()), exp_avg=weight.detach() / 2, exp_avg_sq=weight.detach() / 3)
            for tensor in (weight.data, state["exp_avg"], state["exp_avg_sq"]):
                tensor.view(-1)[::65536] += 1
        launch_kernels(self.launches)
        return loss


def state_of(trainer):
    return {"model": trainer.lightning_module.state_dict(), "optimizer": trainer.optimizers[0].state_dict()["state"]}


class Ours:
    def __init__(self, root):
        self.callbacks, self.plugins = [PreemptCheckpoint(root, job_id=1, every_n_train_steps=10**9, keep_last=2)], []

    def save(self, trainer):
        self.callbacks[0].request_save()

    def is_saving(self):
        return self.callbacks[0]._fit.session.manager.is_saving


class OursBlocking(Ours):
    """It copies all of the state before the next step, as on a GPU."""

    def __init__(self, root):
        super().__init__(root)
        shards.can_defer = lambda tensor: False


class Lightning:
    """Saves as ModelCheckpoint does, and does not sync its files."""

    def __init__(self, root, io):
        self.callbacks, self.plugins, self.path = [], [io], f"{root}/last.ckpt"

    def save(self, trainer):
        trainer.save_checkpoint(self.path)

    def is_saving(self):
        executor = getattr(self.plugins[0], "_executor", None)
        self.idle = getattr(self, "idle", None) or (executor and executor.submit(int))
        if self.idle and self.idle.done():
            self.idle = None
        return bool(self.idle)


class WithDcp:
    def __init__(self, root):
        self.callbacks, self.plugins, self.dcp, self.root = [], [], Dcp(), root

    def save(self, trainer):
        self.dcp.save(state_of(trainer), f"{self.root}/dcp{trainer.global_step}")

    def is_saving(self):
        return not getattr(self.dcp.saving, "upload_completion", self.dcp.saving).done()


ARMS = {
    OURS: Ours,
    BLOCKING: OursBlocking,
    "Lightning default": lambda root: Lightning(root, TorchCheckpointIO()),
    "Lightning AsyncCheckpointIO": lambda root: Lightning(root, AsyncCheckpointIO(TorchCheckpointIO())),
    "DCP async_save": WithDcp,
}


class Schedule:
    """Quiet steps, a save, and the steps until that has ended. The first save only warms up."""

    QUIET = 7

    def __init__(self, arm, saves):
        self.arm, self.saves, self.copy = arm, saves, BareCopy()
        self.quiet, self.during, self.last, self.samples = [], None, None, []

    def on_train_batch_end(self, trainer, *_):
        seconds = time.perf_counter() - (self.last or 0)
        if self.during is None:
            self.quiet.append(seconds)
            if len(self.quiet) == 2:  # At the same point of a step as a save.
                self.copy_seconds = timed(self.copy.save, state_of(trainer), None)
        else:
            self.during.append(seconds)
            if not trainer.strategy.reduce_boolean_decision(self.arm.is_saving(), all=False):
                usual = statistics.median(self.quiet[3:])
                added = [each - usual for each in self.during]
                self.samples.append(
                    {"longest": max(added), "in all": sum(added), "copy": self.copy_seconds, "step": usual}
                )
                self.samples[-1]["upload"] = sum(self.during)
                self.samples[-1]["background CPU"] = background_seconds() - self.background_before
                self.gigabytes = size(state_of(trainer)) / 1e9
                self.quiet, self.during, trainer.should_stop = [], None, len(self.samples) > self.saves
        self.last = time.perf_counter()
        if self.during is None and len(self.quiet) > self.QUIET:
            self.during, self.background_before = [], background_seconds()
            self.arm.save(trainer)


def background_seconds():
    """The CPU time of this process's other threads."""
    return time.process_time() - time.thread_time()


def run(name, root, model, saves, ranks=1):
    arm = ARMS[name](root)
    schedule = Schedule(arm, saves)
    # In a closure, so that its buffers are no part of the script's state.
    hook = LambdaCallback(on_train_batch_end=lambda *each: schedule.on_train_batch_end(*each))
    fit(model(), hook, *arm.callbacks, plugins=arm.plugins, ranks=ranks, max_steps=10**6)
    samples = schedule.samples[1:]
    result = {f"{key} ms": 1000 * statistics.median(each[key] for each in samples) for key in samples[0]}
    for key in ("longest", "in all"):
        result[f"{key}, in copies"] = statistics.median(each[key] / each["copy"] for each in samples)
    result["background CPU s for each GB"] = result["background CPU ms"] / 1000 / schedule.gigabytes
    return result


def compare(store, model, saves, names=ARMS):
    results = {}
    for number, name in enumerate(names):
        with tempfile.TemporaryDirectory() if store == "disk" else contextlib.nullcontext(f"{store}/{number}") as root:
            results[name] = in_own_process(
                run, name, root, model, saves if name.startswith(OURS) else max(2, saves // 3)
            )
            flush(root)
    return results


def on_disk():
    return compare("disk", Modelled, saves=9)


def large_on_disk():
    return compare("disk", lambda: Modelled(layers=30), saves=7, names=[OURS])


def cpu_bound():
    return compare("disk", lambda: Stack(12, 2048, rows=64), saves=5, names=[OURS])


def on_azurite(*, gives_way):
    with bucket("azure", gives_way=gives_way) as root:
        return compare(root, lambda: Modelled(layers=5), saves=5, names=[OURS, BLOCKING, "DCP async_save"])


def stall_of_ranks():
    """The time for which training is held, at the boundary and at the fence. Each rank has one thread."""

    def main(ranks):
        held = {"_save": [], "fence": []}
        for owner, name in [(RunningAttempt, "_save"), (CheckpointManager, "fence")]:
            record(owner, name, held[name])
        run(OURS, root, Modelled, saves=7, ranks=ranks)
        note("ms", 1000 * statistics.median(map(sum, list(zip(*held.values(), strict=False))[1:])))

    torch.set_num_threads(1)
    results = {}
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as root:
            job = Launch(lambda ranks=ranks: main(ranks), ranks).wait(600).ok()
        results[f"{ranks} ranks, ms"] = max(dict(job.events(rank))["ms"] for rank in range(ranks))
    return results


def idle_step():
    """The training thread's CPU time within the callback, on a step that does not save."""

    def main(ranks):
        record(FitLoop, "_boundary", seconds := [], time.thread_time)
        fit(Modelled(1, 4, 10), PreemptCheckpoint(root, every_n_train_steps=10**9), ranks=ranks, max_steps=600)
        note("ms", 1000 * statistics.median(seconds))

    torch.set_num_threads(1)
    results = {}
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as root:
            job = Launch(lambda ranks=ranks: main(ranks), ranks).wait(600).ok()
        results[f"{ranks} ranks, ms"] = [dict(job.events(rank))["ms"] for rank in range(ranks)]
    return results


def record(owner, name, seconds, clock=time.perf_counter):
    def timing(*arguments, **options):
        began = clock()
        result = original(*arguments, **options)
        seconds.append(clock() - began)
        return result

    original = getattr(owner, name)
    setattr(owner, name, timing)
