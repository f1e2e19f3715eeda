"""Which jobs may learn from each other: by workflow, by recurring name, or by model and data."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from trimtab_brain.advice.names import recurring_name
from trimtab_brain.compat.dlrover.decisions.model import PS, WORKER, Job
from trimtab_protos.native.dlrover import ModelFeature

_OPERATOR_SUFFIX = "-edljob"
_CLOSE_MODEL = 1.15
_CLOSE_DATASET = 2.0
_OUTLIER = 1.5
_JOBS_TO_OUTLIVE_AN_OUTLIER = 3


class ModelShape(NamedTuple):
    variable_count: int
    op_count: int
    total_variable_size: int

    @classmethod
    def of(cls, model: ModelFeature) -> "ModelShape":
        return cls(model.variable_count, model.op_count, model.total_variable_size)


class Dataset(NamedTuple):
    name: str
    size: int


def name_from_pods(pod_prefix: str, name: str, namespace: str, user: str) -> str:
    """The job's name as its pods show it; the other arguments are its JobMeta, shifted or not."""
    job = pod_prefix.removesuffix(_OPERATOR_SUFFIX)
    if job == name:
        return recurring_name(namespace, job)
    # The shifted JobMeta has no user, and holds the namespace as its name.
    return recurring_name(name, job) if job != pod_prefix and not user else ""


def model_key(shape: ModelShape) -> str:
    """Close models have the same key or neighbouring ones. Empty for a model of no size."""
    return ",".join(map(str, _bands(shape))) if max(shape) > 0 else ""


def neighbouring_keys(shape: ModelShape) -> list[str]:
    around = [(band - 1, band, band + 1) for band in _bands(shape)]
    return [",".join(map(str, bands)) for bands in itertools.product(*around)]


def models_are_close(first: ModelShape, second: ModelShape) -> bool:
    return all(_within(a, b, _CLOSE_MODEL) for a, b in zip(first, second, strict=True))


def datasets_agree(first: Dataset, second: Dataset) -> bool:
    """A stock master cannot report its data set, so only what both jobs state can differ."""
    if first.name and second.name and first.name != second.name:
        return False
    return not (first.size and second.size) or _within(first.size, second.size, _CLOSE_DATASET)


def without_old_outliers(newest_first: Sequence[Job]) -> list[Job]:
    """Leave out a job far larger than each of several that have completed since."""
    kept: list[Job] = []
    since: list[tuple[float, ...]] = []
    for job in newest_first:
        peaks = tuple(job.peaks(role).memory for role in (WORKER, PS))
        highest_since = map(max, zip(*since, strict=True))
        if len(since) >= _JOBS_TO_OUTLIVE_AN_OUTLIER and any(
            peak > _OUTLIER * level > 0 for peak, level in zip(peaks, highest_since, strict=True)
        ):
            continue
        kept.append(job)
        if job.completed:
            since.append(peaks)
    return kept


def _bands(shape: ModelShape) -> list[int]:
    return [math.floor(math.log(max(1, figure), _CLOSE_MODEL)) for figure in shape]


def _within(first: float, second: float, ratio: float) -> bool:
    return max(first, second) <= ratio * min(first, second)
