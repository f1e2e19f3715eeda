"""Which configurations go into the run-off that follows a search.

A search in parallel sees each configuration with a part of the machine. With all of it, a limit
that was just missed may be met, and more threads or workers may pay. So its leaders include those.
"""

import math
from collections.abc import Iterator, Sequence

from trimtab_experiments import ranking
from trimtab_experiments.spec import most_at_once, most_trials
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Trial
from trimtab_search.algorithms import GRID
from trimtab_search.space import Choices, Space, Values, magnitude

LEADERS = 3
_MOST_OF_THE_FRONT = 8
# The largest share of a budget that goes to configurations meant for more cores.
_SHARE_FOR_MORE_CORES = 0.25


def first_leaders(spec: ExperimentSpec, searched: Sequence[Trial]) -> list[Trial]:
    """Who enters the run-off. `searched` are the successful trials, as the search saw them."""
    order = ranking.ranked(spec, searched)
    chosen = order[:LEADERS]
    if len(spec.objectives) > 1:
        chosen += ranking.pareto_front(spec, searched)[:_MOST_OF_THE_FRONT]
    if ran_in_parallel(searched):
        chosen += [trial for trial in searched[:1] if spec.baseline and trial.number == 1]
        missed = [trial for trial in searched if trial.broken_limits]
        if order:
            missed = [t for t in missed if ranking.gains(spec, t) > ranking.gains(spec, order[0])]
        missed.sort(key=lambda trial: ranking.relative_excess(spec, trial))
        chosen += missed[: 1 if order else LEADERS]
    return chosen


def ran_in_parallel(trials: Sequence[Trial]) -> bool:
    return any(run.in_parallel for trial in trials for run in trial.runs)


def rivals_with_more_cores(
    spec: ExperimentSpec, space: Space, leader: Trial, searched: Sequence[Trial]
) -> Iterator[Trial]:
    """For each parameter, the trials most like the leader that have more of it, or another."""
    if not (_divides_cores(spec) and ran_in_parallel(searched)):
        return
    best_first = sorted(searched, key=lambda trial: ranking.gains(spec, trial), reverse=True)

    def changes(trial: Trial) -> int:
        return sum(value != leader.values[name] for name, value in trial.values.items())

    for name, dimension in space.dimensions.items():
        own = leader.values[name]
        if not dimension.is_ordered:
            if others := [trial for trial in best_first if trial.values[name] != own]:
                yield min(others, key=changes)
        elif (size := magnitude(own) or 0) >= 0:
            larger = [(t, n) for t in best_first if (n := magnitude(t.values[name]) or 0) > size]
            for target in _targets(spec, size) if larger else ():
                yield min(larger, key=lambda x: (_distance(x[1], target), changes(x[0])))[0]


def worth_trying_for_more_cores(
    spec: ExperimentSpec, space: Space, trials: Sequence[Trial]
) -> dict[str, str] | None:
    """For the last trials of a budget: the leader with one parameter raised, if that is untried.

    The search itself would pass these over, since they do poorly with a part of the cores.
    """
    last = min(len(space.dimensions), _SHARE_FOR_MORE_CORES * spec.max_trials)
    if (
        spec.max_trials - len(trials) > last
        or not (spec.confirmations and _divides_cores(spec) and most_at_once(spec) > 1)
        or spec.algorithm == GRID
        or spec.max_trials >= most_trials(spec)
    ):
        return None
    taken = {space.key(trial.values) for trial in trials}
    for leader in ranking.ranked(spec, ranking.searched(spec, trials))[:1]:
        for values in _raised(spec, space, leader.values):
            if space.holds(values) and space.key(values) not in taken:
                return values
    return None


def _raised(spec: ExperimentSpec, space: Space, values: Values) -> Iterator[dict[str, str]]:
    for name, dimension in space.dimensions.items():
        # A count of threads or workers is a whole number, and a learning rate is none.
        size = magnitude(values[name]) if dimension.is_ordered else None
        if size is None or size < 0 or size % 1:
            continue
        target = _targets(spec, size)[-1]
        if not isinstance(dimension, Choices):
            yield {**values, name: dimension.nearest(target)}
        elif larger := [number for number in dimension.by_magnitude if number > size]:
            nearest = min(larger, key=lambda number: _distance(number, target))
            yield {**values, name: dimension.by_magnitude[nearest]}


def _divides_cores(spec: ExperimentSpec) -> bool:
    return spec.command is not None and not spec.command.cpu


def _targets(spec: ExperimentSpec, size: float) -> list[float]:
    """Twice as much, for a machine with fewer cores than trials, and as much as all trials had."""
    return [size * factor or 1 for factor in sorted({2, max(2, spec.parallel)})]


def _distance(size: float, target: float) -> float:
    return abs(math.log(size) - math.log(target))
