"""Each resume compares itself with what the earlier attempt did next. The exactness suite shows no false alarm."""

import os
import random
import signal
import time
from dataclasses import replace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_preempt._lightning import data, metrics
from lightning_preempt._lightning.trainer_settings import TrainerSettings
from lightning_preempt._state import ddp, module, optimizers, weights
from lightning_preempt._state.attributes.state import ObjectState
from lightning_preempt._state.loaders.tracker import LoaderTracker
from tests.cli.test_command import run as command
from tests.support import habits, kinds
from tests.support.internals import preempt_of
from tests.support.training import JOB, At, Model, Samples, Script, kill_at, loader, steps

UNPREDICTABLE = random.SystemRandom()


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def interrupt(script, dirpath, how="kill", step=6, **options):
    options = {"every_n_train_steps": step, **options}
    if how == "kill":
        return script.launch(dirpath, kill_at(step + 1), **options).killed()
    return script.launch(dirpath, At(step, terminate, rank=None), **options).ends_with(143)


def verdict(script, dirpath, step=6, *callbacks, **options):
    """The check's one line."""
    run = script.launch(dirpath, *callbacks, **{"every_n_train_steps": 1000, **options}).ok()
    assert run["start"] == step
    (line,) = [line for line in run.output.splitlines() if f"resume from step {step}" in line]
    assert all(run.output.count(word) == line.count(word) <= 1 for word in ("verified", "differs")), run.output
    return line


def fingerprints(dirpath):
    return sorted((dirpath / JOB / "_fingerprints").iterdir())


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["kill", "term"])
def test_exact_resume_is_verified(tmp_path, how, ranks):
    script = Script(train=lambda: loader(16 * ranks, noisy=True, num_workers=ranks - 1), ranks=ranks)
    interrupt(script, tmp_path, how)
    line = verdict(script, tmp_path)
    assert "is verified: the next batch" in line
    assert line.endswith(" on 2 of 2 ranks" * (ranks - 1) + ", bit for bit.")
    assert ("the loss" in line) == ("the update of the weights" in line) == (how == "kill")
    assert [row["check"] for row in command("status", tmp_path / JOB, "--json")["attempts"]] == [None, "verified"]


def test_stream_is_verified_after_sigterm(tmp_path):
    script = Script(train=lambda: DataLoader(kinds.Stream(), 4))
    interrupt(script, tmp_path, "term")
    assert "verified" in verdict(script, tmp_path)


class FetchesForItself(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class ReturnsNothing(kinds.Manual):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)


def test_loss_that_is_not_returned_is_taken_from_the_backward_pass(tmp_path):
    script = Script(ReturnsNothing, lambda: loader(shuffle=False))
    interrupt(script, tmp_path, step=1)
    assert "the loss differs" in verdict(script, tmp_path, 1, before=redraws(torch.seed))


def test_training_step_that_takes_the_iterator(tmp_path):
    interrupt(Script(FetchesForItself, val=None), tmp_path)
    assert "verified: the next batch, the counters, the loss" in verdict(Script(FetchesForItself, val=None), tmp_path)


class Hidden:
    """State that no search finds."""

    count = 0


class CountsInAClass(Samples):
    def __getitem__(self, index):
        Hidden.count += os.environ.get("LOCAL_RANK", "1") == "1"
        return super().__getitem__(index) + Hidden.count


@pytest.mark.parametrize("how", ["kill", "term"])
def test_other_data_on_one_rank_is_named_and_training_goes_on(tmp_path, how):
    script = Script(train=lambda: DataLoader(CountsInAClass(32), 4), ranks=2)
    interrupt(script, tmp_path, how)
    line = verdict(script, tmp_path)
    assert "the data differs from the earlier attempt's on rank 1 (batch)" in line
    assert "Likely causes" in line
    assert "loss" not in line
    assert steps(tmp_path)[0] == 12
    shown = command("status", tmp_path / JOB)
    assert " differs " in next(row for row in shown.splitlines() if row.split()[:1] == ["2"]) + " "
    assert "Attempt 2: After the resume from step 6" in shown


