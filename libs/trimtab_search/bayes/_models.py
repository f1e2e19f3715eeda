"""What is believed about a surface before any result: its features and their priors.

A surface is the sum of a constant, a linear and a quadratic trend along each axis, a mixture of
*guides* (the same surface as earlier studies found it), and a Matérn term for all the rest. It is
expected to equal the mean of the guides, and results can overturn that.
"""

import math

import numpy as np

from trimtab_search.bayes._axes import Floats, Indices
from trimtab_search.bayes._gp import Belief, Inputs, Kernel


def inputs_for(coordinates: Floats, guides: Floats) -> Inputs:
    """`guides` has a column for each earlier study: its surface at these points."""
    constant = np.ones((len(coordinates), 1))
    consensus = guides.sum(axis=1, keepdims=True) / max(guides.shape[1], 1)
    # The trends are Chebyshev polynomials, which run from -1 to 1 along an axis.
    features = [constant, 2 * coordinates, 8 * coordinates**2 - 1, consensus, guides - consensus]
    return Inputs(coordinates, np.concatenate(features, axis=1), consensus[:, 0])


def guide_weights(feature_coefficients: Floats, guides: int) -> Floats:
    """How much of each guide a posterior mean holds."""
    shared, own = feature_coefficients[-guides - 1], feature_coefficients[-guides:]
    return np.asarray((1 + shared) / guides + own - own.mean())


def score_kernel(axis_of_column: Indices, guides: int) -> Kernel:
    """For scores, which have a variance of about one."""
    unexplained = 0.5 if guides else 1.0
    return _kernel(
        axis_of_column,
        guides,
        length_scale=0.4,
        constant=1.0,
        linear=0.5 * unexplained,
        quadratic=0.5 * unexplained,
        matern=0.6 * unexplained,
        noise=Belief(0.003, 2.0),
    )


def margin_kernel(axis_of_column: Indices, guides: int) -> Kernel:
    """For a margin of safety. It is mostly linear: what runs out with more, runs out with most."""
    unexplained = 0.25 if guides else 1.0
    return _kernel(
        axis_of_column,
        guides,
        length_scale=0.7,
        constant=unexplained,
        linear=3.0 * unexplained,
        quadratic=0.1 * unexplained,
        matern=0.4 if guides else 0.6,
        noise=Belief(0.02, 1.0),
    )


def _kernel(
    axis_of_column: Indices,
    guides: int,
    *,
    length_scale: float,
    constant: float,
    linear: float,
    quadratic: float,
    matern: float,
    noise: Belief,
) -> Kernel:
    # Scaling by the number of axes makes a prior mean the same in a space of any dimension.
    axes, columns = int(axis_of_column.max()) + 1, len(axis_of_column)
    return Kernel.believing(
        axis_of_column,
        [Belief(length_scale * math.sqrt(axes), 0.7)] * axes,
        [
            (1, Belief(constant, 0.5)),
            (columns, Belief(linear / axes, 1.0)),
            (columns, Belief(quadratic / axes, 1.0)),
            (1, Belief(0.2, 1.0)),
            (guides, Belief(0.5 / max(guides, 1), 1.0)),
        ],
        Belief(matern, 1.0),
        noise,
    )
