"""A Lightning module, with Lightning's own logger and checkpoints."""

from typing import Any

import lightning
import torch
from common import ROWS, Pictures, Progress, parse_options
from network import classifier
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.model, self.progress = classifier(), progress

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.model(batch["pixel_values"]), batch["labels"])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.progress.step_ended()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    loader = DataLoader(Pictures(options), ROWS, shuffle=True, num_workers=options.workers)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        enable_progress_bar=False,
        detect_anomaly=bool(options.debug),
    )
    trainer.fit(Module(Progress(options)), loader)


if __name__ == "__main__":
    main()
