"""Batch inference with the Trainer."""

import sys

import torch
import transformers as hf


class Report(hf.TrainerCallback):
    def on_prediction_step(self, args, state, control, **kwargs):
        if "--slow" in sys.argv:
            audit()


def audit():
    return sum(i * i for i in range(2_000_000))


hf.set_seed(0)
config = hf.BertConfig(
    vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
)
arguments = hf.TrainingArguments("out", disable_tqdm=True, use_cpu=True, report_to=[])
trainer = hf.Trainer(hf.BertForSequenceClassification(config), arguments, callbacks=[Report()])
examples = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(100, (320, 16))]
print("loss", trainer.predict(examples).metrics["test_loss"].hex())
print(sorted(vars(trainer)))