def without(owner, name, result=None):
    return lambda: setattr(owner, name, lambda *args, **kwargs: result)


def forgets(change):
    """Takes something out of the checkpoint before Lightning loads it."""
    return lambda: setattr(Model, "on_load_checkpoint", lambda self, checkpoint: change(checkpoint))


def forgets_momentum(checkpoint):
    checkpoint["optimizer_states"][0]["state"].clear()


def without_workers_state():
    restoring = LoaderTracker.restoring
    LoaderTracker.restoring = lambda self, saved, **options: restoring(self, None, **options)


def without_optimizer_state():
    optimizers.put_back = lambda optimizer, saved: None
    L.pytorch.strategies.Strategy.load_optimizer_state_dict = lambda self, checkpoint: None


class ClipsSgd(habits.ClipsLater):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def in_eval_mode_later():
    return [At(2, lambda trainer: trainer.lightning_module.head.eval())]


def frozen_later():
    return [At(2, lambda trainer: trainer.lightning_module.head.requires_grad_(False))]


def redraws(reseed):
    return lambda: setattr(ObjectState, "restore_generators", lambda *_: reseed())


NOISY = Script(train=lambda: loader(noisy=True))
SWITCHED_OFF = {
    "weights": (Script(), lambda: (without(weights, "put_back")(), without(Model, "load_state_dict")()), "the loss"),
    "optimizer": (Script(), without_optimizer_state, "the learning rate"),
    "optimizer's moments": (Script(), forgets(forgets_momentum), "the update of the weights"),
    "scheduler": (Script(kinds.ByEpoch), without(torch.optim.lr_scheduler.MultiStepLR, "load_state_dict"), "a counter"),
    "the model's generator": (Script(train=lambda: loader(shuffle=False)), redraws(torch.seed), "the loss"),
    "the data's generators": (NOISY, without(ObjectState, "restore_generators"), "the data"),
    "the workers' generators": (
        Script(train=lambda: loader(noisy=True, num_workers=1)),
        without_workers_state,
        "the data",
    ),
    "position": (Script(), without(data.DataState, "restore", []), "the data"),
    "eval mode": (
        Script(val=None, callbacks=in_eval_mode_later),
        without(module.ModuleState, "restore", []),
        "the loss",
    ),
    "frozen layers": (Script(callbacks=frozen_later), without(module.ModuleState, "restore", []), "a counter"),
    "Trainer's setting": (Script(ClipsSgd, val=None), without(TrainerSettings, "restore", []), "the update"),
    "running metrics": (Script(), without(metrics, "restore", []), "a counter"),
}


@pytest.mark.parametrize("kind", SWITCHED_OFF)
def test_alarm_for_each_kind_of_state_whose_restore_is_switched_off(tmp_path, kind):
    script, switch_off, subject = SWITCHED_OFF[kind]
    interrupt(script, tmp_path)
    line = verdict(script, tmp_path, before=switch_off)
    assert "differs" in line
    assert f"step 6, {subject}" in line


def test_alarm_for_gradients_that_wait_for_their_step(tmp_path):
    script = Script(kinds.Manual)
    save = At(2, lambda trainer: preempt_of(trainer).request_save())
    script.launch(tmp_path, save, kill_at(4, "on_train_batch_start"), every_n_train_steps=1000).killed()
    line = verdict(script, tmp_path, 2, before=without(module.ModuleState, "restore", []))
    assert "the update of the weights differs" in line


@pytest.mark.parametrize(
    ("script", "pattern", "subject"),
    [
        (Script(habits.Unsaved), "*", "the loss"),
        (Script(train=lambda: loader(sampler=habits.CountsPasses())), "*", "the data"),
    ],
)
def test_alarm_for_attributes_that_are_excluded(tmp_path, script, pattern, subject):
    interrupt(script, tmp_path)
    assert f"{subject} differs" in verdict(script, tmp_path, exclude_state=pattern)


