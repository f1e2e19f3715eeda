"""Reading Morphling's requests."""

import math

from trimtab_core.errors import InvalidInputError
from trimtab_core.messages import NativeMessage
from trimtab_optimizer.compat.suggestion import problem
from trimtab_optimizer.compat.suggestion.problem import Problem, Space, Trial, check_count, listed
from trimtab_optimizer.compat.suggestion.settings import (
    Settings,
    quoted,
    read_algorithm,
    read_settings,
)

_SETTINGS = "algorithm_extra_settings"


def read_experiment(request: NativeMessage) -> tuple[Space, Settings]:
    """From either request, as they name these fields alike."""
    algorithm = read_algorithm(request.algorithm_name, "algorithm_name")
    check_count("sampling_number_specified", request.sampling_number_specified, 2**31, "trials")
    check_count("parameters", len(request.parameters), problem.MAX_PARAMETERS, "parameters")
    values = sum(len(spec.feasible_space) for spec in request.parameters)
    check_count("parameters", values, problem.MAX_LISTED_VALUES, "values")
    # Morphling's own server ignores every setting, so an unknown one is no error.
    settings = read_settings(algorithm, _given_settings(request), _SETTINGS)
    _zero_is_failure(request)
    parameters = (
        listed(spec.name, spec.feasible_space, f"parameters[{index}].feasible_space")
        for index, spec in enumerate(request.parameters)
    )
    return Space(parameters, algorithm, "parameters"), settings


def read_problem(request: NativeMessage) -> Problem:
    count, existing = request.required_sampling, len(request.existing_results)
    check_count("required_sampling", count, problem.MAX_POINTS, "points")
    check_count("existing_results", existing, problem.MAX_TRIALS, "results")
    space, settings = read_experiment(request)
    # An experiment without maxNumTrials sends 0.
    if 0 < (budget := request.sampling_number_specified) < existing + count:
        raise InvalidInputError(
            f"required_sampling: {count} points after {existing} results exceed the budget of "
            f"{budget}; ask for fewer, or raise sampling_number_specified"
        )
    zero = math.nan if _zero_is_failure(request) else 0.0
    trials = [
        Trial.finished(point, result.object_value or zero, maximize=request.is_maximize)
        for result in request.existing_results
        if (point := space.find({pair.key: pair.value for pair in result.parameter_assignments}))
    ]
    read = Problem(space, settings, trials, count, issued=existing)
    read.check_room("required_sampling")
    return read


def _given_settings(request: NativeMessage) -> dict[str, str]:
    pairs = request.algorithm_extra_settings
    check_count(_SETTINGS, len(pairs), problem.MAX_SETTINGS, "settings")
    return {pair.key: pair.value for pair in pairs}


def _zero_is_failure(request: NativeMessage) -> bool:
    """The controller reports a failed trial as 0, which would otherwise win when minimising."""
    text = _given_settings(request).get("zero_is_failure", "true").lower()
    if text not in ("true", "false"):
        raise InvalidInputError(
            f"{_SETTINGS}: zero_is_failure is {quoted(text)}; give true or false"
        )
    return text == "true"
