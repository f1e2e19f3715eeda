"""Hugging Face's Trainer."""

import mishaps
import samples
from story import OPTIONS, wait_for_device
from transformers import Trainer, TrainerCallback, TrainingArguments


class Chores(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        wait_for_device()
        mishaps.after_step(state.global_step)


if __name__ == "__main__":
    mishaps.at_start_up()
    arguments = TrainingArguments(
        "output",
        max_steps=OPTIONS.steps,
        per_device_train_batch_size=samples.BATCH,
        dataloader_num_workers=OPTIONS.workers,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    data = samples.Samples()
    Trainer(samples.Classifier(), arguments, train_dataset=data, callbacks=[Chores()]).train()
