"""The real clients: MLflow on a local store, and W&B offline."""

import os
import signal

import mlflow
import mlflow.store.tracking.sqlalchemy_store
import pytest
import wandb
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from tests.support.processes import Launch, note
from tests.support.training import At, Model, Script, kill_at, loader


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))


class WithOutputFolder(Model):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()


def attempt(make_logger, *callbacks, folds=1, **options):
    def main():
        for fold in range(folds):
            script = Script(lambda: WithOutputFolder(f"/scratch/{os.getpid()}"), trainer={"log_every_n_steps": 1})
            script.trainer["logger"] = make_logger()
            script.main("store", *callbacks * (fold == folds - 1), every_n_train_steps=3, **options)
            wandb.finish()

    return Launch(main)


def mlflow_logger(**options):
    return MLFlowLogger("mine", tracking_uri=f"sqlite:///{os.getcwd()}/mlflow.db", **options)


def mlflow_runs():
    def main():
        client = mlflow.MlflowClient(f"sqlite:///{os.getcwd()}/mlflow.db")
        runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id], order_by=["start_time"])
        curves = [[each.step for each in client.get_metric_history(run.info.run_id, "loss_step")] for run in runs]
        note("runs", [[run.info.status, sorted(curve)] for run, curve in zip(runs, curves, strict=True)])

    return Launch(main).ok()["runs"]


@pytest.mark.parametrize("folds", [1, 2])
def test_mlflow_has_one_finished_run_for_each_fold_with_each_step_once(folds):
    attempt(mlflow_logger, kill_at(5), folds=folds).killed()
    attempt(mlflow_logger, At(8, lambda _: os.kill(os.getpid(), 15)), folds=folds).ends_with(143)
    assert attempt(mlflow_logger, folds=folds).ok()["start"] == 8
    assert mlflow_runs() == [["FINISHED", list(range(12))]] * folds


def test_mlflow_logger_that_the_folds_share_loses_no_point():
    def shared(*callbacks):
        def main():
            logger = mlflow_logger()
            for fold in range(2):
                script = Script(
                    train=lambda fold=fold: loader(16 + fold), trainer={"log_every_n_steps": 1, "logger": logger}
                )
                script.trainer["limit_train_batches"] = 4
                script.main("store", *callbacks * fold, every_n_train_steps=3)

        return Launch(main)

    shared(kill_at(5)).killed()
    assert shared().ok()["start"] == 3
    assert mlflow_runs() == [["FINISHED", sorted([*range(12)] * 2)]]


def test_mlflow_run_stays_finished_when_a_launch_is_refused():
    def with_hyperparameter(value):
        def make():
            (model := Model()).save_hyperparameters({"rate": value})
            return model

        return Script(make, trainer=lambda: {"logger": mlflow_logger(), "log_every_n_steps": 1}).launch("store")

    with_hyperparameter(1).ok()
    assert "rate" in with_hyperparameter(2).ends_with(1).output
    assert mlflow_runs() == [["FINISHED", list(range(12))]]


def test_mlflow_run_that_is_gone_is_replaced():
    attempt(mlflow_logger, kill_at(5)).killed()
    os.remove("mlflow.db")
    assert "starts a new run" in attempt(mlflow_logger, kill_at(8)).killed().output
    attempt(mlflow_logger).ok()
    assert mlflow_runs() == [["FINISHED", list(range(3, 12))]]


def test_mlflow_run_that_the_user_gives_stands():
    def own_run():
        return mlflow_logger(run_id=mlflow_logger().run_id)

    attempt(mlflow_logger, kill_at(5)).killed()
    assert "MLFlowLogger" not in attempt(own_run).ok().output
    assert [curve[0] for _, curve in mlflow_runs()] == [0, 3]


def wandb_logger(**options):
    quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    return WandbLogger(project="mine", offline=True, settings=quiet, **options)


def wandb_runs(folder):
    return {path.stem.removeprefix("run-") for path in folder.glob("wandb/offline-run-*/run-*.wandb")}


def test_wandb_has_one_run_until_the_job_starts_over(tmp_path):
    attempt(wandb_logger, kill_at(5)).killed()
    attempt(wandb_logger, kill_at(8)).killed()
    assert attempt(wandb_logger).ok()["start"] == 6
    assert len(wandb_runs(tmp_path)) == 1
    attempt(wandb_logger, kill_at(5), auto_resume=False).killed()
    attempt(wandb_logger).ok()
    assert len(wandb_runs(tmp_path)) == 2


def test_wandb_run_that_was_deleted_does_not_block_the_retry(tmp_path, monkeypatch):
    attempt(wandb_logger, kill_at(5)).killed()
    deleted, init = wandb_runs(tmp_path), wandb.init

    def as_the_server_does(**options):
        if options["id"] in deleted:
            raise wandb.errors.CommError("previously created and deleted")
        return init(**options)

    monkeypatch.setattr(wandb, "init", as_the_server_does)
    run = attempt(wandb_logger).ok()
    assert (run["start"], "starts a new run" in run.output, len(wandb_runs(tmp_path))) == (3, True, 2)


def test_wandb_outage_at_a_resume_is_waited_for_and_starts_no_new_run(tmp_path, monkeypatch):
    attempt(wandb_logger, kill_at(5)).killed()
    errors, init = [wandb.errors.CommError("timed out")] * 2, wandb.init

    def away_at_first(**options):
        if errors:
            raise errors.pop()
        return init(**options)

    monkeypatch.setattr(wandb, "init", away_at_first)
    assert (attempt(wandb_logger).ok()["start"], len(wandb_runs(tmp_path))) == (3, 1)


def test_wandb_hears_of_a_preemption_so_that_a_sweep_requeues_the_run(monkeypatch):
    monkeypatch.setattr(wandb.Run, "mark_preempting", lambda run: note("preempting"))
    assert "preempting" in attempt(wandb_logger, At(5, lambda _: signal.raise_signal(signal.SIGTERM))).ends_with(143)
    assert "preempting" not in attempt(wandb_logger).ok()


def test_wandb_id_that_the_user_gives_stands(tmp_path):
    attempt(wandb_logger, kill_at(5)).killed()
    attempt(lambda: wandb_logger(id="mine")).ok()
    assert "mine" in wandb_runs(tmp_path)


@pytest.mark.parametrize(
    ("make", "fix"), [(wandb_logger, "id=lightning_preempt.job_id()"), (mlflow_logger, "on_fit_start")]
)
def test_logger_that_has_started_before_fit_gets_a_warning_with_the_fix(make, fix):
    def started():
        (logger := make()).log_hyperparams({"early": 1})
        return logger

    attempt(started, kill_at(5)).killed()
    assert fix in attempt(started).ok().output
