"""Bayesian search that starts from what earlier searches learned. See docs/search.md.

Start at `_sampler`, which faces Optuna, and `_search`, which takes one step.
"""

from trimtab_search.bayes._sampler import TransferSampler

__all__ = ["TransferSampler"]
