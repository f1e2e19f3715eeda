"""The search algorithms by name. `tune`, manifests and the suggestion APIs all offer these.

To add one, write its `Sampler` in a file of `samplers/`, and list it in `ALGORITHMS`.
"""

from dataclasses import dataclass

BAYESIAN, GRID, RANDOM = "BayesianOpt", "grid", "random"


@dataclass(frozen=True)
class Algorithm:
    name: str
    # `module:Class` within `samplers/`. It is imported on first use, as that can take a second.
    sampler: str
    aliases: tuple[str, ...] = ()
    # Whether its choices depend on the results.
    learns: bool = True
    takes_several_objectives: bool = True


ALGORITHMS = (
    Algorithm(BAYESIAN, "bayesian:Bayesian", aliases=("bayesian", "bayesianoptimization")),
    Algorithm(GRID, "grid:Grid", learns=False),
    Algorithm(RANDOM, "chance:Chance", learns=False),
    Algorithm("tpe", "tpe:Tpe"),
    Algorithm("independent-tpe", "tpe:IndependentTpe"),
    Algorithm("cmaes", "cma_es:CmaEs", aliases=("cma-es",), takes_several_objectives=False),
    Algorithm("sobol", "sobol:Sobol", learns=False),
)
NAMES = tuple(algorithm.name for algorithm in ALGORITHMS)


def find_algorithm(name: str) -> Algorithm | None:
    """The algorithm with this name or alias, in any letter case."""
    for algorithm in ALGORITHMS:
        if name.lower() in (algorithm.name.lower(), *algorithm.aliases):
            return algorithm
    return None
