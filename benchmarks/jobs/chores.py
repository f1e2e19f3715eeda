"""What PyTorch scripts do between steps."""

import copy
import gc
import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loading import Batch
from meter import Meter
from model import token_loss
from text import History
from torch import nn


def evaluate(model: nn.Module, batches: Iterable[Batch]) -> float:
    model.eval()
    with torch.no_grad():
        losses = [token_loss(model(each["input_ids"]), each["labels"]).item() for each in batches]
    model.train()
    return sum(losses) / len(losses)


def save_compressed(state: dict[str, Any], path: Path) -> None:
    with gzip.open(path, "wb") as file:
        torch.save(state, file)


def update_average(average: dict[str, torch.Tensor], model: nn.Module) -> None:
    for name, value in copy.deepcopy(model).state_dict().items():
        average[name] = 0.99 * average.get(name, value) + 0.01 * value


def log_histograms(model: nn.Module, path: Path) -> None:
    histograms = {
        name: np.histogram(weights.detach().numpy(), bins=64)[0].tolist()
        for name, weights in model.named_parameters()
    }
    with path.open("a") as file:
        file.write(json.dumps(histograms) + "\n")


def token_accuracy(logits: torch.Tensor, labels: torch.Tensor) -> float:
    right = 0
    for row in range(4):
        for position in range(labels.shape[1]):
            right += logits[row, position].argmax().item() == labels[row, position].item()
    return right / (4 * labels.shape[1])


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Monitor:
    """The chores that go in a loop's body or in a callback alike."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.average: dict[str, torch.Tensor] = {}
        self.history = History(meter)

    def watch_model(self, model: nn.Module) -> None:
        meter = self.meter
        for _ in meter.rounds("weight_average"):
            update_average(self.average, model)
        for _ in meter.rounds("histograms"):
            log_histograms(model, meter.options.out / f"histograms-{meter.rank}.jsonl")
        for _ in meter.rounds("gc_collect"):
            free_memory()

    def watch_outputs(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        for _ in self.meter.rounds("python_metric"):
            self.accuracy = token_accuracy(logits, labels)
        if self.meter.has("growing_history"):
            predictions = logits.argmax(-1).flatten().tolist()
            self.accuracy = self.history.update(predictions, labels.flatten().tolist())
