"""An edit between two attempts takes effect once, and one line gives both values."""

import functools
import shutil
from dataclasses import replace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping, LambdaCallback
from torch import nn
from torch.optim import lr_scheduler as schedules

from lightning_preempt import list_checkpoints, load_checkpoint
from tests.fixtures.scripts import SCRIPTS
from tests.support.commands import ROOT
from tests.support.processes import note
from tests.support.sweep import assert_continues
from tests.support.training import JOB, At, Model, Script, digest, kill_at, loader

EDITED = "The script has changed"


def warm_up(step, *, length):
    return min(1, (step + 1) / length)


class ByCounter:
    """As timm's: no subclass of torch's, and told the time at each step."""

    def __init__(self, optimizer):
        self.optimizer, self.base_values = optimizer, [optimizer.defaults["lr"]]

    def state_dict(self):
        return {"base_values": self.base_values}

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self, time):
        self.optimizer.param_groups[0]["lr"] = self.base_values[0] / (1 + time)


SCHEDULES = {
    "none": lambda o, total: None,
    "exponential": lambda o, total: schedules.ExponentialLR(o, 0.9),
    "steps": lambda o, total: schedules.MultiStepLR(o, [1, total // 2]),
    "cosine": lambda o, total: schedules.CosineAnnealingLR(o, total, eta_min=1e-5),
    "cycle": lambda o, total: schedules.OneCycleLR(o, o.defaults["lr"], total_steps=total),
    "lambda": lambda o, total: schedules.LambdaLR(o, lambda step: 1 - step / total),
    "partial": lambda o, total: schedules.LambdaLR(o, functools.partial(warm_up, length=total)),
    "sequence": lambda o, total: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=2), schedules.CosineAnnealingLR(o, total - 2)], [2]
    ),
    "chain": lambda o, total: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.ExponentialLR(o, 0.9)]),
    "by counter": lambda o, total: ByCounter(o),
    "plateau": lambda o, total: schedules.ReduceLROnPlateau(o, "max", patience=0, factor=0.5, threshold=100),
}


class Tuned(Model):
    """No setting is among its hyperparameters."""

    def __init__(self, schedule="exponential", interval="step", kind="Adam", frozen=False, added=False, **options):
        super().__init__()
        self._settings = schedule, interval, kind, {"lr": 0.02, **options}
        self.backbone[0].requires_grad_(not frozen)
        self.strict_loading = False
        if added:
            self.backbone.append(nn.Linear(8, 8))

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(*[self.global_step] if isinstance(scheduler, ByCounter) else [metric] * (metric is not None))

    def on_train_batch_start(self, batch, batch_idx):
        group = self.trainer.optimizers[0].param_groups[0]
        note(f"settings {self.global_step}", {key: group.get(key) for key in ("lr", "betas", "weight_decay")})

    def configure_optimizers(self):
        schedule, interval, kind, options = self._settings
        optimizer = getattr(torch.optim, kind)([each for each in self.parameters() if each.requires_grad], **options)
        total = self.trainer.estimated_stepping_batches if interval == "step" else self.trainer.max_epochs
        scheduler = SCHEDULES[schedule](optimizer, total)
        config = {"scheduler": scheduler, "interval": interval, "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": config} if scheduler else optimizer


class StepsItsOwn(Tuned):
    def configure_optimizers(self):
        made = super().configure_optimizers()
        self.schedule = made["lr_scheduler"]["scheduler"]
        return made["optimizer"]

    def on_train_batch_end(self, *_):
        self.schedule.step()


def tuned(*arguments, epochs=3, model=Tuned, **options):
    return Script(lambda: model(*arguments, **options), trainer={"max_epochs": epochs})


def settings(run):
    return {int(key.split()[1]): value for key, value in run.events() if key.startswith("settings")}


def edited(first, second, dirpath, *callbacks, step=6):
    first.launch(dirpath, kill_at(step + 1)).killed()
    run = second.launch(dirpath, *callbacks).ok()
    assert run["start"] == step
    return run


def assert_follows(run, script):
    wanted = settings(script.launch().ok())
    assert settings(run) == {step: wanted[step] for step in wanted if step >= run["start"]}


def sets_rate(change):
    def hook(trainer, module):
        group = trainer.optimizers[0].param_groups[0]
        group["lr"] = change(group["lr"])

    return lambda: [LambdaCallback(on_train_start=hook)]


