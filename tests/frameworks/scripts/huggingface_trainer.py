"""A small BERT under the Trainer, with accumulation, evaluation, saves and a callback."""

import sys

import torch
import transformers as hf


class Report(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if "--slow" in sys.argv:
            audit()

    def on_log(self, args, state, control, logs, **kwargs):
        for key in ("loss", "eval_loss"):
            if key in logs:
                print("loss", float(logs[key]).hex())


def audit():
    return sum(i * i for i in range(2_000_000))


def examples(count):
    tokens = torch.randint(100, (count, 16))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


hf.set_seed(0)
hf.logging.disable_progress_bar()
config = hf.BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
arguments = hf.TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=5,
    eval_strategy="epoch",
    eval_on_start=True,
    save_strategy="epoch",
    disable_tqdm=True,
    use_cpu=True,
    report_to=[],
)
trainer = hf.Trainer(
    hf.BertForSequenceClassification(config),
    arguments,
    # An odd number of batches, so each epoch's last step has only one.
    train_dataset=examples(156),
    eval_dataset=examples(64),
    callbacks=[Report()],
)
trainer.remove_callback(hf.PrinterCallback)
trainer.train()
trainer.evaluate()
trainer.predict(examples(32))
print(trainer.callback_handler.callback_list)
