"""A NumPy loop with marked steps, whose regressions are in functions that it has always had."""

import time

import numpy as np
from meter import ROWS, VOCABULARY, Meter, parse_options
from text import augment, make_corpus

import trimtab


def fetch(corpus: np.ndarray, step: int, meter: Meter) -> np.ndarray:
    """The sleep stands for a request to a store."""
    time.sleep(0.004)
    for _ in meter.rounds("slow_store"):
        time.sleep(0.002)
    return corpus[step % 8 :: 8]


def count_tokens(rows: np.ndarray, meter: Meter) -> np.ndarray:
    noisy = [augment(row) for row in rows]
    for _ in meter.rounds("more_augmentation"):
        noisy[0] = augment(rows[0])
    return np.stack([np.bincount(row, minlength=VOCABULARY) for row in noisy]).astype(np.float32)


def project(counts: np.ndarray, weights: np.ndarray, meter: Meter) -> np.ndarray:
    hidden = counts
    for _ in range(20 * meter.options.layers):
        hidden = np.tanh(hidden @ weights)
    for _ in meter.rounds("more_layers"):
        hidden = np.tanh(hidden @ weights)
    return hidden


def main() -> None:
    options = parse_options()
    meter, job = Meter(options), trimtab.init()
    corpus = make_corpus(32 * ROWS, options.seed)
    weights = np.random.default_rng(options.seed).normal(0, 0.1, (VOCABULARY, VOCABULARY))
    weights, counts = weights.astype(np.float32), count_tokens(corpus[::8], meter)
    while not meter.is_over:
        meter.begin()
        with job.step(work=len(counts)):
            if not options.preloaded:
                counts = count_tokens(fetch(corpus, meter.steps, meter), meter)
            project(counts, weights, meter)
        meter.end(len(counts))


if __name__ == "__main__":
    main()
