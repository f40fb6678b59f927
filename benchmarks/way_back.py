"""From `fit` to a resume's first step, behind the link."""

import statistics
import tempfile
import time

from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from benchmarks.fits import Stack, fit
from benchmarks.tools import bucket, in_own_process
from lightning_preempt import PreemptCheckpoint
from tests.support.compiling import launch_on_empty_machine

ROUNDS = 3


class SlowToSetUp(Stack):
    """0.6 GB with Adam. The wait stands for reading a dataset and a base model."""

    def __init__(self, seconds):
        super().__init__(12, 2048)
        self.wait = lambda: time.sleep(seconds)

    def setup(self, stage):
        self.wait()


class Stop(BaseException):
    pass


def until_first_step(url, set_up_seconds, steps=1, *, keeps_models=False):
    def note_start(*_):
        starts.append(time.perf_counter())
        if len(starts) == steps:
            raise Stop

    starts = []
    with tempfile.TemporaryDirectory() as disk:
        callbacks = [LambdaCallback(on_train_batch_start=note_start)]
        callbacks += [PreemptCheckpoint(url, job_id=1, every_n_train_steps=2)] if url else []
        callbacks += [ModelCheckpoint(disk, save_last=True, every_n_train_steps=2)] if keeps_models else []
        began = time.perf_counter()
        try:
            fit(SlowToSetUp(set_up_seconds), *callbacks, max_steps=100, enable_checkpointing=keeps_models)
        except Stop:
            return starts[0] - began


def compile_cache():
    """From the script's start, once torch is imported, to the end of its first step."""
    with tempfile.TemporaryDirectory() as store:
        launch_on_empty_machine(store, 2)
        return {
            "with the cache s": launch_on_empty_machine(store, 2)[0]["seconds"],
            "without s": launch_on_empty_machine(store, 2, cache="other")[0]["seconds"],
        }


def overlap():
    def median(*arguments, **options):
        return statistics.median(in_own_process(lambda: until_first_step(*arguments, **options)) for _ in range(ROUNDS))

    with bucket("s3") as root:
        in_own_process(until_first_step, f"{root}/state", 0, 5)
        in_own_process(lambda: until_first_step(f"{root}/models", 0, 5, keeps_models=True))
        results = {"resume alone s": median(f"{root}/state", 0)}
        results["with 1.2 GB of model files s"] = median(f"{root}/models", 0, keeps_models=True)
        for seconds in (3, 6, 12):
            results[f"set-up of {seconds} s"] = {
                "alone s": in_own_process(until_first_step, None, seconds),
                "with the resume s": median(f"{root}/state", seconds),
            }
    return results
