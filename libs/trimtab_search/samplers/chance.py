"""Independent random draws."""

from collections.abc import Iterator

from trimtab_search.samplers import Progress, Sampler


class Chance(Sampler):
    def proposals(self, progress: Progress) -> Iterator[dict[str, str]]:
        return self.space.draws(progress.rng, progress.taken)