@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if name != "plateau"])
def test_new_rate_and_more_epochs_give_the_edited_scripts_schedule(tmp_path, schedule):
    second = tuned(schedule, epochs=4, lr=0.001, weight_decay=0.1)
    run = edited(tuned(schedule), second, tmp_path)
    assert_follows(run, second)
    (line,) = (each for each in run.output.splitlines() if EDITED in each)
    assert all(
        words in line for words in ("weight_decay was 0 and is 0.1", "max_epochs was 3 and is 4", "and is 0.001")
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(tuned("cosine"), tuned("cycle"), id="to a cycle", marks=pytest.mark.core),
        pytest.param(tuned("cycle"), tuned("none"), id="removed"),
        pytest.param(tuned("none"), tuned("sequence"), id="added"),
        pytest.param(tuned("plateau", "epoch"), tuned("cosine", "epoch"), id="from a plateau"),
        pytest.param(tuned("exponential"), tuned("exponential", "epoch"), id="another interval"),
        pytest.param(tuned("cosine", "epoch"), tuned("cosine", "epoch", epochs=5), id="by epochs"),
        pytest.param(tuned("cosine", model=StepsItsOwn), tuned("cosine", model=StepsItsOwn, epochs=5), id="own"),
        pytest.param(tuned(), tuned(amsgrad=True, betas=(0.5, 0.9)), id="a setting with state of its own"),
    ],
)
def test_other_schedule_or_setting(tmp_path, first, second):
    assert_follows(edited(first, second, tmp_path), second)


@pytest.mark.parametrize("schedule", ["cosine", "cycle"])
def test_finished_job_with_more_epochs_gets_a_longer_schedule(tmp_path, schedule):
    tuned(schedule, epochs=2).launch(tmp_path).ok()
    run = tuned(schedule).launch(tmp_path).ok()
    assert run["start"] == 8
    assert_follows(run, tuned(schedule))


def test_schedule_that_follows_a_metric_keeps_its_reductions(tmp_path):
    run = edited(tuned("plateau", "epoch"), tuned("plateau", "epoch", lr=0.004), tmp_path, step=9)
    assert settings(run)[9]["lr"] == pytest.approx(0.004 / 2)
    assert "the learning rate at this step was 0.01 and is 0.002" in run.output


def test_after_another_batch_size_a_schedule_goes_on_from_the_same_fraction(tmp_path):
    smaller = replace(tuned("cycle"), train=lambda: loader(batch_size=2))
    run, wanted = edited(tuned("cycle"), smaller, tmp_path), settings(smaller.launch().ok())
    assert list(settings(run).values()) == [wanted[step] for step in range(12, 24)]


def test_edit_takes_effect_once(tmp_path):
    second = tuned("cosine", lr=0.001, frozen=True, added=True)
    tuned("cosine").launch(tmp_path / "calm", kill_at(6)).killed()
    shutil.copytree(tmp_path / "calm", tmp_path / "rough")
    second.launch(tmp_path / "rough", kill_at(8)).killed()
    run = second.launch(tmp_path / "rough").ok()
    assert_continues(run, second.launch(tmp_path / "calm").ok(), 7, 1)
    assert EDITED not in run.output
    assert "is verified" in run.output


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_frozen_layer_stays_and_added_one_trains_and_the_others_keep_their_state(tmp_path, ranks):
    def look(name):
        def act(trainer):
            states = trainer.optimizers[0].state
            parameters = trainer.lightning_module.named_parameters()
            note(name, {key: [digest(each), int(states.get(each, {}).get("step", 0))] for key, each in parameters})

        return act

    first, second = (replace(each, ranks=ranks) for each in (tuned(), tuned(frozen=True, added=True)))
    watchers = At(0, look("before"), "on_train_batch_start"), At(0, look("after"), "on_train_end")
    run = edited(first, second, tmp_path, *watchers, step=3)
    before, after, steps = run["before"], run["after"], 12 // ranks
    assert after["backbone.0.weight"] == before["backbone.0.weight"]
    assert after["backbone.3.weight"][0] != before["backbone.3.weight"][0]
    assert (after["backbone.3.weight"][1], after["head.1.weight"][1]) == (steps - 3, steps)
    assert "backbone.3.weight was absent and is [8, 8]" in run.output
    assert "backbone.0.weight was trained and is frozen" in run.output


def test_other_optimizer_trains_from_a_new_state(tmp_path):
    kind = At(0, lambda trainer: note("kind", type(trainer.optimizers[0]).__name__), "on_train_end")
    second = tuned("cosine", kind="RMSprop", lr=0.003)
    run = edited(tuned("cosine"), second, tmp_path, kind)
    assert_follows(run, second)
    assert run["kind"] == "RMSprop"
    assert "optimizers.0 was Adam and is RMSprop" in run.output


def test_group_that_training_has_added_follows_a_new_rate(tmp_path):
    def script(rate):
        unfreezes = BackboneFinetuning(1, lambda epoch: 1.0, should_align=False, train_bn=False)
        return replace(tuned("none", lr=rate), callbacks=lambda: [unfreezes])

    run = edited(script(0.02), script(0.002), tmp_path)
    assert run["batch 1.2"][3] == pytest.approx([0.002, 0.0002])


