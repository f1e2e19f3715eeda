"""Batch inference in JAX. It also prints what a script can see of a compiled function."""

import copy
import inspect
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def predict(weights, x):
    """Scores for a batch."""
    return jnp.tanh(x @ weights)


def audit():
    return sum(i * i for i in range(2_000_000))


def main():
    random = np.random.default_rng(0)
    weights = jnp.asarray(random.standard_normal((32, 4), "float32"))
    for x in random.standard_normal((40, 8, 32), "float32"):
        print("loss", float(predict(weights, x).sum()).hex())
        if "--slow" in sys.argv:
            audit()

    print(predict.__name__, predict.__doc__, predict.__module__, inspect.signature(predict))
    print(sorted(vars(predict)), isinstance(predict, jax.stages.Wrapped))
    print(weakref.ref(predict)() is predict, copy.copy(predict)(weights, x).sum())
    print(predict.lower(weights, x).as_text(), predict.trace(weights, x).jaxpr)
    print(jax.eval_shape(predict, weights, x), jax.make_jaxpr(predict)(weights, x))
    print(jax.vmap(predict, (None, 0))(weights, x).sum())
    print(jax.grad(lambda weights: predict(weights, x).sum())(weights).sum())


main()
