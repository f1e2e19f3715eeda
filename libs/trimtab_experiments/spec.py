"""Checks an experiment's spec, and fills in its defaults."""

import dataclasses
import math
from collections.abc import Mapping
from copy import deepcopy

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_protos.trimtab.optimizer.v1 import Experiment, ExperimentSpec
from trimtab_search.algorithms import BAYESIAN, GRID, NAMES, find_algorithm
from trimtab_search.space import Space, check_value

MAX_TRIALS = 10_000
DEFAULT_TRIALS = 20

_DEFAULT_CONFIRMATIONS = 2
_MAX_PARAMETERS = 100
_MAX_GRID_VALUES = 100_000
_MAX_METRICS = 16
# A trial's name is its experiment's and nine more characters.
_MAX_NAME_BYTES = 240
_RANGES = {
    "max_trials": (0, 2**31 - 1),
    "parallel": (0, 1024),
    "repeats": (0, 100),
    "warmups": (0, 100),
    "confirmations": (0, 100),
    "max_failures": (0, 2**31 - 1),
    "seed": (0, 2**32 - 1),
    "trial_timeout_seconds": (0, 10**9),
    "timeout_seconds": (0, 10**9),
}


def spec_of(experiment: Experiment) -> ExperimentSpec:
    assert experiment.spec is not None
    return experiment.spec


def space_of(spec: ExperimentSpec) -> Space:
    return Space(spec.parameters, spec.where)


def experiment_name(text: str, field: str) -> str:
    name = full_name(text, field)
    if len(name.partition("/")[2].encode()) > _MAX_NAME_BYTES:
        raise InvalidInputError(f"{field}: it is too long; use at most {_MAX_NAME_BYTES} bytes")
    return name


def completed(spec: ExperimentSpec, fields: Mapping[str, str]) -> ExperimentSpec:
    """A checked copy with defaults. `fields` maps the spec's fields to their names in errors."""
    spec = deepcopy(spec)
    named = {field.name: field.name for field in dataclasses.fields(spec)} | dict(fields)
    for name, (low, high) in _RANGES.items():
        if (value := getattr(spec, name)) is not None and not low <= value <= high:
            raise InvalidInputError(f"{named[name]}: {value} must be from {low} to {high}")
    _check_metrics(spec, named)
    space = _checked_space(spec, named)
    _settle_algorithm(spec, space, named)
    _settle_baseline(spec, space, named["baseline"])
    whole = most_trials(spec)
    if not spec.max_trials:
        spec.max_trials = int(min(whole, 2**31 - 1 if spec.algorithm == GRID else DEFAULT_TRIALS))
    if min(spec.max_trials, whole) > MAX_TRIALS:
        raise InvalidInputError(
            f"{named['max_trials']}: an experiment runs at most {MAX_TRIALS:,} trials; "
            "set a budget within that"
        )
    spec.parallel, spec.repeats = spec.parallel or 1, spec.repeats or 1
    if spec.confirmations is None:
        spec.confirmations = _DEFAULT_CONFIRMATIONS
    return spec


def most_trials(spec: ExperimentSpec) -> float:
    """How many configurations there are, counting a baseline that lies outside the space."""
    space = space_of(spec)
    return space.size + (bool(spec.baseline) and not space.holds(spec.baseline))


def most_at_once(spec: ExperimentSpec) -> int:
    return 1 if spec.parallel == 1 else int(min(spec.parallel, spec.max_trials, most_trials(spec)))


def _check_metrics(spec: ExperimentSpec, named: Mapping[str, str]) -> None:
    objectives = [objective.metric for objective in spec.objectives]
    if not objectives:
        raise InvalidInputError(f"{named['objectives']}: name a metric to maximize or minimize")
    if len(set(objectives)) < len(objectives):
        raise InvalidInputError(f"{named['objectives']}: a metric is named twice; keep one")
    for field, metrics in (("objectives", objectives), ("limits", [x.metric for x in spec.limits])):
        if len(metrics) > _MAX_METRICS:
            raise InvalidInputError(f"{named[field]}: give at most {_MAX_METRICS}")
        for metric in metrics:
            if not (0 < len(metric) <= 100 and metric.isprintable()) or "=" in metric:
                raise InvalidInputError(f"{named[field]}: {metric[:100]!r} is not a metric's name")
    for limit in spec.limits:
        if limit.comparison not in ("<=", "<", ">=", ">") or not math.isfinite(limit.bound):
            raise InvalidInputError(f"{named['limits']}: each needs <=, <, >= or >, and a number")
    if spec.goal is not None and not math.isfinite(spec.goal):
        raise InvalidInputError(f"{named['goal']}: {spec.goal} is not a finite number")
    if spec.early_stopping and len(objectives) > 1:
        raise InvalidInputError(f"{named['early_stopping']}: it needs a single objective")


def _checked_space(spec: ExperimentSpec, named: Mapping[str, str]) -> Space:
    names = [parameter.name for parameter in spec.parameters]
    if len(names) > _MAX_PARAMETERS or not (names or spec.manifest):
        raise InvalidInputError(f"{named['parameters']}: give from 1 to {_MAX_PARAMETERS}")
    for name in names:
        if not (0 < len(name) <= 200 and name.isprintable()) or set(name) & set("={} "):
            raise InvalidInputError(
                f"{named['parameters']}: {name[:100]!r} is not a name; use no space, = or brace"
            )
        if names.count(name) > 1:
            raise InvalidInputError(f"{named['parameters']}: {name} is given twice; keep one")
    return space_of(spec)


def _settle_algorithm(spec: ExperimentSpec, space: Space, named: Mapping[str, str]) -> None:
    field, algorithm = named["algorithm"], find_algorithm(spec.algorithm or BAYESIAN)
    if algorithm is None:
        raise InvalidInputError(
            f"{field}: {spec.algorithm[:60]!r} is not one of {', '.join(NAMES)}"
        )
    spec.algorithm = algorithm.name
    if len(spec.objectives) > 1 and not algorithm.takes_several_objectives:
        raise InvalidInputError(
            f"{field}: {spec.algorithm} takes a single objective; use {BAYESIAN} or tpe"
        )
    for name, dimension in space.dimensions.items():
        if spec.algorithm == GRID and dimension.size > _MAX_GRID_VALUES:
            raise InvalidInputError(
                f"{field}: grid cannot list the values of {name}; give it a step that leaves at "
                f"most {_MAX_GRID_VALUES:,}, or use another algorithm"
            )


def _settle_baseline(spec: ExperimentSpec, space: Space, field: str) -> None:
    """The baseline is what runs today, so it need not lie in the space."""
    if not spec.baseline:
        return
    for name, value in spec.baseline.items():
        if name not in space.dimensions:
            raise InvalidInputError(f"{field}: {name[:100]!r} is not a parameter")
        check_value(value, field)
    if missing := [name for name in space.dimensions if name not in spec.baseline]:
        raise InvalidInputError(f"{field}: give a value for {', '.join(missing)} too")
    spec.baseline = {
        name: dimension.find(spec.baseline[name]) or spec.baseline[name]
        for name, dimension in space.dimensions.items()
    }
    if rule := space.broken_rule(spec.baseline):
        raise InvalidInputError(
            f"{field}: it breaks the rule {rule[:100]!r}, so it cannot run; change one of the two"
        )
