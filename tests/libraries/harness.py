"""Runs a library's usual script without the callback, and then with it through some kills."""

import multiprocessing
import os

import lightning as L
import pytorch_lightning as pl

from lightning_preempt import PreemptCheckpoint
from tests.support.internals import settle
from tests.support.processes import Launch, kill_job, note
from tests.support.sweep import CAVEAT
from tests.support.training import digest

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
_process = {"fit": 0, "kill": None}  # Not on the callback, which libraries copy and a resume restores.


class Witness(L.Callback, pl.Callback):
    def on_fit_start(self, trainer, module):
        _process["fit"] += 1

    def on_train_batch_end(self, trainer, module, *_):
        place = [_process["fit"], trainer.global_step]
        note("step", [place, digest(list(module.parameters()))])
        if place == _process["kill"]:
            settle(trainer)
            kill_job()


def launch(script, folder, *, protected, kill=None):
    def main():
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        multiprocessing.current_process().name = "MainProcess"  # Otherwise libraries take this for a loader's worker.
        _process["kill"] = kill and list(kill)
        L.seed_everything(1, workers=True)
        ours = [lambda: PreemptCheckpoint("store", every_n_train_steps=1)] * protected
        note("result", digest(script(lambda: [Witness(), *(make() for make in ours)])))

    return Launch(main)


def steps_of(run):
    return [value for key, value in run.events() if key == "step"]


def assert_exact(script, folder, *kills, warns_of=None):
    """Each kill is the number of a fit and a step. The last attempt finds everything finished."""
    reference = launch(script, folder / "calm", protected=False).ok()
    expected, start = steps_of(reference), 0
    for kill in [*kills, None, None]:
        run = launch(script, folder / "rough", protected=True, kill=kill)
        run = run.killed() if kill else run.ok()
        end = [place for place, _ in expected].index(list(kill)) + 1 if kill else len(expected)
        assert steps_of(run) == expected[start:end], run.output
        assert kill or run["result"] == reference["result"], run.output
        assert CAVEAT not in run.output or (warns_of and warns_of in run.output), run.output
        assert "differ" not in run.output, run.output
        start = end - bool(kill)