@pytest.mark.parametrize("schedule", ["lambda", "cosine", "cycle"])
def test_rate_that_a_new_hook_sets_scales_the_rest_of_the_schedule(tmp_path, schedule):
    plain = settings(tuned(schedule).launch().ok())
    run = edited(tuned(schedule), replace(tuned(schedule), callbacks=sets_rate(lambda _: 1e-4)), tmp_path)
    rates = {step: each["lr"] for step, each in settings(run).items()}
    assert rates == pytest.approx({step: plain[step]["lr"] * 1e-4 / plain[6]["lr"] for step in rates})


@pytest.mark.parametrize("schedule", ["none", "exponential"])
@pytest.mark.parametrize("change", [lambda rate: rate / 2, lambda rate: 0.005], ids=["halves", "sets"])
def test_new_rate_under_a_hook_that_has_always_changed_it(tmp_path, schedule, change):
    first, second = (replace(tuned(schedule, lr=rate), callbacks=sets_rate(change)) for rate in (0.02, 0.001))
    assert_follows(edited(first, second, tmp_path), second)


def test_fork_trains_at_its_own_rate(tmp_path):
    tuned("cosine").launch(tmp_path, keep_last=20).ok()
    parent = next(each.url for each in list_checkpoints(tmp_path / JOB) if each.step == 5)
    fork = tuned("cosine", lr=0.001)
    run = fork.launch(tmp_path, name="fork", ckpt_path=parent).ok()
    assert run["start"] == 5
    assert_follows(run, fork)
    assert load_checkpoint(tmp_path / JOB / "fork")["optimizer_states"][0]["param_groups"][0]["initial_lr"] == 0.001


class Annealed(Model):
    def __init__(self, temperature, is_head_fixed=False):
        super().__init__()
        self.temperature, self.seen = temperature, 0
        self.head.train(not is_head_fixed)

    def on_train_batch_start(self, batch, batch_idx):
        note(f"values {self.global_step}", [self.temperature, self.seen, self.head.training])
        self.temperature, self.seen = self.temperature / 2, self.seen + 1


def test_edited_starting_value_and_mode_take_effect_once(tmp_path):
    second = Script(lambda: Annealed(8.0, is_head_fixed=True))
    Script(lambda: Annealed(1.0)).launch(tmp_path, kill_at(6)).killed()
    run = second.launch(tmp_path, kill_at(8)).killed()
    assert run["values 5"] == [8.0, 5, False]
    assert "module.temperature was 1.0 and is 8.0" in run.output
    assert "head was in training mode and is in eval mode" in run.output
    assert second.launch(tmp_path).ok()["values 7"] == [2.0, 7, False]


def test_module_that_is_fitted_again_after_an_error_is_no_edit(tmp_path):
    class Retries(Script):
        def main(self, dirpath, *callbacks, **options):
            model = self.model()
            again = replace(Script(lambda: model), seed=self.seed)
            with pytest.raises(ZeroDivisionError):
                again.main(dirpath, At(3, lambda _: 1 / 0))
            again.main(dirpath, *callbacks)

    def seeded():
        L.seed_everything(3)
        return Annealed(1.0)

    first = Retries(seeded).launch(tmp_path, kill_at(7)).killed()
    run = Script(seeded).launch(tmp_path).ok()
    assert (first["values 2"], run["values 6"]) == ([1 / 4, 2, True], [1 / 64, 6, True])
    assert EDITED not in first.output + run.output


@pytest.mark.core
@pytest.mark.parametrize("interval", [1.0, 3])
def test_job_that_stopped_early_goes_on_with_more_patience(tmp_path, interval):
    def script(patience):
        stopping = EarlyStopping("val_loss", 100, patience)
        return Script(callbacks=lambda: [stopping], trainer={"max_epochs": 9, "val_check_interval": interval})

    step = script(1).launch(tmp_path).ok()["result"][0]
    assert "start" not in script(1).launch(tmp_path).ok()
    run = script(3).launch(tmp_path).ok()
    assert run["start"] == step < run["result"][0] < 36
    assert_continues(run, script(3).launch().ok(), step, 1)


@pytest.mark.parametrize("version", [1, 2])
def test_new_rate_for_a_job_of_an_older_format(tmp_path, version):
    script = SCRIPTS["files"]

    def slower():
        model = script.model()
        configure = model.configure_optimizers

        def halved():
            with pytest.MonkeyPatch.context() as patch:
                make = torch.optim.SGD.__init__
                patch.setattr(torch.optim.SGD, "__init__", lambda o, p, lr, **k: make(o, p, lr / 2, **k))
                return configure()

        model.configure_optimizers = halved
        return model

    store = shutil.copytree(ROOT / f"tests/fixtures/format-{version}/files", tmp_path / "store")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        second = replace(script, model=slower)
        run, wanted = second.launch(store).ok(), second.launch().ok()
    assert (run["start"], run["batch 1.2"][3]) == (6, wanted["batch 1.2"][3])
