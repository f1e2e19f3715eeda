"""A scrambled Sobol sequence, which covers a space more evenly than chance does."""

from collections.abc import Iterator

from scipy.stats import qmc

from trimtab_search.samplers import Progress, Sampler

_MOST_SKIPPED = 2000


class Sobol(Sampler):
    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        # Every call must scramble alike, so there is always a seed. It goes by its old keyword,
        # which SciPy before 1.15 needs.
        sequence = qmc.Sobol(len(self.space.dimensions), seed=self.problem.seed or 0)
        if progress.issued:
            sequence.fast_forward(progress.issued)
        skipped = 0
        while True:
            pairs = zip(self.space.dimensions.items(), sequence.random(1)[0].tolist(), strict=True)
            values = {name: dimension.quantile(share) for (name, dimension), share in pairs}
            # Moving each ruled-out point to the nearest allowed one would crowd the rules' edges.
            is_spent = not self.space.allows(values) or self.space.key(values) in progress.taken
            if self.space.rules and is_spent and skipped < _MOST_SKIPPED:
                skipped += 1
            else:
                yield values
