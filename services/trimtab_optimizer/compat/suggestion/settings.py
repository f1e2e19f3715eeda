"""The algorithm that a request names, and the settings that it may give it."""

from collections.abc import Mapping
from dataclasses import dataclass

from trimtab_core.errors import InvalidInputError
from trimtab_search.algorithms import ALGORITHMS, BAYESIAN, Algorithm, find_algorithm

# The names that Katib uses otherwise than Trimtab does, or that only Katib needs.
_KATIB_NAMES = {
    "tpe": "independent-tpe",
    "multivariate-tpe": "tpe",
    # For a Katib that keeps its own algorithms, and registers this one beside them.
    "trimtab": BAYESIAN,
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
    seed: int | None
    startup_trials: int | None


def read_algorithm(name: str, field: str) -> Algorithm:
    plain = name.strip().lower()
    algorithm = find_algorithm(_KATIB_NAMES.get(plain, plain))
    if algorithm is None:
        simplest_first = [each.name for each in sorted(ALGORITHMS, key=lambda each: each.learns)]
        known = ", ".join(dict.fromkeys([*simplest_first, *_KATIB_NAMES]))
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
