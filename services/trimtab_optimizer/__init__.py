"""Experiments, benchmarks and the search that chooses their trials."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trimtab_search.bayes import TransferSampler

__all__ = ["TransferSampler"]


def __getattr__(name: str) -> "type[TransferSampler]":
    # Optuna and SciPy are slow to import, and most users of this package need neither.
    if name == "TransferSampler":
        from trimtab_search.bayes import TransferSampler

        return TransferSampler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
