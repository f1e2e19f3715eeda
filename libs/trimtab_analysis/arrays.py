"""Grouping and interval arithmetic on columns, which NumPy leaves to its users."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

# Turns a median absolute deviation into the standard deviation of normal noise.
MAD_SCALE = 1.48


def group_ids(*columns: Ints) -> Ints:
    """Number the distinct rows from 0, in their sorted order."""
    ids = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True)
        ids = np.unique(ids * len(values) + codes, return_inverse=True)[1]
    return ids


def ordinals(groups: Ints) -> Ints:
    """For each row, how many earlier rows are of its group."""
    order = np.argsort(groups, kind="stable")
    counted = np.empty(len(groups), np.int64)
    counted[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return counted


def sums(groups: Ints, values: Floats, size: int = 0) -> Floats:
    return np.bincount(groups, values, size).astype(np.float64)


def largest(groups: Ints, values: Floats, size: int | None = None) -> Floats:
    """Each group's largest value; minus infinity for a group with no row."""
    found = np.full(groups.max(initial=-1) + 1 if size is None else size, -np.inf)
    np.maximum.at(found, groups, values)
    return found


def smallest(groups: Ints, values: Floats, size: int | None = None) -> Floats:
    return -largest(groups, -values, size)


def low_medians(groups: Ints, values: Floats) -> Floats:
    """Each group's lower median, so that one of a pair can stand out. No group may be empty."""
    counts = np.bincount(groups)
    return values[np.lexsort((values, groups))][np.cumsum(counts) - counts + (counts - 1) // 2]


def ratio(above: Floats, below: Floats) -> Floats:
    """Divides, and gives 1 where there is nothing to divide by."""
    above, below = np.broadcast_arrays(above, below)
    return np.divide(above, below, out=np.ones(above.shape), where=below > 0)


def most_of(excess: Floats) -> Mask:
    """The rows whose excess is at least a third of the largest."""
    return excess >= float(excess.max()) / 3


def covered(points: Floats, starts: Floats, ends: Floats) -> Mask:
    """Whether each point lies in any of the intervals."""
    begun = np.searchsorted(np.sort(starts), points, "right")
    return begun > np.searchsorted(np.sort(ends), points, "right")


def latest_end(points: Floats, starts: Floats, ends: Floats) -> Floats:
    """For each point, the last end of the intervals that start before it."""
    order = np.argsort(starts)
    running = np.concatenate(([-np.inf], np.maximum.accumulate(ends[order])))
    return running[np.searchsorted(starts[order], points)]
