"""Compares two configurations by all the runs so far, on a machine whose speed drifts.

The logarithm of a run's throughput is taken to be its configuration's own, plus a random walk that
all runs share, plus noise. Generalized least squares then trusts two runs the more, the closer
together they were. This only guides the search: what is claimed comes from `proof`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab_experiments.speedups import describe
from trimtab_optimizer.speedup.decisions.runs import Changes, Run

# The variance of the walk from one run to the next, over that of the noise.
_DRIFT = 1.0
# The noise that is assumed at first, and how many repeated runs that assumption weighs as.
_USUAL_NOISE, _USUAL_NOISE_WEIGHT = 0.04, 2


class Estimate(NamedTuple):
    """The logarithm of a ratio of throughputs, and its standard error."""

    gain: float
    error: float


def estimate(runs: Sequence[Run], changes: Changes, against: Changes) -> Estimate:
    """Both configurations must have a run that succeeded."""
    places = np.array([place for place, run in enumerate(runs) if not run.failure])
    names = [describe(runs[place].changes) for place in places]
    columns = list(dict.fromkeys(names))
    design = np.array([[float(name == column) for column in columns] for name in names])
    logs = np.log([runs[place].throughput for place in places])
    weights = np.linalg.inv(np.eye(len(places)) + _DRIFT * np.minimum.outer(places, places))
    covariance = np.linalg.inv(design.T @ weights @ design)
    levels = covariance @ design.T @ weights @ logs
    residuals = logs - design @ levels
    # Where the steps within a run are uneven, two runs differ at least as much.
    margin = float(np.median([min(abs(runs[place].margin), 1) for place in places]))
    usual = max(_USUAL_NOISE, margin / 2)
    squares = residuals @ weights @ residuals + _USUAL_NOISE_WEIGHT * usual**2
    variance = squares / (len(names) - len(columns) + _USUAL_NOISE_WEIGHT)
    contrast = np.zeros(len(columns))
    contrast[columns.index(describe(changes))] += 1
    contrast[columns.index(describe(against))] -= 1
    error = math.sqrt(variance * (contrast @ covariance @ contrast))
    return Estimate(float(contrast @ levels), error)
