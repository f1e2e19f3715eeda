"""Work on tokens that needs no framework."""

import json
import random
import time

import numpy as np
from meter import LONGEST, VOCABULARY, Meter

_INDEX = json.dumps({f"shard-{n}.bin": {"offset": n * 4096, "rows": n % 97} for n in range(4000)})


def make_corpus(rows: int, seed: int) -> np.ndarray:
    """Random walks over the vocabulary, which a model can learn."""
    strides = np.random.default_rng(seed).integers(1, 8, size=(rows, LONGEST + 1))
    return strides.cumsum(axis=1) % VOCABULARY


def augment(tokens: np.ndarray) -> np.ndarray:
    noisy = tokens.copy()
    for position in range(1, len(noisy)):
        draw = random.random()
        if draw < 0.02:
            noisy[position] = random.randrange(VOCABULARY)
        elif draw < 0.04:
            noisy[position - 1], noisy[position] = noisy[position], noisy[position - 1]
        else:
            noisy[position] = int(noisy[position]) % VOCABULARY
    return noisy


def load_index() -> list[int]:
    return sorted(entry["offset"] for entry in json.loads(_INDEX).values() if entry["rows"])


def bucket_by_length(corpus: np.ndarray) -> list[int]:
    lengths = [sum(1 for token in row if token != 0) for row in corpus[:256]]
    return sorted(range(len(lengths)), key=lengths.__getitem__)


def running_accuracy(predictions: list[int], labels: list[int]) -> float:
    return sum(a == b for a, b in zip(predictions, labels, strict=True)) / len(labels)


class History:
    """Keeps every prediction. Its cost grows from nothing to twice the fault's size."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.predictions: list[int] = []
        self.labels: list[int] = []
        self.seconds_each = 1e-7

    def update(self, predictions: list[int], labels: list[int]) -> float:
        meter = self.meter
        wanted = 2 * meter.options.size * meter.pace * meter.progress / self.seconds_each
        copies = max(1, min(20, int((wanted - len(self.labels)) / len(labels))))
        self.predictions += predictions * copies
        self.labels += labels * copies
        began = time.perf_counter()
        accuracy = running_accuracy(self.predictions, self.labels)
        seconds = time.perf_counter() - began
        self.seconds_each += (seconds / len(self.labels) - self.seconds_each) / 5
        meter.charge(seconds)
        return accuracy
