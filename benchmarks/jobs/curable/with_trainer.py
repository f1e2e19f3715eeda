"""Hugging Face's Trainer, on a small vision transformer."""

from typing import Any

import torch
import transformers
from common import CLASSES, ROWS, SIDE, Pictures, Progress, parse_options


class Report(transformers.TrainerCallback):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.progress.step_ended()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    config = transformers.ViTConfig(
        image_size=SIDE,
        patch_size=4,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_labels=CLASSES,
    )
    arguments = transformers.TrainingArguments(
        output_dir="trainer",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=ROWS,
        dataloader_num_workers=options.workers,
        save_steps=100,
        save_total_limit=1,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model=transformers.ViTForImageClassification(config),
        args=arguments,
        train_dataset=Pictures(options),
        callbacks=[Report(Progress(options))],
    ).train()


if __name__ == "__main__":
    main()
