"""Stands in for the profile of a run that has only the times of its steps."""

import math

from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Curve

_LONGEST_SECONDS = 1e6


def as_profile(curve: Curve) -> native.Profile:
    """A slice for each point of the run's chart, with one phase and no samples."""
    profile, clock = native.Profile(phases=[""]), 0
    for mean in curve.mean:
        if math.isfinite(mean) and 0 < (seconds := mean * curve.width) < _LONGEST_SECONDS:
            start, clock = clock, clock + round(seconds * 1e9)
            profile.slices.add(
                start_ns=start, end_ns=clock, steps=curve.width, phase=[0], phase_seconds=[seconds]
            )
    return profile
