"""A JAX loop with donated buffers, a compiled helper, and evaluation before and within training."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

optimizer = optax.adam(1e-3)


def loss_of(parameters, x, y):
    hidden = jnp.tanh(x @ parameters["first"] + parameters["bias"])
    return jnp.mean((hidden @ parameters["second"] - y) ** 2)


@partial(jax.jit, donate_argnums=(0, 1))
def update(parameters, state, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(parameters, x, y)
    changes, state = optimizer.update(gradients, state)
    return optax.apply_updates(parameters, changes), state, loss


@jax.jit
def add_noise(key, x):
    key, now = jax.random.split(key)
    return key, x + 0.1 * jax.random.normal(now, x.shape)


measure = jax.jit(loss_of)


def audit():
    return sum(i * i for i in range(2_000_000))


def main():
    random = partial(np.random.default_rng(0).standard_normal, dtype="float32")
    shapes = {"first": (32, 64), "bias": (64,), "second": (64, 1)}
    parameters = {name: jnp.asarray(random(shape)) for name, shape in shapes.items()}
    state, key = optimizer.init(parameters), jax.random.key(0)
    for step in range(40):
        if step % 15 == 0:
            losses = [measure(parameters, random((16, 32)), random((16, 1))) for _ in range(20)]
            print("loss", sum(map(float, losses)).hex())
        key, x = add_noise(key, random((8, 32)))
        parameters, state, loss = update(parameters, state, x, random((8, 1)))
        print("loss", float(loss).hex())
        if "--slow" in sys.argv:
            audit()


main()
