"""Bayesian search that starts from what earlier searches learned. See docs/search.md.

Start at `_sampler`, which has `_surrogate` judge the points of `_candidates`.
"""

from trimtab_search.bayes._sampler import TransferSampler

__all__ = ["TransferSampler"]
