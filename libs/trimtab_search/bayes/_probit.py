"""Yes-or-no outcomes as Gaussian observations, by expectation propagation.

An outcome says only on which side of zero a latent function lies. Unlike a regression on 0 and 1,
this lets the function keep falling beyond a border, as memory use does beyond the last batch size
that fits.
"""

import math

import numpy as np
from scipy.special import log_ndtr

from trimtab_search.bayes._axes import Flags, Floats
from trimtab_search.bayes._gp import whiten

_SWEEPS = 6
_DAMPING = 0.7
_LEAST_PRECISION = 1e-6


def as_observations(
    covariance: Floats, prior_mean: Floats, noise: float, outcomes: Flags
) -> tuple[Floats, Floats]:
    """Targets, and their extra noise, for which regression approximates the latent posterior."""
    signs = np.where(outcomes, 1.0, -1.0)
    precisions = 1 / covariance.diagonal()
    targets = signs / np.sqrt(precisions)
    for _ in range(_SWEEPS):
        whitener = whiten(covariance, noise + 1 / precisions)
        weights = whitener.T @ (whitener @ (targets - prior_mean))
        inverse_diagonal = np.einsum("ij,ij->j", whitener, whitener)
        # What all the other outcomes say about each point.
        means = targets - weights / inverse_diagonal
        variances = np.maximum(1 / inverse_diagonal - 1 / precisions, noise)

        deviations = np.sqrt(variances)
        margins = signs * means / deviations
        hazards = np.exp(-(margins**2) / 2 - log_ndtr(margins)) / math.sqrt(2 * math.pi)
        shrinkage = (hazards * (hazards + margins)).clip(_LEAST_PRECISION, 0.99)
        matched_precisions = shrinkage / (variances * (1 - shrinkage))
        matched_targets = means + signs * deviations * hazards / shrinkage

        kept, taken = (1 - _DAMPING) * precisions, _DAMPING * matched_precisions
        precisions = kept + taken
        targets = (kept * targets + taken * matched_targets) / precisions
    return targets, 1 / precisions
