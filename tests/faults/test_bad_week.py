"""One job meets every kind of fault, in a seeded order, on a machine that is new each time."""

import collections
import errno
import itertools
import os
import random
import shutil
import signal
import threading
import time

import pytest

from lightning_preempt._io import assembly, plan
from lightning_preempt._store.backends import Folder
from tests.support import marks
from tests.support.damage import contents, flip, folders
from tests.support.internals import set_limits, settle
from tests.support.processes import kill_job, note
from tests.support.training import JOB, At, Model, Script, loader, steps

KEEP_LAST, ROUNDS = 2, 8 if marks.IS_SOAK else 1


def send(number):
    return lambda *_: os.kill(os.getpid(), number)


def hang(*_):
    threading.Event().wait()


def at_each_write(action):
    def install(trainer):
        write = Folder._write
        Folder._write = lambda self, path, chunks: (action(path), write(self, path, chunks))

    return install


def refuse(error):
    def fail(*_):
        raise error

    return fail


class Week:
    """Each fault is a method. It returns what the attempt is launched with."""

    def __init__(self, dirpath, ranks, chance):
        self.dirpath, self.ranks, self.chance = dirpath, ranks, chance
        self.damaged, self.without_files = set(), set()

    def soon(self, action, hook="on_train_batch_end", rank=None):
        step = max(steps(self.dirpath), default=0) + self.chance.randint(1, 5)
        return At(step, action, hook, rank=self.chance.randrange(self.ranks) if rank is None else rank)

    def kill(self):
        pause = self.chance.uniform(0, 0.02)
        return [self.soon(lambda _: (time.sleep(pause), kill_job()))], {}

    def torn_save(self):
        ending = self.chance.choice(["1.safetensors", "manifest.json", "COMMITTED"])
        return [self.soon(at_each_write(lambda path: path.endswith(ending) and kill_job()), rank=0)], {}

    def dead_rank(self):
        return [self.soon(at_each_write(lambda path: "_checkpoints" in path and send(signal.SIGKILL)()))], {}

    def sigterm(self):
        return [self.soon(send(signal.SIGTERM))], {}

    def sigterm_in_a_window(self):
        return [self.soon(send(signal.SIGTERM), "on_after_backward")], {}

    def sigterm_in_the_start(self):
        return [At(0, lambda _: (send(signal.SIGTERM)(), hang()), "on_fit_start")], {}

    def silent_store(self):
        return [self.soon(lambda trainer: (at_each_write(hang)(trainer), send(signal.SIGTERM)()))], {}

    def stuck_step(self):
        return [self.soon(lambda _: (send(signal.SIGTERM)(), hang()))], {"grace_period": 1}

    def full_disk(self):
        full = refuse(OSError(errno.ENOSPC, "No space left on device"))
        fill = at_each_write(lambda path: path.endswith("1.safetensors") and full())
        return [self.soon(fill)], {"max_outage": 0.05}

    def vanished_folder(self):
        unmount = lambda trainer: (settle(trainer), self.dirpath.rename(self.dirpath.with_name("away")))  # noqa: E731
        return [self.soon(unmount, rank=0)], {"max_outage": 0.05}

    def crash(self):
        return [self.soon(refuse(ZeroDivisionError()))], {}

    def no_memory_to_load(self):
        return self.kill()[0], {"before": lambda: setattr(assembly, "_allocate", refuse(MemoryError()))}

    def copy_without_empty_files(self):
        for path, data in contents(self.dirpath).items():
            if not data:
                path.unlink()
        return self.sigterm()

    def lost_synced_files(self):
        shutil.rmtree(self.dirpath / JOB / "_files", ignore_errors=True)
        self.without_files.update(folders(self.dirpath))
        return self.sigterm()

    def flipped_bit(self):
        if len(whole := self.whole()) > 1:
            flip(whole[0] / "rank0-state.json")
            self.damaged.add(whole[0])
        return self.sigterm()

    def whole(self):
        return [folder for folder in folders(self.dirpath) if folder not in self.damaged]


FAULTS = [name for name in vars(Week) if not name.startswith("_") and name not in ("soon", "whole")]


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=marks.soak)])
def test_job_ends_with_the_undisturbed_bits_and_loses_no_commit(tmp_path, ranks, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_BYTES", 16 << 10)
    set_limits(monkeypatch, WINDOW_PATIENCE_SECONDS=0.0)
    set_limits(monkeypatch, SILENT_STORE_SECONDS=1.0)
    dirpath, out, chance, met = tmp_path / "store", tmp_path / "out", random.Random(ranks), collections.Counter()
    settings = {"max_epochs": -1, "max_steps": 8 * len(FAULTS) * ROUNDS, "accumulate_grad_batches": 2}
    script = Script(lambda: Model(1024), lambda: loader(40 * ranks), trainer=settings, ranks=ranks)
    week = Week(dirpath, ranks, chance)
    most_folders = 0
    dirpath.mkdir()

    def launch(*callbacks, **options):
        def log(trainer, *_):
            if trainer.global_rank == 0:
                with open(out / "log", "a") as file:
                    print(trainer.global_step, file=file)

        logger, reader = (
            At(0, None, "unused"),
            At(0, lambda _: note("log", (out / "log").read_text()), "on_train_start"),
        )
        logger.on_train_batch_end = log
        out.mkdir(exist_ok=True)
        (out / "log").touch()
        options = {"every_n_train_steps": 2, "keep_last": KEEP_LAST, "sync_dirs": out, **options}
        return script.launch(dirpath, logger, reader, *callbacks, **options)

    for fault in itertools.chain(*(chance.sample(FAULTS, len(FAULTS)) for _ in range(ROUNDS))):
        callbacks, options = getattr(week, fault)()
        newest = int(week.whole()[0].name.rpartition("step")[2]) if week.whole() else 0
        keeps_disk = bool(week.without_files.intersection(week.whole()[:1]))  # Then it has the only copy of the log.
        if not keeps_disk:
            shutil.rmtree(out, ignore_errors=True)
        run = launch(*callbacks, **options).wait(60)
        if (tmp_path / "away").exists():
            (tmp_path / "away").rename(dirpath)
        assert 0 not in run.codes, (fault, run.output)
        if "sigterm" in fault or fault in ("silent_store", "stuck_step"):
            assert run.codes == [143] * ranks, (fault, run.output)
        assert dict(run.events()).get("start", newest) == newest, (fault, run.output)
        if "log" in run and newest and not keeps_disk:
            assert max(map(int, run["log"].split()), default=0) >= newest, (fault, run.output)
        assert "differs" not in run.output, (fault, run.output)
        assert not newest or int(week.whole()[0].name.rpartition("step")[2]) >= newest, (fault, run.output)
        most_folders = max(most_folders, len(list(dirpath.glob(f"{JOB}/_checkpoints/*/"))))
        met[fault] += 1
    last = launch(every_n_train_steps=1000).ok()
    assert last["start"] > 0
    assert last["result"] == script.result()
    assert most_folders <= 2 * KEEP_LAST + 4
    assert len(os.listdir(dirpath / JOB / "_checkpoints")) == KEEP_LAST
    print(f"{ranks} ranks: {met.total()} attempts, {len(met)} kinds, at most {most_folders} folders")
