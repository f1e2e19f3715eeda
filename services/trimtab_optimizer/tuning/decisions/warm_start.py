"""Chooses the earlier experiments that a search starts from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trimtab_experiments.ranking import observation_of
from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import State
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ExperimentSpec, Trial
from trimtab_search.problem import EarlierSearch
from trimtab_search.space import Dimension, Space, extremes, magnitude

# How many of the latest experiments with a parameter in common are looked at.
CANDIDATES = 100
MOST_TRIALS_EACH = 1000
_MOST_USED = 8
# The share of this search's parameters, or of the other's, that the two must have in common.
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Earlier(EarlierSearch):
    uid: str


def choose(experiment: Experiment, candidates: Sequence[Experiment]) -> list[Experiment]:
    """The most alike first. `candidates` come newest first, and so do equals."""
    spec = spec_of(experiment)
    ours, scored = _varying(spec), []
    for other in candidates:
        if other.uid == experiment.uid or not other.counts or other.counts.succeeded < 2:
            continue
        theirs = _varying(spec_of(other))
        shared = sum(name in theirs and _overlap(ours[name], theirs[name]) for name in ours)
        if shared and shared >= _LEAST_OVERLAP * min(len(ours), len(theirs)):
            likeness = (
                shared / len(ours.keys() | theirs.keys()),
                spec_of(other).objectives == spec.objectives,
                bool(experiment.job) and other.job == experiment.job,
            )
            scored.append((likeness, other))
    scored.sort(key=lambda pair: pair[0], reverse=True)
    return [other for _, other in scored[:_MOST_USED]]


def as_history(spec: ExperimentSpec, other: Experiment, trials: Sequence[Trial]) -> Earlier:
    """Judge the other's trials by this search's objectives and limits, as far as it has them."""
    measured = [set(trial.metrics) for trial in trials if trial.state == State.SUCCEEDED]
    known = set.intersection(*measured) if measured else set()
    judged_by = spec_of(other)
    if all(objective.metric in known for objective in spec.objectives):
        limits = [limit for limit in spec.limits if limit.metric in known]
        judged_by = replace(judged_by, objectives=spec.objectives, limits=limits)
    maximize = [objective.maximize for objective in judged_by.objectives]
    return Earlier(other.name, maximize, [observation_of(judged_by, t) for t in trials], other.uid)


def _varying(spec: ExperimentSpec) -> dict[str, Dimension]:
    return {name: each for name, each in Space(spec.parameters).dimensions.items() if each.size > 1}


def _overlap(ours: Dimension, theirs: Dimension) -> bool:
    if not (ours.is_ordered and theirs.is_ordered):
        return bool(set(extremes(ours)) & set(extremes(theirs)))
    first, second = ([magnitude(text) or 0 for text in extremes(each)] for each in (ours, theirs))
    return first[0] <= second[-1] and second[0] <= first[-1]
