"""Two trials under population-based training. The worse is killed once, after it has taken the other's state."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import lightning as L
import ray
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from lightning_preempt import PreemptCheckpoint
from tests.support.internals import settle
from tests.support.train import report
from tests.support.training import At, Model, digest, loader

FOLDER = Path(sys.argv[1])


class Reports(L.Callback):
    def __init__(self, score):
        self.score = score

    def on_train_epoch_end(self, trainer, module):
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(f"{folder}/last.ckpt")
            Path(folder, "trial").write_text(tune.get_context().get_trial_id())
            tune.report({"score": self.score}, checkpoint=tune.Checkpoint.from_directory(folder))


def trial(config, folder):
    own = tune.get_context().get_trial_id()
    L.seed_everything(int(own[-1]))
    torch.set_num_threads(1)
    given = tune.get_checkpoint()
    path = given and f"{given.path}/last.ckpt"
    is_of_other_trial = bool(given) and Path(given.path, "trial").read_text() != own
    killed = folder / "killed"
    was_killed = killed.exists() and killed.read_text() == own

    def note_start(trainer):
        state = torch.load(path) if path and not was_killed else None
        start = {
            "handed_in": state and [state["global_step"], digest(state["state_dict"])],
            "began_with": [trainer.global_step, digest(trainer.lightning_module.state_dict())],
            "is_of_other_trial": is_of_other_trial,
            "was_killed": was_killed,
        }
        if was_killed:
            killed.write_text("")
        with open(folder / f"starts-{own}", "a") as file:
            print(json.dumps(start), file=file)

    def die_once(trainer):
        if is_of_other_trial and not killed.exists():
            killed.write_text(own)
            settle(trainer)
            os.kill(os.getpid(), signal.SIGKILL)

    model = Model()
    model.save_hyperparameters({"knob": config["knob"]})
    ours = PreemptCheckpoint(folder / "store", every_n_train_steps=7)
    callbacks = [At(0, note_start, "on_train_start"), At(15, die_once), Reports(int(own[-1])), ours]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=3, callbacks=callbacks, **quiet).fit(model, loader(32), ckpt_path=path)


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations={"knob": tune.uniform(0, 1)}, synch=True
    )
    tune.Tuner(
        tune.with_parameters(trial, folder=FOLDER),
        param_space={"knob": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=scheduler, num_samples=2),
        run_config=tune.RunConfig("sweep", f"{FOLDER}/ray", failure_config=tune.FailureConfig(max_failures=1)),
    ).fit()
    for path in FOLDER.glob("starts-*"):
        report(starts=list(map(json.loads, path.read_text().splitlines())))
