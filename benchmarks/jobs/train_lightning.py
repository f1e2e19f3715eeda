"""A Lightning module with a callback."""

from typing import Any

import lightning
import torch
from chores import Monitor
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from loading import Batch, training_loader, validation_loader
from meter import Meter, parse_options
from model import LanguageModel, token_loss


class Module(lightning.LightningModule):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids)

    def training_step(self, batch: Batch) -> Batch:
        logits = self(batch["input_ids"])
        loss = token_loss(logits, batch["labels"])
        self.log("loss", loss)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch: Batch) -> None:
        self.log("validation_loss", token_loss(self(batch["input_ids"]), batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class Progress(lightning.Callback):
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.monitor = Monitor(meter)
        meter.blames_gaps |= meter.options.fault == "evaluation"

    def on_train_batch_start(self, *_: Any) -> None:
        self.meter.begin()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: Module, outputs: Batch, batch: Batch, index: int
    ) -> None:
        self.meter.end(batch["input_ids"].numel(), outputs["loss"].item())
        self.monitor.watch_outputs(outputs["logits"], batch["labels"])
        self.monitor.watch_model(module.model)
        trainer.should_stop = self.meter.is_over


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    callbacks: list[lightning.Callback] = [Progress(meter)]
    if options.save_every:
        callbacks.append(ModelCheckpoint(options.out, every_n_train_steps=options.save_every))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=-1,
        callbacks=callbacks,
        logger=CSVLogger(options.out),
        enable_checkpointing=bool(options.save_every),
        enable_progress_bar=False,
        enable_model_summary=False,
        val_check_interval=options.eval_every or None,
        check_val_every_n_epoch=None if options.eval_every else 1,
        detect_anomaly=meter.has("anomaly_detection"),
    )
    validation = validation_loader(meter) if options.eval_every else None
    trainer.fit(Module(LanguageModel(meter)), training_loader(meter), validation)


if __name__ == "__main__":
    main()
