"""Bayesian search that starts from what earlier searches learned. See docs/search.md."""

from trimtab_optimizer.search._sampler import TransferSampler

__all__ = ["TransferSampler"]
