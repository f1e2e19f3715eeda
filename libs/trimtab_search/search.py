"""Chooses the next configurations. A sampler only proposes: repeats and rules are seen to here."""

import logging
import pkgutil
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from trimtab_search import samplers
from trimtab_search.algorithms import find_algorithm
from trimtab_search.problem import Observation, Problem
from trimtab_search.samplers import Progress, Sampler
from trimtab_search.space import Key

log = logging.getLogger(__name__)

# After so many repeats from a sampler, the search looks around the last of them so many times.
_PROPOSALS = 3
_NUDGES = 20


class Search:
    """One algorithm at work on one problem. Slow: keep it off the event loop, on one thread.

    It can follow a search from call to call, or be made anew from the trials at any time.
    """

    def __init__(self, algorithm: str, problem: Problem) -> None:
        found = find_algorithm(algorithm)
        assert found is not None, algorithm
        self._algorithm = found
        self._problem = problem
        self._space = problem.space
        self._taken: set[Key] = set()
        self._trials_seen = 0

    def suggest(
        self,
        trials: Sequence[Observation],
        count: int = 1,
        *,
        issued: int | None = None,
        out_of_time: Callable[[], bool] = lambda: False,
    ) -> list[dict[str, str]]:
        """`count` different, untried configurations, or fewer if the space is spent.

        `trials` are those of the last call, perhaps with results, and then the newer ones.
        `issued` is how many configurations the caller has had, if not all are among the trials.
        Once `out_of_time()`, the rest are random: a caller can use those, but not a late reply.
        """
        self._taken.update(self._space.key(trial.values) for trial in trials[self._trials_seen :])
        self._trials_seen = len(trials)
        issued = len(trials) if issued is None else issued
        # Each call of a seeded search needs a stream of its own, or it would begin like the last.
        seed = self._problem.seed
        rng = random.Random(None if seed is None else f"{seed}/{issued}")
        choices = self._choices(Progress(trials, self._taken, issued, rng), out_of_time)
        chosen = []
        for values in islice(choices, count):
            self._taken.add(self._space.key(values))
            chosen.append(values)
        return chosen

    def history_weights(self) -> dict[str, float]:
        """How far the search follows each earlier search that it has a use for."""
        return self._sampler.history_weights()

    @cached_property
    def _sampler(self) -> Sampler:
        make: type[Sampler] = pkgutil.resolve_name(f"{samplers.__name__}.{self._algorithm.sampler}")
        return make(self._problem)

    def _choices(
        self, progress: Progress, out_of_time: Callable[[], bool]
    ) -> Iterator[dict[str, str]]:
        learns = self._algorithm.learns
        draws = self._space.draws(progress.rng, self._taken)
        startup = (self._problem.startup_trials or 0) if learns else 0
        trials = list(progress.trials)
        for _, drawn in zip(range(progress.issued, startup), draws, strict=False):
            trials.append(Observation(drawn))
            yield drawn
        proposals = None
        while not (learns and out_of_time()):
            proposals = proposals or self._sampler.proposals(replace(progress, trials=trials))
            moved = map(self._space.within_rules, self._candidates(proposals, progress.rng))
            candidates = filter(self._space.allows, moved)
            untried = (each for each in candidates if self._space.key(each) not in self._taken)
            if (values := next(untried, None)) is None:
                return
            yield values
        log.warning("out of time, so the remaining suggestions are random")
        yield from draws

    def _candidates(
        self, proposals: Iterator[dict[str, str]], rng: random.Random
    ) -> Iterator[dict[str, str]]:
        """What the sampler wants, then configurations ever further from that, then any."""
        wanted = None
        for wanted in islice(proposals, _PROPOSALS):
            yield wanted
        if wanted is not None:
            centre = self._space.positions(wanted)
            for attempt in range(1, _NUDGES + 1):
                yield self._space.at(rng.gauss(x, attempt / _NUDGES / 2) for x in centre)
            yield from self._space.draws(rng, self._taken)
