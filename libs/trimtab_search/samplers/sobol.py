"""A scrambled Sobol sequence, which covers a space more evenly than chance does."""

from collections.abc import Iterator

from scipy.stats import qmc

from trimtab_search.samplers import Progress, Sampler


class Sobol(Sampler):
    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        # Every call must scramble alike, so there is always a seed. It goes by its old keyword,
        # which SciPy before 1.15 needs.
        sequence = qmc.Sobol(len(self.space.dimensions), seed=self.problem.seed or 0)
        if progress.issued:
            sequence.fast_forward(progress.issued)
        while True:
            yield self.space.quantiles(sequence.random(1)[0].tolist())
