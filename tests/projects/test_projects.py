"""Open-source projects, set up as their own tutorials do, with the sizes of data that they default to."""

import importlib
import itertools

import lightning as L
import pytest
import torch

from tests.libraries.harness import QUIET, assert_exact

QUIET = {**QUIET, "enable_checkpointing": False}


def test_scvi_tools(tmp_path):
    def script(callbacks):
        import scvi

        scvi.settings.seed = 1
        cells = scvi.data.synthetic_iid()
        scvi.model.SCVI.setup_anndata(cells, batch_key="batch")
        model = scvi.model.SCVI(cells)
        model.train(4, accelerator="cpu", check_val_every_n_epoch=1, enable_progress_bar=False, callbacks=callbacks())
        return torch.from_numpy(model.get_latent_representation())

    assert_exact(script, tmp_path, (1, 2), (1, 7), (1, 11))


def test_chemprop(tmp_path):
    def script(callbacks):
        from chemprop import data, models, nn

        smiles = ["C" + "".join(atoms) for atoms in itertools.product("CNO", repeat=5)]
        points = [data.MoleculeDatapoint.from_smi(each, torch.tensor([each.count("O") / 2]).numpy()) for each in smiles]
        train, val = data.MoleculeDataset(points[:200]), data.MoleculeDataset(points[200:])
        val.normalize_targets(scaler := train.normalize_targets())
        head = nn.RegressionFFN(output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
        model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), head, batch_norm=True)
        loaders = data.build_dataloader(train), data.build_dataloader(val, shuffle=False)
        L.Trainer(max_epochs=4, callbacks=callbacks(), **QUIET).fit(model, *loaders)
        return model.state_dict()

    assert_exact(script, tmp_path, (1, 3), (1, 9), (1, 14))


@pytest.mark.parametrize("solver", ["PhysicsInformedSingleModelSolver", "SelfAdaptivePhysicsInformedSolver"])
def test_pina(solver, tmp_path):
    def script(callbacks):
        from pina import Trainer
        from pina.model import FeedForward
        from pina.problem.zoo import Poisson2DSquareProblem

        problem = Poisson2DSquareProblem()
        problem.discretise_domain(100)
        model = getattr(importlib.import_module("pina.solver"), solver)(problem, FeedForward(2, 1))
        Trainer(model, max_epochs=4, batch_size=32, callbacks=callbacks(), **QUIET).train()
        return model.state_dict()

    assert_exact(script, tmp_path, (1, 3), (1, 6), (1, 11))


def test_rl4co(tmp_path):
    """It draws 100,000 instances for each epoch."""

    def script(callbacks):
        from rl4co.envs import TSPEnv
        from rl4co.models import AttentionModel
        from rl4co.utils import RL4COTrainer

        problem = TSPEnv(generator_params={"num_loc": 10})
        options = {"batch_size": 16, "policy_kwargs": {"num_encoder_layers": 1}}
        model = AttentionModel(problem, baseline="exponential", **options)
        limits = {"max_epochs": 3, "limit_train_batches": 4, "limit_val_batches": 1, "precision": "32-true"}
        RL4COTrainer(callbacks=callbacks(), **limits, **QUIET).fit(model)
        return model.policy.state_dict()

    assert_exact(script, tmp_path, (1, 3), (1, 7), (1, 11))


def test_mlcolvar(tmp_path):
    """It has a loader of its own, and sets its normalization from the data."""

    def script(callbacks):
        from mlcolvar.cvs import VariationalAutoEncoderCV
        from mlcolvar.data import DictDataset, DictModule
        from mlcolvar.utils.trainer import MetricsCallback

        data = DictModule(DictDataset({"data": torch.randn(2000, 8)}), batch_size=400)
        model, metrics = VariationalAutoEncoderCV(2, [8, 16]), MetricsCallback()
        L.Trainer(max_epochs=4, callbacks=[metrics, *callbacks()], **QUIET).fit(model, data)
        return [model.state_dict(), metrics.metrics]

    assert_exact(script, tmp_path, (1, 3), (1, 9), (1, 14))
