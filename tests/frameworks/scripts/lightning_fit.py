"""Lightning's `fit`, with accumulation, a sanity check, validation, saves and a callback."""

import pickle
import sys
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        print("loss", self.training_step(batch, index).item().hex())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Report(lightning.Callback):
    # Lightning calls this one from within the optimizer's closure.
    def on_before_optimizer_step(self, trainer, module, optimizer):
        if "--slow" in sys.argv:
            audit()

    def on_train_epoch_end(self, trainer, module):
        Path("callbacks.pickle").write_bytes(pickle.dumps(trainer.callbacks))


def audit():
    return sum(i * i for i in range(2_000_000))


def batches(count):
    return DataLoader(TensorDataset(torch.randn(8 * count, 32), torch.randn(8 * count, 1)), 8)


torch.manual_seed(0)
model, held_out = Regression(), batches(10)
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    callbacks=[Report()],
    enable_progress_bar=False,
    enable_model_summary=False,
    logger=False,
)
Path("trainer.pickle").write_bytes(pickle.dumps(trainer))
trainer.validate(model, held_out, verbose=False)
trainer.fit(model, batches(39), held_out)
trainer.validate(model, held_out, verbose=False)
print([type(callback).__name__ for callback in trainer.callbacks])
