"""Other uses of the Trainer behave as they do without us."""

import pickle
import signal
from contextlib import suppress

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.tuner import Tuner

from lightning_preempt import PreemptCheckpoint
from tests.support.processes import Launch, note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, digest, kill_at, loader, steps

pytestmark = pytest.mark.core


class Tunable(Model):
    lr, batch_size = 0.02, 2

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)

    def val_dataloader(self):
        return loader(8, shuffle=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def launch(program, dirpath, *callbacks, root=None):
    def main():
        L.seed_everything(0)
        ours = [PreemptCheckpoint(dirpath, job_id=JOB, every_n_train_steps=1, keep_last=99)] if dirpath else []
        trainer, model = Script().make_trainer(*callbacks, *ours, default_root_dir=root), Tunable()
        program(trainer, model)
        note("result", [trainer.global_step, digest(model.state_dict()), model.lr, model.batch_size])

    return Launch(main)


def assert_unchanged_and_resumable(program, folder, kill, *callbacks):
    reference = launch(program, None, *callbacks, root=folder).ok()
    assert launch(program, folder / "whole", *callbacks, root=folder).ok().events() == reference.events()
    launch(program, folder / "killed", *callbacks, kill_at(kill), root=folder).killed()
    run = launch(program, folder / "killed", *callbacks, root=folder).ok()
    assert_continues(run, reference, kill - 1, 1)
    return reference


@pytest.mark.parametrize(
    "tune",
    [
        lambda tuner, model: tuner.lr_find(model, num_training=25, early_stop_threshold=None),
        lambda tuner, model: tuner.scale_batch_size(model, max_trials=1),
    ],
    ids=["lr_find", "scale_batch_size"],
)
def test_tuner(tune, tmp_path):
    def program(trainer, model):
        tune(Tuner(trainer), model)
        trainer.fit(model)

    reference = assert_unchanged_and_resumable(program, tmp_path, 7)
    assert steps(tmp_path / "whole") == list(range(reference["result"][0], 0, -1))


def test_finder_as_a_callback(tmp_path):
    finder = LearningRateFinder(num_training_steps=25, update_attr=False)
    reference = assert_unchanged_and_resumable(lambda trainer, model: trainer.fit(model), tmp_path, 7, finder)
    assert steps(tmp_path / "whole") == list(range(reference["result"][0], 0, -1))


@pytest.mark.parametrize("kill", [5, 27])
def test_fit_called_again(tmp_path, kill):
    def program(trainer, model):
        trainer.fit(model)
        between = digest(model.state_dict())
        model.head[1].weight.data.zero_()
        model.lr, trainer.fit_loop.max_epochs = 0.001, 4
        trainer.fit(model)
        note("between", between)

    reference = launch(program, None).ok()
    launch(program, tmp_path, kill_at(kill)).killed()
    run = launch(program, tmp_path).ok()
    assert run.events()[0] == ("start", kill - 1)
    assert (run["between"], run["result"]) == (reference["between"], reference["result"])


def test_evaluation_around_a_fit(tmp_path):
    def program(trainer, model):
        trainer.validate(model, loader())
        trainer.fit(model)
        note("test", trainer.test(model, loader()))
        note("predictions", digest(trainer.predict(model, loader())))

    reference = launch(program, None).ok()
    assert launch(program, tmp_path).ok().events() == reference.events()


def test_fast_dev_run_neither_resumes_nor_saves(tmp_path):
    Script().launch(tmp_path, kill_at(4)).killed()
    assert Script(trainer={"fast_dev_run": 2}).launch(tmp_path).ok()["start"] == 0
    assert steps(tmp_path) == [3, 2, 1]


def interrupt(trainer):
    raise KeyboardInterrupt


@pytest.mark.parametrize("same_objects", [False, True])
def test_interrupted_cell_resumes_when_run_again(tmp_path, same_objects):
    def notebook():
        L.seed_everything(3, workers=True)
        script, stop = Script(), At(7, interrupt)
        trainer, model = script.make_trainer(stop, PreemptCheckpoint(tmp_path, every_n_train_steps=1)), Model()
        with suppress(SystemExit, NameError):  # Lightning 2.4 calls `exit`.
            trainer.fit(model, **script.data())
        if not same_objects:
            trainer, model = script.make_trainer(PreemptCheckpoint(tmp_path)), Model()
        trainer.fit(model, **script.data())
        note("result", [trainer.global_step, trainer.current_epoch, digest(model.state_dict())])

    run = Launch(notebook).ok()
    assert (run["start"], run["result"]) == (6, Script().result())


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched(tmp_path, fails):
    def main():
        train, val = loader(num_workers=1), loader(num_workers=1)
        trainer = Script().make_trainer(*[At(3, lambda _: 1 / 0)] * fails, PreemptCheckpoint(tmp_path))
        loop = trainer.fit_loop
        with suppress(ZeroDivisionError):
            trainer.fit(Model(), train, val)
        owners = [trainer.strategy, trainer._checkpoint_connector, trainer._signal_connector, train, val]
        for owner in [*owners, loop, loop.epoch_loop, loop.epoch_loop.val_loop, loop._combined_loader]:
            assert not [name for name, value in vars(owner).items() if "lightning_preempt" in type(value).__module__]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert signal.set_wakeup_fd(-1) == -1
        note("pickled", fails or len(pickle.dumps(trainer)) > 0)

    assert Launch(main).ok()["pickled"]


class CopiesTheTrainer(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        note("copy's step", pickle.loads(pickle.dumps(trainer)).global_step)


def test_trainer_can_be_pickled_in_mid_fit_as_spawned_workers_need(tmp_path):
    assert Script().launch(tmp_path, CopiesTheTrainer()).ok()["copy's step"] == 12
