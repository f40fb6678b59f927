"""python hydra_sweep.py --multirun +dirpath=s3://my-bucket/runs +rate=0.1,0.01

Run the same command again after a kill. Finished trials come back at once, and the interrupted one continues.
"""

import hydra
import lightning as L
import torch

from lightning_preempt import PreemptCheckpoint


class Regression(L.LightningModule):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@hydra.main(version_base=None)
def main(config) -> None:
    L.seed_everything(0)
    model, data = Regression(config.rate), torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True)
    preempt = PreemptCheckpoint(config.dirpath, every_n_train_steps=5)  # In the trial, so that it gets its number.
    L.Trainer(max_epochs=3, callbacks=[preempt], enable_checkpointing=False, logger=False).fit(model, data)
    print(f"rate {config.rate}: {model.layer.weight.tolist()}")


if __name__ == "__main__":
    main()
