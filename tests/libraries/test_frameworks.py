"""Libraries that build the Trainer themselves."""

import darts
import darts.models
import gluonts.dataset.pandas
import gluonts.torch
import lightning as L
import neuralforecast
import numpy as np
import pandas as pd
import pytorch_forecasting
import pytorch_tabular
import pytorch_tabular.config
import pytorch_tabular.models
import torch

from tests.libraries.harness import QUIET, assert_exact


def waves(series=5, length=48):
    times = np.arange(length)
    parts = [{"unique_id": f"w{k}", "ds": times, "y": 3 + np.cos(times / (2 + k))} for k in range(series)]
    return pd.concat(map(pd.DataFrame, parts), ignore_index=True)


def numbers(frame):
    return torch.tensor(np.array(frame, dtype=float))


def test_neuralforecast_cross_validation(tmp_path):
    def script(callbacks):
        model = neuralforecast.models.NHITS(
            4, 8, max_steps=8, batch_size=2, mlp_units=3 * [[8, 8]], callbacks=callbacks(), **QUIET
        )
        return numbers(
            neuralforecast.NeuralForecast([model], freq=1).cross_validation(waves(), n_windows=3, refit=True)["NHITS"]
        )

    assert_exact(script, tmp_path, (1, 5), (3, 3))


def test_pytorch_forecasting(tmp_path):
    def script(callbacks):
        lengths = {"max_encoder_length": 6, "max_prediction_length": 3}
        data = pytorch_forecasting.TimeSeriesDataSet(
            waves(), "ds", "y", ["unique_id"], time_varying_unknown_reals=["y"], **lengths
        )
        model = pytorch_forecasting.TemporalFusionTransformer.from_dataset(data, hidden_size=4, attention_head_size=1)
        L.Trainer(max_epochs=2, callbacks=callbacks(), **QUIET).fit(model, data.to_dataloader(batch_size=32))
        return model.state_dict()

    # It makes a class at its first step, and would make it again.
    assert_exact(script, tmp_path, (1, 3), (1, 9), warns_of="module._output_class")


def test_darts(tmp_path):
    def script(callbacks):
        series = darts.TimeSeries.from_values(waves(1, 80)["y"].to_numpy("float32"))
        settings = {"callbacks": callbacks(), **QUIET}
        model = darts.models.TiDEModel(
            8, 4, hidden_size=8, n_epochs=3, batch_size=16, random_state=0, pl_trainer_kwargs=settings
        )
        return numbers(model.fit(series[:60], val_series=series[60:]).predict(4).values())

    assert_exact(script, tmp_path, (1, 3), (1, 8))


def test_gluonts(tmp_path):
    def script(callbacks):
        frame = waves().assign(ds=lambda rows: pd.Timestamp(2020, 1, 1) + pd.to_timedelta(rows["ds"], "D"))
        frame = frame.astype({"y": "float32"})
        data = gluonts.dataset.pandas.PandasDataset.from_long_dataframe(frame, "unique_id", "ds", target="y", freq="D")
        settings = {"max_epochs": 3, "callbacks": callbacks(), **QUIET}
        estimator = gluonts.torch.SimpleFeedForwardEstimator(
            4, 8, batch_size=4, num_batches_per_epoch=5, trainer_kwargs=settings
        )
        return estimator.train(data).network.state_dict()

    assert_exact(script, tmp_path, (1, 3), (1, 6), (1, 8), (1, 13))


def test_pytorch_tabular(tmp_path):
    def script(callbacks):
        frame = waves().rename(columns={"unique_id": "kind"})
        configs = pytorch_tabular.config
        model = pytorch_tabular.TabularModel(
            data_config=configs.DataConfig(["y"], ["ds"], ["kind"]),
            model_config=pytorch_tabular.models.CategoryEmbeddingModelConfig("regression", layers="8-8", dropout=0.2),
            optimizer_config=configs.OptimizerConfig(),
            trainer_config=configs.TrainerConfig(batch_size=32, max_epochs=3, accelerator="cpu", progress_bar="none"),
        )
        model.fit(frame, callbacks=callbacks())
        return numbers(model.predict(frame))

    assert_exact(script, tmp_path, (1, 3), (1, 10))
