"""Hugging Face's Trainer, on a small Llama."""

from typing import Any

import numpy as np
import torch
from chores import Monitor
from loading import Batch, Collator, Documents, rows_loaded, validation_rows
from meter import LONGEST, ROWS, VOCABULARY, Meter, parse_options
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
)


class Progress(TrainerCallback):
    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.monitor = Monitor(meter)
        self.work = 0
        meter.blames_gaps |= meter.options.fault in ("evaluation", "saves")

    def note_work(self, model: Any, positional: Any, named: Batch) -> None:
        self.work = named["input_ids"].numel()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.meter.begin()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **others: Any) -> None:
        meter = self.meter
        meter.end(self.work)
        self.monitor.watch_model(others["model"])
        control.should_evaluate |= meter.is_due("evaluation")
        control.should_save |= meter.is_due("saves")
        control.should_training_stop |= meter.is_over


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=4,
        max_position_embeddings=LONGEST,
    )
    arguments = TrainingArguments(
        output_dir=str(options.out / "trainer"),
        use_cpu=True,
        max_steps=100_000,
        per_device_train_batch_size=rows_loaded(meter),
        per_device_eval_batch_size=ROWS,
        dataloader_num_workers=options.workers,
        eval_strategy="steps" if options.eval_every else "no",
        eval_steps=options.eval_every or None,
        save_strategy="steps" if options.save_every else "no",
        save_steps=options.save_every,
        save_total_limit=2,
        logging_steps=50,
        remove_unused_columns=False,
        report_to="none",
        disable_tqdm=True,
        seed=options.seed,
    )
    collator = Collator(meter)

    def collate(rows: list[np.ndarray]) -> Batch:
        tokens = collator(rows)["input_ids"]
        return {"input_ids": tokens, "labels": tokens}

    model, progress = LlamaForCausalLM(config), Progress(meter)
    model.register_forward_pre_hook(progress.note_work, with_kwargs=True)
    Trainer(
        model=model,
        args=arguments,
        data_collator=collate,
        train_dataset=Documents(meter),
        eval_dataset=validation_rows(meter),
        callbacks=[progress],
    ).train()


if __name__ == "__main__":
    main()
