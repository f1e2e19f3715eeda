"""A JAX loop with a jitted step."""

import itertools

import jax
import numpy as np
from common import CLASSES, ROWS, SIDE, Pictures, Progress, parse_options

_WIDTHS = (3 * SIDE * SIDE, 768, 768, 768, CLASSES)


def loss_of(layers: list[jax.Array], hidden: jax.Array, labels: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        hidden = jax.nn.gelu(hidden @ layer)
    scores = jax.nn.log_softmax(hidden @ layers[-1])
    return -(scores * jax.nn.one_hot(labels, CLASSES)).sum() / ROWS


@jax.jit
def train_step(
    layers: list[jax.Array], pixels: jax.Array, labels: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    loss, slopes = jax.value_and_grad(loss_of)(layers, pixels, labels)
    return [layer - 0.01 * slope for layer, slope in zip(layers, slopes, strict=True)], loss


def main() -> None:
    options, chance = parse_options(), np.random.default_rng(0)
    if options.debug:
        jax.config.update("jax_disable_jit", True)
    shapes = itertools.pairwise(_WIDTHS)
    layers = [jax.numpy.asarray(chance.normal(0, 0.02, shape), "float32") for shape in shapes]
    pictures, progress, losses = Pictures(options), Progress(options), []
    for first in range(0, len(pictures), ROWS):
        batch = [pictures[index] for index in range(first, first + ROWS)]
        pixels = np.stack([each["pixel_values"].ravel() for each in batch])
        layers, loss = train_step(layers, pixels, np.array([each["labels"] for each in batch]))
        losses.append(float(loss))
        progress.step_ended()
    np.savez("last.npz", *layers)


if __name__ == "__main__":
    main()
