"""What docs/recipes.md promises. The recipes that need other libraries are in `libraries/`."""

import re

import lightning as L
import pytest
import torch

from lightning_preempt import PreemptCheckpoint, ShardedCheckpointIO
from tests.support.commands import ROOT
from tests.support.examples import launch_example
from tests.support.internals import settle
from tests.support.processes import Launch, kill_job, note
from tests.support.training import Model, Samples, digest, loader


def test_hydra_multirun(tmp_path):
    def sweep(store, **options):
        arguments = "--multirun", f"+dirpath={tmp_path / store}", "+rate=0.1,0.01,0.001"
        return launch_example("hydra_sweep.py", *arguments, cwd=tmp_path, **options)

    def results(run):
        return re.findall(r"rate [\d.]+: .*", run.output)

    assert len(results(sweep("store", sigterm_at_batch=24 + 7).ends_with(143))) == 1
    run = sweep("store").ok()
    assert re.findall(r"(hydra\d) .* from (step \d+|scratch)", run.output) == [
        ("hydra0", "step 24"),
        ("hydra1", "step 7"),
        ("hydra2", "scratch"),
    ]
    assert results(run) == results(sweep("calm").ok())


def run_recipe(heading, folder, kill_at_batch=None):
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[1]

    class Watched(Model):
        def on_train_batch_end(self, *_):
            batches.append(1)
            note("batch", [self.global_step, digest(self.state_dict())])
            if len(batches) == kill_at_batch:
                settle(self.trainer)
                kill_job()

    def main():
        folder.mkdir(exist_ok=True)
        pytest.MonkeyPatch().chdir(folder)
        L.seed_everything(0)
        given = {"Model": Watched, "dataset": Samples(), "data": loader(), "PreemptCheckpoint": PreemptCheckpoint}
        exec(code, {"L": L, **given})

    batches = []
    return Launch(main)


def test_cross_validation(tmp_path):
    calm = run_recipe("Cross-validation", tmp_path / "calm").ok()
    run_recipe("Cross-validation", tmp_path / "rough", kill_at_batch=6 + 5).killed()
    run = run_recipe("Cross-validation", tmp_path / "rough").ok()
    assert run.events() == calm.events()[6 + 4 :]
    assert re.findall("Scores: .*", run.output) == re.findall("Scores: .*", calm.output) != []


def test_going_back_to_a_milestone(tmp_path):
    first = run_recipe("Going back after a loss spike", tmp_path, kill_at_batch=16 + 5).killed()
    assert [step for _, (step, _) in first.events()] == [*range(1, 17), *range(7, 12)]
    assert first.events()[16] != first.events()[6], "the second run has changed nothing"
    retry = run_recipe("Going back after a loss spike", tmp_path).ok()
    assert [step for _, (step, _) in retry.events()] == [*range(11, 17)]
    assert retry.events()[0] == first.events()[-1]


def test_fabric_gets_background_saves_and_verified_loads(tmp_path):
    def main():
        io, model = ShardedCheckpointIO(), Model()
        fabric, saved = L.Fabric(accelerator="cpu", plugins=[io]), digest(model.state_dict())
        fabric.save(tmp_path / "last", {"model": model, "step": 7})
        torch.nn.init.zeros_(model.head[1].weight)
        rest = fabric.load(tmp_path / "last", {"model": model})
        note("result", [rest["step"], digest(model.state_dict()) == saved])

    assert Launch(main).ok()["result"] == [7, True]
    assert list(tmp_path.glob("last/_checkpoints/*/COMMITTED"))