def test_another_order_of_summation_is_only_rounding(tmp_path):
    script = Script(kinds.Deep, lambda: loader(48), None, ranks=3)
    interrupt(script, tmp_path)
    assert "up to rounding in the update of the weights" in verdict(
        script, tmp_path, before=without(ddp.DdpState, "restore", [])
    )


class Wobbly(Model):
    """Rounds otherwise in each process, as nondeterministic kernels do."""

    def __init__(self):
        super().__init__()
        self.backbone[0].register_forward_hook(self.wobble)

    @staticmethod
    def wobble(layer, inputs, output):
        noise = torch.rand(output.shape, generator=torch.Generator().manual_seed(UNPREDICTABLE.getrandbits(32)))
        return output * (1 + (noise - 0.5) * 8 * torch.finfo(output.dtype).eps).to(output.dtype)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_rounding_is_no_alarm_but_lost_state_beside_it_is(tmp_path, precision):
    script = Script(Wobbly, lambda: loader(256, batch_size=64), trainer={"precision": precision})
    for name in ("whole", "lost"):
        interrupt(script, tmp_path / name)
    line = verdict(script, tmp_path / "whole")
    assert "verified" in line
    assert "up to rounding" in line
    assert "differs" in verdict(script, tmp_path / "lost", before=forgets(forgets_momentum))


class SetsRate(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.001


class Scaled(Model):
    def __init__(self, scale=1, run=""):
        super().__init__()
        self.save_hyperparameters()

    def loss(self, batch):
        return super().loss(batch) * self.hparams.scale


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"callbacks": lambda: [SetsRate()]}, "you have changed optimizers.0.param_groups.0.lr by on_train_start"),
        ({"model": lambda: Scaled(2)}, "you have changed scale"),
        ({"trainer": {"accumulate_grad_batches": 2}}, "you have changed the Trainer's accumulate_grad_batches"),
        ({"train": lambda: loader(noisy=True, num_workers=1)}, "you have changed num_workers"),
        ({"train": lambda: loader(noisy=True, batch_size=2)}, "nothing to compare"),
        ({"ranks": 2}, "the job has been resized"),
    ],
)
def test_edit_is_listed_and_no_fault_is_guessed(tmp_path, changes, words):
    script = replace(NOISY, model=Scaled)
    interrupt(script, tmp_path)
    line = verdict(replace(script, **changes), tmp_path)
    assert words in line
    assert "verified" not in line
    assert "Likely causes" not in line


def test_weights_in_another_dtype_train_on(tmp_path):
    interrupt(Script(), tmp_path)
    assert "up to rounding in the loss" in verdict(Script(trainer={"precision": "bf16-true"}), tmp_path)


def test_edited_code_is_listed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    script = Script(lambda: __import__("mine").Mine())
    source = "from tests.support.training import Model\nclass Mine(Model):\n loss = lambda *a: Model.loss(*a) * "
    (tmp_path / "mine.py").write_text(f"{source}1")
    interrupt(script, tmp_path)
    (tmp_path / "mine.py").write_text(f"{source}2")
    assert "you have changed the code of mine" in verdict(script, tmp_path)


def test_change_of_the_model_or_the_rate_does_not_excuse_the_data(tmp_path):
    script = Script(Scaled, train=lambda: DataLoader(CountsInAClass(), 4))
    interrupt(script, tmp_path)
    assert "the data differs" in verdict(replace(script, model=lambda: Scaled(2)), tmp_path, 6, SetsRate())


def test_run_name_that_is_new_at_each_launch_excuses_nothing(tmp_path):
    script = Script(lambda: Scaled(run=f"run-{time.time()}"))
    interrupt(script, tmp_path)
    assert "differs" in verdict(script, tmp_path, before=forgets(forgets_momentum))


class Stamped(Samples):
    def __getitem__(self, index):
        return {"x": super().__getitem__(index), "patient 4711": f"confidential {UNPREDICTABLE.random()}"}


