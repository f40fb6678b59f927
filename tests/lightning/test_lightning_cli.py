"""LightningCLI, with the user's script unchanged."""

import os
import signal
import sys
from contextlib import suppress

import fsspec
import pytest
import yaml

from tests.support import train
from tests.support.commands import ROOT, reported
from tests.support.processes import Launch
from tests.support.servers import SCHEMES

USERS_CONFIG = {
    "trainer": {
        "max_epochs": 3,
        "logger": False,
        "enable_checkpointing": False,
        "callbacks": ["tests.support.train.Hello"],
    }
}
APPEND = ["--trainer.callbacks+=lightning_preempt.PreemptCheckpoint", "--trainer.callbacks.dirpath=store"]


def fit(folder, *arguments, fate=""):
    def main():
        os.chdir(folder)
        os.environ.update(FATE=fate, LIGHTNING_PREEMPT_JOB_ID=folder.name)
        sys.argv = ["train.py", "fit", "--config=mine.yaml", *map(str, arguments)]
        train.main()

    (folder / "mine.yaml").write_text(yaml.safe_dump(USERS_CONFIG))
    return Launch(main)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return reported(fit(tmp_path_factory.mktemp("calm")).ok().output, "weights")


def assert_same_command_resumes(folder, weights, *arguments):
    fit(folder, *arguments, fate="term").ends_with(143)
    output = fit(folder, *arguments, fate="term").ok().output
    assert [reported(output, key) for key in ("start", "weights", "hello")] == [[6], weights, [True]]


@pytest.mark.parametrize(
    "config", [ROOT / f"configs/{store}.yaml" for store in ("local", *SCHEMES)], ids=lambda path: path.name
)
def test_config_for_each_store(config, tmp_path, weights, start_server, monkeypatch):
    if config.stem != "local":
        options = start_server(config.stem).place("").options
        for protocol in fsspec.get_filesystem_class(SCHEMES[config.stem]).protocol:
            monkeypatch.setitem(fsspec.config.conf, protocol, options)
        dirpath = yaml.safe_load(config.read_text())["trainer"]["callbacks+"][0]["init_args"]["dirpath"]
        with suppress(FileExistsError):  # The docs' examples use the same bucket.
            fsspec.filesystem(SCHEMES[config.stem]).mkdir(dirpath.split("/")[2])
    assert_same_command_resumes(tmp_path, weights, "--config", config)


def test_appending_on_the_command_line(tmp_path, weights):
    assert_same_command_resumes(
        tmp_path, weights, *APPEND, "--trainer.callbacks.train_time_interval=10m", "--trainer.callbacks.notices=off"
    )


def test_auto_resume_is_a_flag(tmp_path):
    arguments = ["--config", ROOT / "configs/local.yaml"]
    fit(tmp_path, *arguments, fate="term").ends_with(143)
    assert reported(fit(tmp_path, *arguments, "--trainer.callbacks.auto_resume=false").ok().output, "start") == [0]


def test_rerun_works_where_the_first_attempt_died_before_training(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(train.Hello, "on_fit_start", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        fit(tmp_path, *APPEND).killed()
    assert (tmp_path / "config.yaml").exists()
    assert "to NOT exist" in fit(tmp_path, *APPEND, "--model.width=3").ends_with(1).output
    fit(tmp_path, *APPEND).ok()


def test_edited_optimizer_and_schedule_in_a_config_take_effect(tmp_path):
    def configured(folder, kind, rate, *arguments, **options):
        optimizer = {"class_path": f"torch.optim.{kind}", "init_args": {"lr": rate}}
        schedule = {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}}
        (folder / "edited.yaml").write_text(yaml.safe_dump({"optimizer": optimizer, "lr_scheduler": schedule}))
        return fit(folder, "--config=edited.yaml", *arguments, **options)

    configured(tmp_path, "Adam", 0.1, *APPEND, fate="term").ends_with(143)
    output = configured(tmp_path, "Adam", 0.004, *APPEND).ok().output
    assert (reported(output, "start"), reported(output, "rate")) == ([6], [0.001, 0.0005])
    assert "initial_lr was 0.1 and is 0.004" in output
    assert "optimizers.0 was Adam and is SGD" in configured(tmp_path, "SGD", 0.004, *APPEND).ends_with(1).output
