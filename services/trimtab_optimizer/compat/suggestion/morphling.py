"""Reads Morphling's requests, and writes its replies."""

import math

from trimtab_core.errors import InvalidInputError
from trimtab_optimizer.compat.suggestion import problem, settings
from trimtab_optimizer.compat.suggestion.problem import Request, check_count, listed
from trimtab_protos.native import morphling_suggestion as native
from trimtab_search.space import Space

_SETTINGS = "algorithm_extra_settings"

# Both name the fields of the experiment alike.
_Either = native.SamplingRequest | native.SamplingValidationRequest


def read_experiment(request: _Either) -> tuple[Space, settings.Settings]:
    algorithm = settings.read_algorithm(request.algorithm_name, "algorithm_name")
    check_count("sampling_number_specified", request.sampling_number_specified, 2**31, "trials")
    check_count("parameters", len(request.parameters), problem.MAX_PARAMETERS, "parameters")
    values = sum(len(spec.feasible_space) for spec in request.parameters)
    check_count("parameters", values, problem.MAX_LISTED_VALUES, "values")
    # Morphling's own server ignores every setting, so an unknown one is no error.
    chosen = settings.read_settings(algorithm, _given_settings(request), _SETTINGS)
    _zero_is_failure(request)
    parameters = (
        (spec.name, listed(spec.name, spec.feasible_space, f"parameters[{index}].feasible_space"))
        for index, spec in enumerate(request.parameters)
    )
    return problem.checked_space(parameters, algorithm, "parameters"), chosen


def read_request(request: native.SamplingRequest) -> Request:
    count, existing = request.required_sampling, len(request.existing_results)
    check_count("required_sampling", count, problem.MAX_POINTS, "points")
    check_count("existing_results", existing, problem.MAX_TRIALS, "results")
    space, chosen = read_experiment(request)
    # An experiment without maxNumTrials sends 0.
    if 0 < (budget := request.sampling_number_specified) < existing + count:
        raise InvalidInputError(
            f"required_sampling: {count} points after {existing} results exceed the budget of "
            f"{budget}; ask for fewer, or raise sampling_number_specified"
        )
    zero = math.nan if _zero_is_failure(request) else 0.0
    trials = []
    for result in request.existing_results:
        given = {pair.key: pair.value for pair in result.parameter_assignments}
        if values := problem.recognised(space, given):
            trials.append(problem.finished(values, result.object_value or zero))
    read = Request(space, chosen, request.is_maximize, trials, count, issued=existing)
    read.check_room("required_sampling")
    return read


def reply(points: list[dict[str, str]]) -> native.SamplingResponse:
    sets = [{"key_values": [{"key": n, "value": v} for n, v in p.items()]} for p in points]
    return native.SamplingResponse(assignments_set=sets)


def _given_settings(request: _Either) -> dict[str, str]:
    pairs = request.algorithm_extra_settings
    check_count(_SETTINGS, len(pairs), problem.MAX_SETTINGS, "settings")
    return {pair.key: pair.value for pair in pairs}


def _zero_is_failure(request: _Either) -> bool:
    """The controller reports a failed trial as 0, which would otherwise win when minimising."""
    text = _given_settings(request).get("zero_is_failure", "true").lower()
    if text not in ("true", "false"):
        raise InvalidInputError(
            f"{_SETTINGS}: zero_is_failure is {settings.quoted(text)}; give true or false"
        )
    return text == "true"