class ReadsOneField(Model):
    def loss(self, batch):
        return super().loss(batch["x"])


def test_field_that_never_repeats(tmp_path):
    script = Script(ReadsOneField, lambda: DataLoader(Stamped(), 4), None)
    for name, how in [("kill", "kill"), ("term", "term"), ("excluded", "term")]:
        interrupt(script, tmp_path / name, how)
    stored = b"".join(path.read_bytes() for path in fingerprints(tmp_path / "kill"))
    assert len(stored) < 16_000
    assert not any(word in stored for word in (b"patient", b"confidential"))
    assert "bit for bit. That leaves out batch.patient 4711" in verdict(script, tmp_path / "kill")
    assert "differs from the earlier attempt's on rank 0 (batch.patient 4711)" in verdict(script, tmp_path / "term")
    assert "verified" in verdict(script, tmp_path / "excluded", exclude_state="batch.patient*")
    assert not any(b"patient" in path.read_bytes() for path in tmp_path.rglob("_attempts/*.json"))


TOTALS = {"steps": 0}
NOISE = random.Random(1)


def in_a_closure():
    total = torch.zeros(1)
    return LambdaCallback(on_train_batch_end=lambda _, module, *__: total.add_(module.head[1].bias.detach()))


class CountsInAGlobal(L.Callback):
    def on_train_batch_end(self, *_):
        TOTALS["steps"] += 1


class DrawsFromAGlobal(L.Callback):
    def on_train_batch_end(self, *_):
        self.draw()

    def draw(self):
        return NOISE.random()


class CountsInItsClass(L.Callback):
    seen = 0

    def on_train_batch_end(self, *_):
        type(self).seen += 1


class CollectsTooMuch(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        self.rows = [trainer.global_step] * 200_000


@pytest.mark.parametrize("how", ["kill", "term"])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (in_a_closure, "callbacks.LambdaCallback.on_train_batch_end.total"),
        (CountsInAGlobal, "TOTALS"),
        (DrawsFromAGlobal, "NOISE"),
        (CountsInItsClass, "CountsInItsClass.seen"),
        (CollectsTooMuch, "callbacks.CollectsTooMuch.rows"),
    ],
)
def test_lost_state_that_the_next_step_does_not_show_is_named(tmp_path, make, name, how):
    script = Script(callbacks=lambda: [make()])
    interrupt(script, tmp_path, how)
    line = verdict(script, tmp_path)
    assert "is partial" in line
    assert f"but {name} did not come back" in line
    assert command("status", tmp_path / JOB, "--json")["attempts"][-1]["check"] == "partial"


def test_exclude_state_also_names_a_global_that_does_not_matter(tmp_path):
    script = Script(callbacks=lambda: [CountsInAGlobal()])
    interrupt(script, tmp_path)
    assert "is verified" in script.launch(tmp_path, exclude_state="TOTALS").ok().output


def test_one_parameter_that_is_not_updated_is_no_rounding(tmp_path):
    def skips(module, optimizer):
        module.head[1].bias.grad = None

    interrupt(Script(), tmp_path)
    line = verdict(Script(), tmp_path, before=lambda: setattr(Model, "on_before_optimizer_step", skips))
    assert "the update of the weights differs" in line


@pytest.mark.parametrize("seed", [3, None])
def test_only_an_unseeded_script_is_told_to_seed(tmp_path, seed):
    script = Script(train=lambda: DataLoader(CountsInAClass(), 4), seed=seed)
    interrupt(script, tmp_path)
    assert ("seed_everything" in verdict(script, tmp_path)) == (seed is None)


def test_ordinary_resume_logs_three_lines_and_its_first_save(tmp_path):
    script = Script(habits.Unsaved, lambda: loader(32), ranks=2)
    interrupt(script, tmp_path)
    lines = [line for line in script.launch(tmp_path).ok().output.splitlines() if "lightning-preempt: " in line]
    assert (len(lines), "The first save" in lines[-1]) == (4, True), lines
    assert "epoch" not in lines[1]
