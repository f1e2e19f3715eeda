"""Pieces of the sentences in findings."""

from collections.abc import Sequence

import numpy as np

from trimtab_analysis.arrays import Floats
from trimtab_core.units import format_ranks, format_seconds


def seconds(values: Floats | float) -> str:
    """A time, or the median of several."""
    return format_seconds(float(np.median(values)))


def subject(ranks: Sequence[int], singular: str, plural: str) -> str:
    """Such as "Rank 3 waits" or "Ranks 0-2 wait"."""
    return f"{format_ranks(ranks).capitalize()} {singular if len(ranks) == 1 else plural}"


def every(steps: float) -> str:
    return "in every step" if steps < 1.5 else f"once in {steps:,.0f} steps"
