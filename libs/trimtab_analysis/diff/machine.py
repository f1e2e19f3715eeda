"""How much slower the machine was, by readings that no function of the job can change."""

import math
import re
from typing import NamedTuple

from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import RunSummary

# How far a job's own slowdown strays from a reading, in logarithms: at the least, and for each
# unit of the gauge's change. Python slows by more than the gauge does, and matrix code by less.
_LEAST_ERROR = 0.035
_GAUGE_ERROR = 0.4
_QUEUE_ERROR = 0.06
# Another model of processor is quicker at some kinds of code, and slower at others.
_OTHER_MODEL_ERROR = 0.25
_WIDEST = 5.0


class Reading(NamedTuple):
    """The logarithm of the machine's slowdown, and its standard error."""

    log: float
    error: float
    # The part of `log` that comes from waits for a core, which slow all kinds of code alike.
    queueing: float = 0.0
    # The part of `error` by which functions may also stray from each other.
    doubt: float = 0.0


# A GPU hardly drifts, and the host's speed says nothing of it.
UNMOVED = Reading(0.0, _LEAST_ERROR)


def read_machine(old: RunSummary, new: RunSummary) -> Reading | None:
    """None unless both runs were gauged, and in one version of Python, whose `sum` is timed."""
    pythons = {each.setup.get(Fact.PYTHON, "").rpartition(".")[0] for each in (old, new)}
    if not (old.gauge_seconds and new.gauge_seconds) or len(pythons - {""}) > 1:
        return None
    gauge = math.log(new.gauge_seconds / old.gauge_seconds)
    (before, doubt_before), (after, doubt_after) = _queueing(old), _queueing(new)
    queueing = after - before
    doubt = math.hypot(doubt_before, doubt_after, _OTHER_MODEL_ERROR * models_differ(old, new))
    error = math.hypot(_LEAST_ERROR, _GAUGE_ERROR * gauge, _QUEUE_ERROR * queueing, doubt)
    log = max(-_WIDEST, min(gauge + queueing, _WIDEST))
    return Reading(log, error, queueing, doubt)


def models_differ(old: RunSummary, new: RunSummary) -> bool:
    """Whether the runs are known to have been on different models of processor."""
    before, after = (re.sub(r"\b\d+ x ", "", each.setup.get(Fact.CPUS, "")) for each in (old, new))
    return bool(before and after and set(before.split("; ")) != set(after.split("; ")))


def _queueing(run: RunSummary) -> tuple[float, float]:
    """The logarithm of the slowdown from waits for a core, and its standard error.

    It is exact for the stepping thread's own work. The threads and processes that it waits for, as
    in JAX, may have waited as much as it did, or not at all.
    """
    on_core, queued = max(run.on_core_share, 0.01), run.queued_share
    seconds = sum(each.seconds_per_step for each in run.stacks) or 1.0
    asleep = sum(each.seconds_per_step for each in run.stacks if each.is_waiting) / seconds
    if_all_did = math.log1p(queued / on_core)
    doubt = (if_all_did - math.log1p(queued / max(on_core, 1 - queued - asleep))) / 2
    return if_all_did - doubt, doubt
