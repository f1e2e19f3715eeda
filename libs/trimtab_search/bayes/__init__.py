"""Bayesian search that starts from what earlier searches learned. See docs/search.md."""

from trimtab_search.bayes._sampler import TransferSampler

__all__ = ["TransferSampler"]
