"""Batch inference with Lightning, under its older name."""

import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def predict_step(self, batch, index):
        return self.layers(batch)


class Report(pl.Callback):
    def on_predict_batch_end(self, *arguments):
        if "--slow" in sys.argv:
            audit()


def audit():
    return sum(i * i for i in range(2_000_000))


torch.manual_seed(0)
trainer = pl.Trainer(
    accelerator="cpu", callbacks=[Report()], enable_progress_bar=False, logger=False
)
outputs = trainer.predict(Regression(), DataLoader(torch.randn(320, 32), 8))
print("loss", torch.cat(outputs).square().mean().item().hex())
