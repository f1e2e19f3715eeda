"""The front of a server's throughput against its latency."""

import math
import re
from collections.abc import Iterable, Sequence

from trimtab_core.terms import PER_PRICE, PRICE
from trimtab_experiments import ranking
from trimtab_experiments.states import State
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Front, FrontPoint, Trial

_MOST_POINTS = 50
_THROUGHPUT = re.compile(r"per_s(ec(ond)?)?$|(^|_)[qrt]ps$|throughput|goodput|/s$", re.IGNORECASE)
_LATENCY = re.compile(r"latency|ttft|tpot|_[mu]s$|(^|_)p[0-9]{2}", re.IGNORECASE)
# What `trimtab load` gives, for a search that names only one of the two.
_USUAL_THROUGHPUTS = ("output_tokens_per_second", "qps")
_USUAL_LATENCIES = ("ttft_p99_ms", "p99_ms")


def throughput_of(spec: ExperimentSpec, trial: Trial) -> str:
    """The metric that is this search's throughput, or else its first to maximize, or else none."""
    raised = [each.metric.removesuffix(PER_PRICE) for each in spec.objectives if each.maximize]
    floors = [each.metric for each in spec.limits if each.comparison.startswith(">")]
    named = filter(_THROUGHPUT.search, [*raised, *floors])
    seen = filter(_THROUGHPUT.search, sorted(trial.metrics))
    return _first_of(trial, [*named, *raised, *_USUAL_THROUGHPUTS, *seen])


def latency_of(spec: ExperimentSpec, trial: Trial) -> str:
    lowered = [each.metric for each in spec.objectives if not each.maximize]
    ceilings = [each.metric for each in spec.limits if each.comparison.startswith("<")]
    candidates = [*lowered, *ceilings, *_USUAL_LATENCIES, *sorted(trial.metrics)]
    return _first_of(trial, filter(_LATENCY.search, candidates))


def front_of(spec: ExperimentSpec, best: Trial | None, trials: Sequence[Trial]) -> Front | None:
    if not (spec.command and spec.command.server):
        return None
    # A load that ended early has not measured the server's throughput.
    measured = [
        trial
        for trial in trials
        if trial.state == State.SUCCEEDED and not trial.metrics.get("stopped_early")
    ]
    if not measured:
        return None
    axes = throughput, latency = throughput_of(spec, measured[0]), latency_of(spec, measured[0])
    others = [limit for limit in spec.limits if limit.metric not in axes]
    points = [
        FrontPoint(
            trial.number,
            trial.values,
            trial.metrics[throughput],
            trial.metrics[latency],
            within_limits=not trial.broken_limits,
        )
        for trial in measured
        if all(name in trial.metrics for name in axes)
        and all(ranking.excess(limit, trial.metrics) <= 0 for limit in others)
    ]
    front: list[FrontPoint] = []
    highest = -math.inf
    for point in sorted(points, key=lambda each: (each.latency, -each.throughput)):
        # The winner's figures are from its final runs, which a lucky single run may beat.
        is_best = best is not None and point.trial == best.number
        if is_best or (point.throughput > highest and len(front) < _MOST_POINTS):
            front.append(point)
        highest = max(highest, point.throughput)
    return Front(throughput, latency, front) if front else None


def _first_of(trial: Trial, names: Iterable[str]) -> str:
    measured = (n for n in names if n in trial.metrics and n != PRICE and not n.endswith(PER_PRICE))
    return next(measured, "")
