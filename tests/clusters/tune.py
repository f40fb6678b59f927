"""Two Ray Tune trials. The wider one is killed, and its newest checkpoint damaged."""

import os
import signal
import sys
from pathlib import Path

import lightning as L
import ray
import torch
from ray import tune

from lightning_preempt import PreemptCheckpoint, list_checkpoints
from tests.support.damage import flip
from tests.support.internals import settle
from tests.support.train import report
from tests.support.training import At, Model, digest, loader


def train(width, *callbacks):
    L.seed_everything(0)
    torch.set_num_threads(1)
    model, starts = Model(width), []
    note_start = At(0, lambda trainer: starts.append(trainer.global_step), "on_train_start")
    L.Trainer(max_epochs=3, barebones=True, callbacks=[note_start, *callbacks]).fit(model, loader())
    return {"start": starts[0], "weights": digest(model.state_dict())}


def trial(config):
    callback = PreemptCheckpoint(config["dirpath"], every_n_train_steps=2)

    def die_once(trainer):
        if config["width"] == 16 and not trainer.ckpt_path:
            settle(trainer)
            flip(Path(list_checkpoints(callback.job_url)[0].url) / "rank0-shared0.safetensors")
            os.kill(os.getpid(), signal.SIGKILL)

    tune.report(train(config["width"], callback, At(7, die_once)))


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    results = tune.Tuner(
        trial,
        param_space={"width": tune.grid_search([8, 16]), "dirpath": f"{sys.argv[1]}/store"},
        run_config=tune.RunConfig("sweep", f"{sys.argv[1]}/ray", failure_config=tune.FailureConfig(max_failures=1)),
    ).fit()
    for result in sorted(results, key=lambda result: result.config["width"]):
        report(
            start=result.metrics["start"], exact=result.metrics["weights"] == train(result.config["width"])["weights"]
        )
