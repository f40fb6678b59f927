"""`StochasticWeightAveraging` does its last work in `on_train_end`, where a resume may begin."""

import pytest
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

from tests.support.processes import note
from tests.support.training import At, Model, Script, kill_at


class Reporting(Model):
    def __init__(self, has_batch_norm):
        super().__init__()
        if not has_batch_norm:
            self.backbone[1] = nn.Identity()

    def on_train_end(self):
        trainer = self.trainer
        momentum = getattr(self.backbone[1], "momentum", None)
        note("end", [momentum, trainer.accumulate_grad_batches, trainer.max_epochs, trainer.fit_loop._skip_backward])


@pytest.mark.core
def test_resume_while_it_averages(tmp_path):
    script = Script(callbacks=lambda: [StochasticWeightAveraging(0.01, 2)], trainer={"max_epochs": 4})
    script.launch(tmp_path, kill_at(10)).killed()
    resumed = script.launch(tmp_path).ok()
    assert (resumed["start"], resumed["result"]) == (9, script.result())


@pytest.mark.core
@pytest.mark.parametrize(("has_batch_norm", "stops_at"), [(True, 99), (False, 99), (True, 10)])
def test_resume_that_runs_only_the_hooks_at_the_end(tmp_path, has_batch_norm, stops_at):
    def callbacks():
        return [StochasticWeightAveraging(0.01, 2), At(stops_at, lambda trainer: setattr(trainer, "should_stop", True))]

    script = Script(lambda: Reporting(has_batch_norm), callbacks=callbacks, trainer={"max_epochs": 4})
    calm = script.launch().ok()
    script.launch(tmp_path, kill_at(0, "on_train_end")).killed()
    resumed = script.launch(tmp_path).ok()
    assert resumed.events() == [("start", calm["result"][0]), ("end", calm["end"]), ("result", calm["result"])]
