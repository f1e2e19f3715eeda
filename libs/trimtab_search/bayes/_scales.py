"""Puts measurements of any unit and distribution on scales that a Gaussian model can fit.

In gains, more is better, and minus infinity stands for a trial that was pruned.
"""

import numpy as np
from scipy.special import ndtri

from trimtab_search.bayes._axes import Floats

# Beyond this, ratios of measurements could overflow.
_EXTREME = 1e100
_COST_OFFSET = 0.3


def rank_scores(gains: Floats) -> Floats:
    """Normal scores by rank alone."""
    return np.asarray(ndtri(_quantiles(gains)))


def smooth_scores(gains: Floats) -> Floats:
    """Standard scores that keep the shape of the good results and compress the bad ones.

    Ranks would sharpen a smooth peak into a spike as trials gather on it, and the search would
    stop closing in.
    """
    finished = np.isfinite(gains)
    values = gains[finished].clip(-_EXTREME, _EXTREME)
    if len(values) < 3:
        return rank_scores(gains)
    # Rates and costs change by factors. The offset keeps a cost near zero from becoming a spike.
    if values.min() > 0:
        values = np.log(values)
    elif values.max() < 0:
        values = -np.log(-values - _COST_OFFSET * np.median(values))
    leads = values - np.median(values)
    if leads.max() < 1 / _EXTREME:
        return rank_scores(gains)
    leads /= 1.2 * leads.max()
    leads = np.where(leads < 0, np.arcsinh(leads), leads)
    scores = np.full(len(gains), leads.min() - leads.std())
    scores[finished] = leads
    return np.asarray((scores - scores.mean()) / scores.std())


def joined_gains(gains: Floats, preference: Floats | None) -> Floats:
    """One gain from a column for each objective, weighed by `preference` or else equally.

    The augmented Chebyshev function can single out any part of the Pareto front, convex or not.
    """
    if gains.shape[1] == 1:
        return gains[:, 0]
    shortfalls = np.column_stack([_quantiles(-column) for column in gains.T])
    if preference is not None:
        shortfalls *= preference
    return np.asarray(-shortfalls.max(axis=1) - 0.05 * shortfalls.sum(axis=1))


def margins(constraints: Floats) -> Floats:
    """Constraint values as margins of about unit size, positive where the limit is kept."""
    values = constraints.clip(-_EXTREME, _EXTREME)
    sizes = np.abs(values)[np.abs(values) > 1 / _EXTREME]
    return np.asarray(-np.arcsinh(values / (np.median(sizes) if len(sizes) else 1.0)))


def _quantiles(values: Floats) -> Floats:
    """Ranks scaled into (0, 1); ties share the middle of their ranks."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return ranks / (2.0 * max(len(values), 1))
