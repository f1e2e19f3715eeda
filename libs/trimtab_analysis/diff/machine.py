"""How much slower the machine was, by readings that no function of the job can change."""

import math
import re
from typing import NamedTuple

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Floats
from trimtab_analysis.profiles.timeline import Timeline
from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import Gauge, RunSummary

# How far a job's own slowdown strays from a reading, in logarithms: at the least, for each unit of
# the change in the core's speed, and for each unit of the wait for a core.
_LEAST_ERROR = 0.03
_CLOCK_ERROR = 0.4
_QUEUE_ERROR = 0.06
# A neighbour on the core slows Python about twice as much as it slows the gauge, and matrix code a
# third as much. This is a job's response, with its error, until its own steps show it.
_USUAL_RESPONSE = 0.8, 0.6
# The readings only sample a slice, so a line that is fitted to them is too flat by about this.
_DILUTION = 1.25
# No response is known more closely than the first of these, plus the second for each unit of it.
_RESPONSE_ERRORS = 0.12, 0.2
_FEWEST_SLICES = 6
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
    # What a neighbour on the core added to the gauge. It slows some kinds of code more than others.
    neighbour: float = 0.0


# A GPU hardly drifts, and the host's speed says nothing of it.
UNMOVED = Reading(0.0, _LEAST_ERROR)


def read_gauge(timeline: Timeline, slices: Floats, sizes: Floats) -> Gauge | None:
    """Over the `slices` that hold 1. `sizes` gives each one's work."""
    seconds, counts = timeline.signal(signals.GAUGE), timeline.signal(signals.GAUGES)
    work_seconds = timeline.stepping - timeline.signal(signals.RUN_QUEUE)
    used = (slices > 0) & (seconds > 0) & (counts > 0)
    if not used.any():
        return None
    mean = float(seconds[used].sum() / counts[used].sum())
    top_speed = float(np.quantile(timeline.signal(signals.TOP_SPEED)[used], 0.75))
    gauge = Gauge(mean, 1 / max(top_speed, 1 / mean))
    used &= (work_seconds > 0) & (sizes > 0)
    readings, paces = np.log(seconds[used] / counts[used]), np.log(work_seconds[used] / sizes[used])
    if used.sum() >= _FEWEST_SLICES and readings.std() > 1e-3:
        (slope, _), covariance = np.polyfit(readings, paces, 1, cov=True)
        gauge.response = round(_DILUTION * max(0.0, float(slope)), 3)
        gauge.response_error = max(_DILUTION * math.sqrt(covariance[0, 0]), 0.001)
    return gauge


def read_machine(old: RunSummary, new: RunSummary) -> Reading | None:
    """None unless both runs were gauged, and in one version of Python, whose `sum` is timed."""
    pythons = {each.setup.get(Fact.PYTHON, "").rpartition(".")[0] for each in (old, new)}
    if not (old.gauge and new.gauge) or len(pythons - {""}) > 1:
        return None
    clock = math.log(new.gauge.quiet_seconds / old.gauge.quiet_seconds)
    neighbour = math.log(new.gauge.mean_seconds / old.gauge.mean_seconds) - clock
    response, response_error = _response(old, new)
    (before, doubt_before), (after, doubt_after) = _queueing(old), _queueing(new)
    queueing = after - before
    doubt = math.hypot(doubt_before, doubt_after, _OTHER_MODEL_ERROR * models_differ(old, new))
    errors = _CLOCK_ERROR * clock, response_error * neighbour, _QUEUE_ERROR * queueing, doubt
    log = max(-_WIDEST, min(clock + response * neighbour + queueing, _WIDEST))
    return Reading(log, math.hypot(_LEAST_ERROR, *errors), queueing, doubt, neighbour)


def _response(*runs: RunSummary) -> tuple[float, float]:
    """The runs' own, weighed with the usual one, for the time awake; and its standard error."""
    known = [_USUAL_RESPONSE]
    for run in runs:
        if run.gauge and run.gauge.response_error:
            awake = max(1 - _share_asleep(run), 0.01)
            known.append((run.gauge.response / awake, run.gauge.response_error / awake))
    responses, errors = np.transpose(known)
    weights = 1 / np.hypot(errors, _RESPONSE_ERRORS[0]) ** 2
    response = float(np.average(responses, weights=weights))
    return response, math.hypot(weights.sum() ** -0.5, _RESPONSE_ERRORS[1] * response)


def _share_asleep(run: RunSummary) -> float:
    seconds = sum(each.seconds_per_step for each in run.stacks) or 1.0
    return sum(each.seconds_per_step for each in run.stacks if each.is_waiting) / seconds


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
    asleep = _share_asleep(run)
    if_all_did = math.log1p(queued / on_core)
    doubt = (if_all_did - math.log1p(queued / max(on_core, 1 - queued - asleep))) / 2
    return if_all_did - doubt, doubt
