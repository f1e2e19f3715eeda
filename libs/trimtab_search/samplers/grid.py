"""Every configuration in turn."""

from collections.abc import Iterator
from itertools import islice

from trimtab_search.problem import Problem
from trimtab_search.samplers import Progress, Sampler


class Grid(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._remaining = self.space.grid(as_morphling=problem.as_morphling)

    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        untried = (each for each in self._remaining if self.space.key(each) not in progress.taken)
        # The hidden suggestions came from here too, so they are the first that seem untried.
        return islice(untried, self.problem.hidden, None)
