"""Lightning, which starts any further ranks itself."""

import lightning
import mishaps
import samples
import torch
from story import OPTIONS, wait_for_device


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = samples.Classifier()

    def training_step(self, batch, index):
        wait_for_device()
        return self.model(**batch)["loss"]

    def on_train_batch_end(self, outputs, batch, index):
        mishaps.after_step(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=OPTIONS.spawn or 1,
        strategy="ddp" if OPTIONS.spawn else "auto",
        max_steps=OPTIONS.steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Task(), samples.loader())
