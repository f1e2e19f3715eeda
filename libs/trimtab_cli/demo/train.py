"""Teaches a small network to tell three spirals apart, on several worker processes.

Data-parallel training in miniature: each worker takes its own batch, and all apply the mean of
their gradients. A larger batch is faster for each sample, but leaves fewer updates to learn from.
"""

import os

# Each worker is one core's worth. This must be said before NumPy loads.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import gc
import io
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trimtab

Array = NDArray[Any]

CLASSES = 3
WIDTHS = (2, 128, 128, CLASSES)
SHAPES = list(itertools.pairwise(WIDTHS))
WEIGHTS = sum((inputs + 1) * outputs for inputs, outputs in SHAPES)
LEARNING_RATE = 0.1
MOMENTUM = 0.9
STEPS_PER_CHECKPOINT = 100


def spirals(count: int, random: np.random.Generator, dtype: str) -> tuple[Array, Array]:
    labels = random.integers(CLASSES, size=count)
    radius = random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 7 * radius + random.normal(0, 0.2, count)
    points = 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points.astype(dtype), labels


def layers_of(flat: Array) -> Iterator[tuple[Array, Array]]:
    """Each layer's matrix and bias, as views of one vector."""
    start = 0
    for inputs, outputs in SHAPES:
        layer = flat[start : (start := start + (inputs + 1) * outputs)].reshape(-1, outputs)
        yield layer[:-1], layer[-1]


class Network:
    def __init__(self, dtype: str) -> None:
        self.weights: Array = np.zeros(WEIGHTS, dtype)
        self._layers = list(layers_of(self.weights))
        random = np.random.default_rng(0)
        for matrix, _ in self._layers:
            matrix[:] = random.normal(0, np.sqrt(2 / len(matrix)), matrix.shape)

    def forward(self, points: Array) -> list[Array]:
        """Every layer's input, and last the scores."""
        activations = [points]
        for number, (matrix, bias) in enumerate(self._layers, 1):
            output = activations[-1] @ matrix + bias
            activations.append(output if number == len(SHAPES) else np.maximum(output, 0))
        return activations

    def backward(self, activations: list[Array], labels: Array, gradient: Array) -> None:
        """Write the gradient of the cross-entropy into `gradient`."""
        *inputs, scores = activations
        error = np.exp(scores - scores.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error /= len(labels)
        steps = list(zip(inputs, self._layers, layers_of(gradient), strict=True))
        for given, (matrix, _), (matrix_gradient, bias_gradient) in reversed(steps):
            matrix_gradient[:], bias_gradient[:] = given.T @ error, error.sum(axis=0)
            error = (error @ matrix.T) * (given > 0)


def largest_weight(network: Network) -> float:
    """The sort of line that is added to look into something, and then forgotten."""
    return max(sorted(abs(float(weight)) for weight in np.tile(network.weights, 10)))


def work(rank: int, options: argparse.Namespace, shared: Any, together: Any, stop: Any) -> None:
    job = trimtab.init(rank=rank, world_size=options.workers)
    gradients = np.frombuffer(shared, options.dtype).reshape(options.workers, WEIGHTS)
    network, velocity = Network(options.dtype), np.zeros(WEIGHTS, options.dtype)
    random = np.random.default_rng([1, rank])
    loader = (spirals(options.batch, random, options.dtype) for _ in itertools.count())
    samples_per_step = options.batch * options.workers
    together.wait()
    started = time.perf_counter()
    for step, (points, labels) in enumerate(job.iterate(loader), 1):
        with job.step(work=options.batch):
            with job.forward():
                activations = network.forward(points)
                time.sleep(options.device_ms / 1000)
            with job.backward():
                network.backward(activations, labels, gradients[rank])
            if rank == 0 and step * samples_per_step >= options.samples:
                stop.value = options.until is None or options.until.exists()
            with job.communication("all_reduce"):
                together.wait()
                mean, is_last = gradients.mean(axis=0), stop.value
                together.wait()
            velocity = MOMENTUM * velocity - LEARNING_RATE * mean
            network.weights += velocity
        if rank == options.workers - 1 and options.slow_if and options.slow_if.exists():
            job.log(largest_weight=largest_weight(network))
        if rank == 0 and step % STEPS_PER_CHECKPOINT == 0:
            with job.checkpoint():
                np.save(io.BytesIO(), network.weights)
        if options.collect_every and step % options.collect_every == 0:
            gc.collect()
        if is_last:
            break
    if rank == 0:
        speed = step * samples_per_step / (time.perf_counter() - started)
        points, labels = spirals(5000, np.random.default_rng(2), options.dtype)
        accuracy = np.mean(network.forward(points)[-1].argmax(axis=1) == labels)
        print(f"steps={step} samples_per_s={speed:.0f} accuracy={accuracy:.3f}", flush=True)
    job.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64, help="samples for each worker's step")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--samples", type=int, default=100_000, help="how many to learn from")
    parser.add_argument("--until", type=Path, help="then go on until this file exists")
    parser.add_argument("--device-ms", type=float, default=0, help="stands in for an accelerator")
    parser.add_argument("--slow-if", type=Path, help="one worker is slow while this file exists")
    parser.add_argument("--collect-every", type=int, default=0, help="steps between gc.collect()s")
    options = parser.parse_args()
    if min(options.workers, options.batch) < 1:
        parser.error("--workers and --batch must be at least 1")
    fork = multiprocessing.get_context("fork")
    shared = fork.RawArray("b", options.workers * WEIGHTS * np.dtype(options.dtype).itemsize)
    arguments = (options, shared, fork.Barrier(options.workers, timeout=60), fork.RawValue("b"))
    workers = [
        fork.Process(target=work, args=(rank, *arguments), daemon=True)
        for rank in range(options.workers)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
