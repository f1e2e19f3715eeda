"""A JAX loop with a jitted step, on a residual network over tokens."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from meter import GROWING_ROWS, VOCABULARY, Meter, parse_options
from text import History, augment, make_corpus

Parameters = dict[str, jax.Array]


def initialise(width: int, seed: int) -> Parameters:
    chance = np.random.default_rng(seed)
    shapes = {
        "tokens": (VOCABULARY, width),
        "up": (width, 4 * width),
        "down": (4 * width, width),
        "head": (width, VOCABULARY),
    }
    return {
        name: jnp.asarray(chance.normal(0, 0.02, shape).astype(np.float32))
        for name, shape in shapes.items()
    }


def token_loss(parameters: Parameters, tokens: jax.Array) -> jax.Array:
    hidden = parameters["tokens"][tokens[:, :-1]]
    hidden += jax.nn.relu(hidden @ parameters["up"]) @ parameters["down"]
    scores = jax.nn.log_softmax(hidden @ parameters["head"])
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


@jax.jit
def train_step(parameters: Parameters, tokens: jax.Array) -> tuple[Parameters, jax.Array]:
    loss, gradients = jax.value_and_grad(token_loss)(parameters, tokens)
    return jax.tree.map(lambda value, slope: value - 0.1 * slope, parameters, gradients), loss


validation_loss = jax.jit(token_loss)


def evaluate(parameters: Parameters, batches: np.ndarray) -> float:
    return float(np.mean([validation_loss(parameters, tokens) for tokens in batches]))


def weight_norm(parameters: Parameters) -> float:
    norm = jax.jit(lambda tree: jnp.sqrt(sum(jnp.vdot(x, x) for x in jax.tree.leaves(tree))))
    return float(norm(parameters))


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    parameters, history = initialise(options.width, options.seed), History(meter)
    corpus, chance = make_corpus(2048, options.seed), np.random.default_rng(options.seed)
    validation = make_corpus(4 * 16, seed=999)[:, :65].reshape(4, 16, 65)
    evaluate(parameters, validation)
    if options.inputs == "larger":
        # Compiled ahead, or in so short a run the planned sizes would be a fault.
        for rows in GROWING_ROWS:
            train_step.lower(parameters, corpus[:rows, :65]).compile()
    unpadded = itertools.cycle(itertools.product((16, 15, 17), range(63, 40, -1)))
    while not meter.is_over:
        is_unpadded = meter.is_due("new_shapes")
        rows, length = next(unpadded) if is_unpadded else meter.shape()
        tokens = corpus[chance.integers(len(corpus), size=rows), : length + 1]
        for _ in meter.rounds("slow_getitem"):
            tokens[0] = augment(tokens[0])
        meter.begin()
        parameters, loss = train_step(parameters, tokens)
        meter.end(rows * length, float(loss), blame_excess=is_unpadded)
        for _ in meter.rounds("jit_in_loop"):
            weight_norm(parameters)
        if meter.has("growing_history"):
            history.update(tokens[:, :-1].ravel().tolist(), tokens[:, 1:].ravel().tolist())
        if meter.every(options.eval_every):
            print(f"step {meter.steps}: validation loss {evaluate(parameters, validation):.3f}")
        if meter.every(options.save_every):
            (options.out / "last.pickle").write_bytes(pickle.dumps(jax.device_get(parameters)))


if __name__ == "__main__":
    main()
