"""What the script's load and start hooks do during a resume."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, Timer

from tests.support import habits, kinds
from tests.support.internals import save_before_every_validation
from tests.support.processes import note
from tests.support.sweep import CAVEAT, assert_continues
from tests.support.training import Model, Script, kill_at

pytestmark = pytest.mark.core


def assert_resumes_exactly(script, dirpath, **options):
    script.launch(dirpath, kill_at(7), **options).killed()
    run = script.launch(dirpath, **options).ok()
    events, run.events = run.events, lambda rank=0: [each for each in events(rank) if each[0] != "loaded"]
    assert_continues(run, script.launch().ok(), 6, 1)
    return [value for key, value in events() if key == "loaded"], run.output


class Average(L.Callback):
    """Saves in float64, works in float32, and starts afresh whenever training does."""

    def on_train_start(self, trainer, module):
        self.copy, self.count = module.head[1].weight.detach().clone(), 0

    def on_train_batch_end(self, trainer, module, *_):
        self.count += 1
        module.head[1].weight.data.lerp_(self.copy.lerp_(module.head[1].weight.detach(), 1 / self.count), 0.1)

    def state_dict(self):
        return {"copy": self.copy.double(), "count": self.count}

    def load_state_dict(self, state):
        note("loaded", "callback")
        self.copy, self.count = state["copy"], state["count"]


class Remakes(Model):
    pending = None

    def on_load_checkpoint(self, checkpoint):
        note("loaded", "module")
        self.head[1].weight, self.pending = torch.nn.Parameter(torch.empty(1, 8)), "for the start hook"

    def on_train_start(self):
        self.pending = None
        self.backbone[0].bias.data.zero_()
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"].zero_()

    def on_train_batch_start(self, *_):
        assert self.pending is None


class Data(kinds.Curriculum):
    def load_state_dict(self, state):
        note("loaded", "datamodule")
        super().load_state_dict(state)


@pytest.mark.parametrize("exclude_state", [(), "callbacks.*"])
def test_load_hooks_run_once_and_what_the_start_hooks_disturb_comes_back(tmp_path, exclude_state):
    script = Script(Remakes, datamodule=Data, callbacks=lambda: [Average()])
    loads, output = assert_resumes_exactly(script, tmp_path, exclude_state=exclude_state)
    assert loads == ["module", "datamodule", "callback"]
    assert CAVEAT not in output


def test_what_a_load_hook_edits_stands(tmp_path):
    class Edits(Model):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0
            checkpoint["state_dict"]["head.1.bias"] = torch.full((1,), 5.0)

        def on_train_end(self):
            note("bias", self.head[1].bias.item())

    Script().launch(tmp_path, kill_at(7)).killed()
    assert Script(Edits).launch(tmp_path).ok()["bias"] == 5


def rate(change):
    def hook(trainer, module):
        group = trainer.optimizers[0].param_groups[0]
        group["lr"] = change(group["lr"])

    return LambdaCallback(on_train_start=hook)


@pytest.mark.parametrize(
    ("hooks", "rates"),
    [
        ([None, lambda _: 0.001, lambda _: 0.001], [0.02, 0.001, 0.001]),
        ([None, lambda lr: lr / 2, lambda lr: lr / 2], [0.02, 0.01, 0.01]),
        ([lambda lr: lr / 2, lambda lr: lr / 2, lambda lr: lr / 4], [0.01, 0.01, 0.005]),
        ([lambda _: 0.002, lambda _: 0.0002, None], [0.002, 0.0002, 0.0002]),
    ],
    ids=["set", "halved", "another factor", "lowered tenfold twice"],
)
def test_changed_start_hook_takes_effect_once(tmp_path, hooks, rates):
    for number, (hook, expected) in enumerate(zip(hooks, rates, strict=True)):
        run = Script(kinds.HeadOnly).launch(tmp_path, *[rate(hook)] * bool(hook), kill_at(4 * number + 3)).killed()
        assert [seen[3] for key, seen in run.events() if key.startswith("batch")][:2] == [[expected]] * 2
        assert ("by on_train_start was" in run.output) == (number > 0 and expected != rates[number - 1])


def test_hook_that_sets_the_configured_rate_is_no_change(tmp_path):
    assert_resumes_exactly(Script(callbacks=lambda: [rate(lambda _: 0.02)]), tmp_path)


def test_changed_scheduler_setting_stands(tmp_path):
    flatten = LambdaCallback(
        on_train_start=lambda trainer, _: vars(trainer.lr_scheduler_configs[0].scheduler).update(gamma=1)
    )
    Script().launch(tmp_path, kill_at(7)).killed()
    run = Script().launch(tmp_path, flatten).ok()
    assert run["batch 1.2"][3] == run["batch 2.3"][3] == [pytest.approx(0.02 * 0.9**6)]


def test_timer_is_left_as_the_hooks_leave_it(tmp_path):
    class PerAttempt(Timer):
        def on_train_start(self, trainer, module):
            super().on_train_start(trainer, module)
            self._offset = 0

        def on_train_batch_start(self, *_):
            self._offset += 60

    Script().launch(tmp_path, PerAttempt("00:00:10:00"), kill_at(7)).killed()
    assert Script().launch(tmp_path, PerAttempt("00:00:10:00")).ok()["result"][0] == 12


def test_log_names_what_was_put_back_and_exclude_state_works_on_a_running_job(tmp_path):
    class Counts(habits.Unsaved):
        def on_train_batch_start(self, *_):
            note("steps", self.steps)

    Script(Counts).launch(tmp_path, kill_at(7)).killed()
    run = Script(Counts).launch(tmp_path, exclude_state=["module.st*"]).ok()
    put_back = next(line for line in run.output.splitlines() if "Put back" in line)
    assert next(steps for key, steps in run.events() if key == "steps") == 0
    assert all(name in put_back for name in ("module.head.temperature", "module.centre", "module.head.0.p"))
    assert not any(name in put_back for name in ("module.steps", "module.pid"))


def test_file_opened_at_first_use_is_named_and_left_to_the_script(tmp_path):
    class Logs(L.Callback):
        is_open = False

        def on_train_batch_end(self, *_):
            if not self.is_open:
                self.file, self.is_open = open(os.devnull, "w"), True  # noqa: SIM115
            print(file=self.file)

    output = assert_resumes_exactly(Script(callbacks=lambda: [Logs()]), tmp_path)[1]
    assert CAVEAT not in output
    (line,) = (line for line in output.splitlines() if "Left to the script" in line)
    assert all(words in line for words in ("Logs.file is a TextIOWrapper", "is_open was set once", "include_state"))


def test_what_a_save_hook_does_to_its_own_attributes_stands(tmp_path):
    class Journal(L.Callback):
        def __init__(self):
            self.rows = []

        def on_train_batch_end(self, trainer, *_):
            self.rows.append(trainer.global_step)

        def on_save_checkpoint(self, *_):
            while self.rows:
                note("row", self.rows.pop(0))

    run = Script().launch(tmp_path, Journal(), every_n_train_steps=5).ok()
    assert [row for key, row in run.events() if key == "row"] == list(range(1, 13))


def test_hooks_see_plain_numbers(tmp_path):
    def look(trainer, module):
        group = trainer.optimizers[0].param_groups[0]
        note("classes", [type(group["lr"]).__name__, type(trainer.max_steps).__name__])
        group["lr"] = 0.005

    script = Script(callbacks=lambda: [LambdaCallback(on_train_start=look)], trainer={"max_steps": 8})
    script.launch(tmp_path, kill_at(8, "on_validation_end"), before=save_before_every_validation).killed()
    run = script.launch(tmp_path).ok()
    assert (run["start"], run["classes"], run["result"]) == (8, ["float", "int"], script.result())


def test_layer_that_cannot_be_made_again_stops_the_resume_and_says_how(tmp_path):
    class Adds(Model):
        def on_train_epoch_end(self):
            self.extra = type("Local", (torch.nn.Linear,), {})(2, 2)

    Script(Adds).launch(tmp_path, kill_at(7)).killed()
    Script(Adds).launch(tmp_path).refused("extra.weight", "on_load_checkpoint")


def test_finished_job_comes_back_with_the_layers_that_it_ended_with(tmp_path):
    script = Script(callbacks=lambda: [LambdaCallback(on_train_end=lambda _, module: module.head.pop(1))])
    assert script.launch(tmp_path).ok().events()[-1:] == script.launch(tmp_path).ok().events()
