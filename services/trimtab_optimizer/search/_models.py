"""What is believed about a surface before any result: its features and their priors."""

import math

import numpy as np

from trimtab_optimizer.search._axes import Floats, Indices
from trimtab_optimizer.search._gp import Belief, Inputs, Kernel

P = {
    "ls": 0.5,
    "lss": 0.7,
    "lin": 0.5,
    "quad": 0.3,
    "mat": 0.6,
    "noise": 0.01,
    "const": 1.0,
    "hmean": 0.2,
    "hdev": 0.5,
    "wmat": 0.3,
    "trust": 1.0,
    "cls": 0.7,
    "clin": 2.0,
    "cmat": 0.6,
    "cnoise": 0.02,
    "chdev": 0.5,
    "cwmat": 0.4,
}


def inputs_for(coordinates: Floats, guides: Floats) -> Inputs:
    """`guides` has a column for each earlier study: its surface at these points."""
    ones = np.ones((len(coordinates), 1))
    count = max(guides.shape[1], 1)
    consensus = guides.sum(axis=1, keepdims=True) / count
    features = [ones, 2 * coordinates, 8 * coordinates**2 - 1, consensus, guides - consensus]
    return Inputs(coordinates, np.hstack(features), P["trust"] * consensus[:, 0])


def guide_weights(feature_coefficients: Floats, guides: int) -> Floats:
    """How much of each guide a posterior mean holds."""
    shared, own = feature_coefficients[-guides - 1], feature_coefficients[-guides:]
    return np.asarray((P["trust"] + shared) / guides + own - own.mean())


def value_kernel(axis_of_column: Indices, guides: int) -> Kernel:
    axes, columns = int(axis_of_column.max()) + 1, len(axis_of_column)
    s = 0.5 if guides else 1
    return Kernel.believing(
        axis_of_column,
        [Belief(P["ls"] * math.sqrt(axes), P["lss"])] * axes,
        [
            (1, Belief(P["const"], 0.5)),
            (columns, Belief(s * P["lin"] / axes, 1)),
            (columns, Belief(s * P["quad"] / axes, 1)),
            (1, Belief(P["hmean"], 1)),
            (guides, Belief(P["hdev"] / max(guides, 1), 1)),
        ],
        Belief(P["wmat"] if guides else P["mat"], 1),
        Belief(P["noise"], 1.5),
    )


def outcome_kernel(axis_of_column: Indices, guides: int) -> Kernel:
    axes, columns = int(axis_of_column.max()) + 1, len(axis_of_column)
    s = 0.25 if guides else 1
    return Kernel.believing(
        axis_of_column,
        [Belief(P["cls"] * math.sqrt(axes), P["lss"])] * axes,
        [
            (1, Belief(s * 1.0, 0.5)),
            (columns, Belief(s * P["clin"] / axes, 1)),
            (columns, Belief(s * 0.1 / axes, 1)),
            (1, Belief(P["hmean"], 1)),
            (guides, Belief(P["chdev"] / max(guides, 1), 1)),
        ],
        Belief(P["cwmat"] if guides else P["cmat"], 1),
        Belief(P["cnoise"], 1),
    )
