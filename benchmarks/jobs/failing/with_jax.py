"""A JAX loop around one compiled step."""

import jax
import jax.numpy as jnp
import mishaps
import numpy as np
from story import OPTIONS, has, wait_for_device


def predict(weights, features):
    return jnp.tanh(features @ weights)


@jax.jit
def update(weights, features):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean(predict(w, features) ** 2))(weights)
    return weights - 0.01 * gradient, loss


def main() -> None:
    mishaps.at_start_up()
    weights = jnp.ones((16, 10))
    for step in range(1, OPTIONS.steps + 1):
        features = np.ones((4, 17 if has("shapes", step) else 16), np.float32)
        weights, loss = update(weights, features)
        loss.block_until_ready()
        wait_for_device()
        mishaps.after_step(step)


if __name__ == "__main__":
    main()
