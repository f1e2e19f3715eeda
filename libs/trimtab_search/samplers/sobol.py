"""A scrambled Sobol sequence, continued from where the last request left it."""

from scipy.stats import qmc

from trimtab_optimizer.compat.suggestion.problem import Point, Problem


class Sobol:
    def __init__(self, problem: Problem) -> None:
        self._space = problem.space
        # Every request must scramble alike, so there is always a seed. It goes by its old
        # keyword, which SciPy before 1.15 needs.
        self._sequence = qmc.Sobol(len(self._space.names), seed=problem.settings.seed or 0)
        if problem.issued:
            self._sequence.fast_forward(problem.issued)

    def propose(self) -> Point:
        return self._space.quantiles(self._sequence.random(1)[0].tolist())

    def reserve(self, point: Point) -> None:
        """The sequence moves on by itself."""
