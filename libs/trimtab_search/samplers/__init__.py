"""One file for each search algorithm. `trimtab_search.algorithms` lists them by name.

`sobol.py` is a short example of a sampler, and `tpe.py` of one that wraps a sampler of Optuna's.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from trimtab_search.problem import Observation, Problem
from trimtab_search.space import Key


@dataclass(frozen=True)
class Progress:
    """Where a search stands when it is asked for configurations."""

    # Oldest first. The next call has the same ones, some with new results, and then newer ones.
    trials: Sequence[Observation]
    # The configurations that must not come again. It grows as proposals are accepted.
    taken: Set[Key]
    # How many configurations the search has given out before.
    issued: int
    # A sampler's only source of chance, beside the problem's seed.
    rng: random.Random


class Sampler(ABC):
    """Proposes configurations for one problem, on one thread at a time.

    A sampler may be made in the middle of a search: after a restart, and for every request to the
    suggestion APIs. So it finds its place from the `Progress`, and keeps state only to save time.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.space = problem.space

    @abstractmethod
    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        """Configurations of the space that are worth trying next, for as long as it is asked.

        After three that are taken, `Search` tries points near the last, so a sampler with a fixed
        order skips `progress.taken` itself. To end is to end the search.
        """

    def history_weights(self) -> dict[str, float]:
        """How far it follows each of the problem's earlier searches, if it starts warm."""
        return {}
