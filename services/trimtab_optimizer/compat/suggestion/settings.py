"""The algorithms' names, and the settings that a request may give them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from trimtab_core.errors import InvalidInputError


class Algorithm(Enum):
    GRID = "grid"
    RANDOM = "random"
    BAYESIAN = "BayesianOpt"
    TPE = "tpe"
    MULTIVARIATE_TPE = "multivariate-tpe"
    CMA_ES = "cmaes"
    SOBOL = "sobol"

    @property
    def learns(self) -> bool:
        return self not in (Algorithm.GRID, Algorithm.RANDOM, Algorithm.SOBOL)


_BY_NAME = {
    **{algorithm.value.lower(): algorithm for algorithm in Algorithm},
    "bayesianoptimization": Algorithm.BAYESIAN,
    # For a Katib that keeps its own algorithms, and registers this one beside them.
    "trimtab": Algorithm.BAYESIAN,
    "cma-es": Algorithm.CMA_ES,
}
_SEED = ("random_state", "seed")
_STARTUP = ("n_startup_trials", "n_initial_points")
# Katib's own algorithms take these, so its experiments have them. They have no effect here.
_TOLERATED = frozenset(
    {
        *("acq_func", "acq_optimizer", "base_estimator", "gamma", "n_EI_candidates"),
        *("n_ei_candidates", "prior_weight", "restart_strategy", "sigma", "sigma0"),
    }
)
_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Settings:
    algorithm: Algorithm
    seed: int | None = None
    # How many points are random before an algorithm that learns takes over. None leaves it to it.
    startup_trials: int | None = None


def read_algorithm(name: str, field: str) -> Algorithm:
    algorithm = _BY_NAME.get(name.strip().lower())
    if algorithm is None:
        known = ", ".join(each.value for each in Algorithm)
        raise InvalidInputError(f"{field}: {quoted(name)} is unknown; choose from {known}")
    return algorithm


def read_settings(algorithm: Algorithm, given: Mapping[str, str], field: str) -> Settings:
    def whole_number(names: tuple[str, ...]) -> int | None:
        for name in filter(given.__contains__, names):
            text = given[name].strip()
            if not (text.isascii() and text.isdecimal() and len(text) <= 20):
                raise InvalidInputError(
                    f"{field}: {name} is {quoted(text)}; give a whole number, 0 or more"
                )
            return int(text)
        return None

    return Settings(algorithm, whole_number(_SEED), whole_number(_STARTUP))


def refuse_unknown_settings(given: Mapping[str, str], field: str) -> None:
    for name in given:
        if name not in _TOLERATED and name not in (*_SEED, *_STARTUP):
            raise InvalidInputError(
                f"{field}: {quoted(name)} is unknown; the settings are {_SEED[0]} and {_STARTUP[0]}"
            )


def quoted(text: str) -> str:
    """A caller's text for a message, cut so that the cure still fits behind it."""
    return repr(text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}...")
