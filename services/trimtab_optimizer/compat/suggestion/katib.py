"""Reads Katib's requests, and writes its replies."""

import math
from decimal import Decimal

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.compat.suggestion import problem, settings
from trimtab_optimizer.compat.suggestion.problem import Request, as_number, check_count, listed
from trimtab_protos.native import katib as native
from trimtab_search.problem import Observation, Outcome
from trimtab_search.space import Dimension, Range, Space, Values

_SPEC = "experiment.spec"
_PARAMETERS = f"{_SPEC}.parameter_specs.parameters"
_SETTINGS = f"{_SPEC}.algorithm.algorithm_settings"
# Both keep neighbouring values apart in floating point.
_MAX_STEPS = 10**15
_NARROWEST_INTERVAL = 1e-9


def validate(request: native.ValidateAlgorithmSettingsRequest) -> None:
    """Also refuses what would only go wrong later, as this is when Katib tells the user."""
    spec = request.experiment.spec
    space, _ = _read_experiment(spec)
    settings.refuse_unknown_settings(_given_settings(spec), _SETTINGS)
    check_count(f"{_SPEC}.max_trial_count", spec.max_trial_count, problem.MAX_TRIALS, "trials")
    parallel = spec.parallel_trial_count
    check_count(f"{_SPEC}.parallel_trial_count", parallel, problem.MAX_POINTS, "trials")
    if space.size < spec.max_trial_count:
        raise InvalidInputError(
            f"{_SPEC}.max_trial_count: {spec.max_trial_count} trials would repeat some of the "
            f"space's {space.size} points; lower it to {space.size}, or widen the space"
        )


def read_request(request: native.GetSuggestionsRequest) -> Request:
    count, shown = request.current_request_number, len(request.trials)
    check_count("current_request_number", count, problem.MAX_POINTS, "points")
    check_count("total_request_number", request.total_request_number, problem.MAX_TRIALS, "points")
    check_count("trials", shown, problem.MAX_TRIALS, "trials")
    spec = request.experiment.spec
    space, chosen = _read_experiment(spec)
    trials = []
    # CMA-ES replays them, so those that finished earlier must keep their places.
    for trial in sorted(request.trials, key=lambda trial: trial.status.completion_time or "~"):
        pairs = trial.spec.parameter_assignments.assignments
        if values := problem.recognised(space, {pair.name: pair.value for pair in pairs}):
            trials.append(_read_trial(values, trial.status, spec.objective.objective_metric_name))
    # Katib leaves out trials without metrics, and points that it has not yet made trials of.
    hidden = max(request.total_request_number - count - shown, 0)
    maximize = spec.objective.type == native.MAXIMIZE
    read = Request(space, chosen, maximize, trials, count, issued=shown + hidden, hidden=hidden)
    read.check_room("current_request_number")
    return read


def reply(points: list[dict[str, str]]) -> native.GetSuggestionsReply:
    sets = [{"assignments": [{"name": n, "value": v} for n, v in p.items()]} for p in points]
    return native.GetSuggestionsReply(parameter_assignments=sets)


def _read_experiment(spec: native.ExperimentSpec) -> tuple[Space, settings.Settings]:
    name = spec.algorithm.algorithm_name
    algorithm = settings.read_algorithm(name, f"{_SPEC}.algorithm.algorithm_name")
    chosen = settings.read_settings(algorithm, _given_settings(spec), _SETTINGS)
    if algorithm.learns:
        if spec.objective.type not in (native.MINIMIZE, native.MAXIMIZE):
            raise InvalidInputError(f"{_SPEC}.objective.type: give MINIMIZE or MAXIMIZE")
        if not spec.objective.objective_metric_name:
            raise InvalidInputError(f"{_SPEC}.objective.objective_metric_name: name a metric")
    specs = spec.parameter_specs.parameters
    check_count(_PARAMETERS, len(specs), problem.MAX_PARAMETERS, "parameters")
    values = sum(len(each.feasible_space.list) for each in specs)
    check_count(_PARAMETERS, values, problem.MAX_LISTED_VALUES, "values")
    parameters = (
        (each.name, _read_parameter(each, f"{_PARAMETERS}[{i}]")) for i, each in enumerate(specs)
    )
    return problem.checked_space(parameters, algorithm, _PARAMETERS), chosen


def _given_settings(spec: native.ExperimentSpec) -> dict[str, str]:
    pairs = spec.algorithm.algorithm_settings
    check_count(_SETTINGS, len(pairs), problem.MAX_SETTINGS, "settings")
    return {pair.name: pair.value for pair in pairs}


def _read_parameter(spec: native.ParameterSpec, field: str) -> Dimension:
    kind = spec.parameter_type
    if kind in (native.DISCRETE, native.CATEGORICAL):
        return listed(spec.name, spec.feasible_space.list, f"{field}.feasible_space.list")
    if kind in (native.INT, native.DOUBLE):
        whole = kind == native.INT
        return _read_range(spec.feasible_space, f"{field}.feasible_space", whole=whole)
    raise InvalidInputError(f"{field}.parameter_type: give DOUBLE, INT, DISCRETE or CATEGORICAL")


def _read_range(space: native.FeasibleSpace, field: str, *, whole: bool) -> Range:
    def number(key: str) -> Decimal:
        text = getattr(space, key)
        value = as_number(text)
        if value is None or (whole and value != value.to_integral_value()):
            example = "a whole number such as 8" if whole else "a number such as 0.01"
            raise InvalidInputError(f"{field}.{key}: got {settings.quoted(text)}; give {example}")
        return value

    low, high = number("min"), number("max")
    if low > high:
        raise InvalidInputError(f"{field}: min {low} exceeds max {high}; swap them")
    if space.distribution not in native.Distribution.values():
        raise InvalidInputError(f"{field}.distribution: give a uniform or normal one, or none")
    log = space.distribution in (native.LOG_UNIFORM, native.LOG_NORMAL)
    bell = space.distribution in (native.NORMAL, native.LOG_NORMAL)
    if log and low <= 0:
        raise InvalidInputError(f"{field}.min: a log scale cannot reach {low}; give more than 0")
    if space.step or whole or low == high:
        step = number("step") if space.step else Decimal(1)
        if step <= 0 or high - low > step * _MAX_STEPS:
            raise InvalidInputError(f"{field}.step: {step} is too small for the range; raise it")
        return Range(low, high, step, log=log, bell=bell)
    if math.isclose(low, high, rel_tol=_NARROWEST_INTERVAL):
        raise InvalidInputError(f"{field}: min and max are nearly equal; widen it, or give a step")
    return Range(low, high, None, log=log, bell=bell, rounded=False)


def _read_trial(values: Values, status: native.TrialStatus, objective: str) -> Observation:
    if status.condition in (status.FAILED, status.METRICSUNAVAILABLE):
        return Observation(values, Outcome.FAILED)
    if status.condition == status.KILLED:
        return Observation(values, Outcome.IGNORED)
    if status.condition not in (status.SUCCEEDED, status.EARLYSTOPPED):
        return Observation(values, Outcome.PENDING)
    metrics = {metric.name: metric.value for metric in status.observation.metrics}
    try:
        value = float(metrics[objective])
    except (KeyError, ValueError):
        value = math.nan
    return problem.finished(values, value)
