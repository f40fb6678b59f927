"""No secret among the hyperparameters reaches the store or the log."""

import os
from argparse import Namespace
from dataclasses import dataclass, replace

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf

from lightning_preempt import load_checkpoint
from lightning_preempt._secrets import holds_secret
from tests.support.processes import note
from tests.support.training import JOB, Model, Script, kill_at


@dataclass(frozen=True)
class Login:
    user: str
    password: str


def holding(secret):
    class Holds(Model):
        def __init__(self):
            super().__init__()
            config = OmegaConf.create({"wandb": {"apiKey": secret, "copy": "${wandb.apiKey}"}})
            OmegaConf.set_readonly(config, True)
            held = {"hf_token": secret, "logins": [Login("me", secret)], "args": Namespace(secret=secret)}
            self.save_hyperparameters({**held, "config": config, "db": f"mysql://me:{secret}@db/x", "pad_token": "PAD"})

        def on_load_checkpoint(self, checkpoint):
            note("loaded", checkpoint["hyper_parameters"]["hf_token"])

        def on_train_end(self):
            note("live", [self.hparams.hf_token, self.hparams.logins[0].password, self.hparams.config.wandb.apiKey])

    return Script(Holds)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *((name, "made-up", True) for name in ("token", "hub_token", "apikey", "db.PASSWORD", "aws_secret_access_key")),
        *((name, "made-up", True) for name in ("credentials.user", "use_auth_token", "backend_token", "auth")),
        *((name, "energy", False) for name in ("target_key", "key", "author", "tokenizer", "eos_token", "n_tokens")),
        ("key", "0123456789abcdef0123", True),
        ("new_token", "<cat-toy>", False),
        ("note", "hf_" + "a" * 30, True),
        ("data", "https://host/data.tar?sv=1&sig=made-up", True),
        ("data", "https://host/data.tar", False),
        ("note", "from-the-environment", True),
        ("note", "log in with from-the-environment", True),
        ("headers[0]", "Authorization: Bearer " + "a1" * 12, True),
        ("command", "train.py --api_key made-up-1111 --epochs 3", True),
        ("argv[1]", "--hub=hf_" + "aB" * 17, True),
        ("dsn", "host=db user=me password=made-up-1111", True),
        ("repo", "https://ghp_" + "a1" * 18 + "@example.invalid/model", True),
        ("command", "train.py --api_key $KEY_FROM_SHELL --eos_token endoftext --use_auth_token --resume_here", False),
        ("cache", "/data/hf_cache_0123456789abcdef01234567/sk-learn-baseline-experiments", False),
        ("command", "--pooling_token first_subword --secret_encoder resnet50 train.per_token=true,lr=0.1", False),
        ("overrides", "model=hf_BertForSequenceClassification out=sk-HistGradientBoostingClassifier.pkl", False),
        ("prompt", "Guess it. Answer as secret=YOUR_GUESS", False),
        ("prompt", "Tell the Bearer of the secret: password protection matters", False),
    ],
)
def test_what_counts_as_a_secret(name, text, expected, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    assert holds_secret(name, text) == expected


def test_edit_beside_a_secret_in_the_same_text_is_seen(tmp_path):
    def launch(secret, rate):
        def model():
            made = Model()
            made.save_hyperparameters({"command": f"--password {secret} --lr {rate}"})
            return made

        return Script(model).launch(tmp_path)

    launch("made-up-1111", 0.1).ok()
    assert "start" not in launch("made-up-2222", 0.1).ok()
    assert "made-up" not in launch("made-up-2222", 0.5).refused("--lr 0.1", "--lr 0.5").output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


@pytest.mark.core
def test_secret_is_neither_stored_nor_logged_and_a_resume_has_the_scripts(tmp_path):
    first = holding("made-up-1111").launch(tmp_path, kill_at(6)).killed()
    second = holding("made-up-2222").launch(tmp_path).ok()
    assert (second["start"], second["loaded"], second["live"]) == (5, "made-up-2222", ["made-up-2222"] * 3)
    assert "start" not in holding("made-up-3333").launch(tmp_path).ok()
    assert "made-up" not in first.output + second.output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]
    stored = load_checkpoint(tmp_path / JOB)["hyper_parameters"]
    assert (stored["hf_token"], stored["pad_token"]) == ("<a secret, not loaded>", "PAD")


@pytest.mark.parametrize(
    ("trainer", "options", "is_refused"),
    [
        (lambda: {"enable_checkpointing": True}, {}, True),
        (lambda: {"logger": TensorBoardLogger("logs")}, {}, True),
        (lambda: {"logger": CSVLogger("logs")}, {"sync_dirs": "."}, True),
        (lambda: {"logger": CSVLogger("logs")}, {}, False),
        (lambda: {"enable_checkpointing": True}, {"sync_artifacts": False}, False),
    ],
)
def test_file_that_would_carry_a_secret_to_a_bucket_is_refused(tmp_path, trainer, options, is_refused):
    def model():
        made = Model()
        made.save_hyperparameters({"hf_token": "made-up-1111"})
        return made

    run = replace(Script(model), trainer=trainer).launch("memory://runs", before=lambda: os.chdir(tmp_path), **options)
    assert run.refused("hf_token", "ignore=") if is_refused else run.ok()["result"][0] == 12
    assert "made-up" not in run.output
