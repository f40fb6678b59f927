"""Libraries that feed a Trainer."""

import datasets
import lightning as L
import litdata
import numpy as np
import pytest
import torch
import webdataset
from monai import data as monai_data
from monai import transforms
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.nn import GCN, global_mean_pool
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.libraries.harness import QUIET, assert_exact
from tests.support.training import Model, Samples

ROWS = Samples(80).features


def fit(model, data, callbacks, **settings):
    L.Trainer(max_epochs=3, callbacks=callbacks(), enable_checkpointing=False, **QUIET, **settings).fit(model, data)
    return model.state_dict()


def rows(samples):
    return ROWS[[int(sample["row"]) for sample in samples]]


class SetsEpoch(Model):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 0), (StatefulDataLoader, 2)])
@pytest.mark.parametrize("shuffled", [True, False])
def test_datasets_streaming(tmp_path, kind, workers, shuffled):
    def script(callbacks):
        stream = datasets.Dataset.from_dict({"row": range(80)}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=0, buffer_size=16) if shuffled else stream
        return fit(SetsEpoch(), kind(stream, batch_size=4, num_workers=workers, collate_fn=rows), callbacks)

    assert_exact(script, tmp_path, (1, 2), (1, 9), (1, 21), (1, 38))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_webdataset(tmp_path, options):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=8, verbose=0) as shards:
        for row in range(80):
            shards.write({"__key__": str(row), "row": str(row)})

    def script(callbacks):
        stream = webdataset.WebDataset(str(tmp_path / "{0..9}.tar"), shardshuffle=10, detshuffle=True, seed=2)
        return fit(Model(), DataLoader(stream, batch_size=4, collate_fn=rows, **options), callbacks)

    assert_exact(script, tmp_path, (1, 7), (1, 26), (1, 47))


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata(tmp_path, workers):
    cache = litdata.streaming.Cache(str(tmp_path / "chunks"), chunk_size=8)
    for row in range(80):
        cache[row] = {"row": row}
    cache.done()
    cache.merge()

    def script(callbacks):
        stream = litdata.StreamingDataset(str(tmp_path / "chunks"), shuffle=True)
        return fit(
            Model(), litdata.StreamingDataLoader(stream, batch_size=4, num_workers=workers, collate_fn=rows), callbacks
        )

    assert_exact(script, tmp_path, (1, 7), (1, 12), (1, 21), (1, 33))


class OnDicts(Model):
    def loss(self, batch):
        return super().loss(torch.as_tensor(batch["image"]).as_subclass(torch.Tensor).flatten(1))


@pytest.mark.parametrize("workers", [0, 2])
def test_monai(tmp_path, workers):
    def script(callbacks):
        augment = transforms.Compose(
            [transforms.RandGaussianNoised("image", prob=0.7), transforms.RandFlipd("image", 0.5)]
        )
        augment.set_random_state(0)
        data = monai_data.CacheDataset([{"image": row[None].numpy()} for row in ROWS[:32]], augment, progress=False)
        return fit(OnDicts(), monai_data.DataLoader(data, batch_size=4, shuffle=True, num_workers=workers), callbacks)

    assert_exact(script, tmp_path, (1, 4), (1, 13))


class GraphModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = GCN(5, 8, 2, 1, dropout=0.3, norm="batch_norm")

    def training_step(self, graphs):
        return global_mean_pool(self.network(graphs.x, graphs.edge_index), graphs.batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def test_torch_geometric(tmp_path):
    def script(callbacks):
        graphs = [Data(nodes, torch.from_numpy(np.random.randint(4, size=(2, 6)))) for nodes in ROWS.split(4)]
        return fit(GraphModel(), LightningDataset(graphs, batch_size=4), callbacks)

    assert_exact(script, tmp_path, (1, 3), (1, 8))
