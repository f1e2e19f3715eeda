"""What is believed about a surface before any result: its features and their priors.

A surface is the sum of a constant, a trend and finer ripples along each axis, a mixture of *guides*
(the same surface as earlier studies found it), and a Matérn term for all the rest. It is expected
to follow the mean of the guides and a few rules of thumb, and results can overturn both.
"""

import math
from typing import NamedTuple

import numpy as np

from trimtab_search.bayes._axes import POWER_OF_TWO_STEP, Column, Floats
from trimtab_search.bayes._gp import Belief, Inputs, Kernel
from trimtab_search.bayes._space import Space

# Waves along an axis of few values, which let one stand out whatever the other parameters are.
_RIPPLES = (3 * math.pi, 4 * math.pi)
_MOST_RIPPLED_VALUES = 16


class Hunch(NamedTuple):
    """Rules of thumb, each as the height that it adds to a surface."""

    level: float
    middle: float
    """People put a range around the value that they expect to be good."""
    small: float
    """What runs out, such as memory or time, runs out with more."""
    power_of_two: float
    """Hardware works in sizes that are powers of two."""


class Prior(NamedTuple):
    """The expected shape of a surface. All but the hunch and the length scale are variances."""

    hunch: Hunch
    length_scale: float
    constant: float
    linear: float
    flag: float
    quadratic: float
    ripple: float
    matern: float
    noise: Belief


# For scores, which have a variance of about one.
SCORE = Prior(
    Hunch(level=0.0, middle=0.9, small=0.0, power_of_two=0.8),
    length_scale=0.45,
    constant=1.0,
    linear=0.45,
    flag=0.95,
    quadratic=0.45,
    ripple=0.13,
    matern=0.5,
    noise=Belief(0.005, 2.0),
)
# For a margin of safety, which is mostly linear.
MARGIN = Prior(
    Hunch(level=0.15, middle=0.5, small=0.55, power_of_two=0.0),
    length_scale=0.6,
    constant=0.55,
    linear=5.0,
    flag=1.7,
    quadratic=0.07,
    ripple=0.005,
    matern=0.5,
    noise=Belief(0.02, 1.0),
)
# With guides, less is left to explain.
GUIDED_SCORE = SCORE._replace(
    hunch=Hunch(level=0.0, middle=0.25, small=0.0, power_of_two=0.25),
    length_scale=0.38,
    linear=0.18,
    flag=0.38,
    quadratic=0.18,
    ripple=0.05,
    matern=0.2,
)
GUIDED_MARGIN = MARGIN._replace(
    hunch=Hunch(level=0.0, middle=0.0, small=0.2, power_of_two=0.0),
    constant=0.25,
    linear=2.4,
    flag=0.8,
    quadratic=0.03,
)


class Model:
    """A prior, laid over the columns of a space and a number of guides."""

    def __init__(self, prior: Prior, space: Space, guides: int = 0) -> None:
        kinds, hunch = space.columns, prior.hunch
        self._guides = guides
        self._ranges = kinds == Column.RANGE
        sizes = np.array([axis.size for axis in space.axes], dtype=float)[space.axis_of_column]
        self._rippled = self._ranges & (sizes <= _MOST_RIPPLED_VALUES)
        ripples = len(_RIPPLES) * int(self._rippled.sum())
        flags = (kinds == Column.FLAG) | (kinds == Column.PAIR)
        self._linear_order = np.argsort(flags, kind="stable")
        # Scaling by the number of axes makes a prior mean the same in a space of any dimension.
        axes, ranges = len(space.axes), int(self._ranges.sum())
        ordered = self._ranges | (kinds == Column.PAIR)
        self._level = hunch.level
        self._curvature = -4 * hunch.middle / math.sqrt(axes)
        self._slopes = -2 * hunch.small / math.sqrt(axes) * ordered + (
            hunch.power_of_two / POWER_OF_TWO_STEP
        ) * (kinds == Column.POWER_OF_TWO)
        self.kernel = Kernel.believing(
            space.axis_of_column,
            [Belief(prior.length_scale * math.sqrt(axes), 0.7)] * axes,
            [
                (1, Belief(prior.constant, 0.5)),
                (int((~flags).sum()), Belief(prior.linear / axes, 1.0)),
                (int(flags.sum()), Belief(prior.flag / axes, 1.0)),
                (ranges, Belief(prior.quadratic / axes, 1.0)),
                (ripples, Belief(prior.ripple / max(ripples, 1), 1.5)),
                (1, Belief(0.12, 1.2)),
                (guides, Belief(0.5 / max(guides, 1), 1.2)),
            ],
            Belief(prior.matern, 1.0),
            prior.noise,
        )

    def inputs(self, coordinates: Floats, guides: Floats | None = None) -> Inputs:
        """`guides` has a column for each earlier study: its surface at these points."""
        if guides is None:
            guides = coordinates[:, :0]
        consensus = guides.sum(axis=1, keepdims=True) / max(self._guides, 1)
        squares = coordinates[:, self._ranges] ** 2
        along = coordinates[:, self._rippled] + 0.5
        features = [
            np.ones((len(coordinates), 1)),
            # The trends are Chebyshev polynomials, which run from -1 to 1 along an axis.
            2 * coordinates[:, self._linear_order],
            8 * squares - 1,
            *(np.cos(frequency * along) for frequency in _RIPPLES),
            consensus,
            guides - consensus,
        ]
        hunch = self._level + self._curvature * squares.sum(axis=1) + coordinates @ self._slopes
        return Inputs(coordinates, np.concatenate(features, axis=1), consensus[:, 0] + hunch)

    def guide_weights(self, feature_coefficients: Floats) -> Floats:
        """How much of each guide a posterior mean holds."""
        guides = self._guides
        shared, own = feature_coefficients[-guides - 1], feature_coefficients[-guides:]
        return np.asarray((1 + shared) / guides + own - own.mean())
