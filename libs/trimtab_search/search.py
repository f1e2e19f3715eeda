"""Choosing points. An algorithm only proposes; that no point repeats is seen to here."""

import itertools
import logging
import random
from collections.abc import Callable, Iterator, Set
from typing import Protocol

from trimtab_optimizer.compat.suggestion.parameters import Finite
from trimtab_optimizer.compat.suggestion.problem import Point, Problem, Space
from trimtab_optimizer.compat.suggestion.settings import Algorithm

log = logging.getLogger(__name__)

_PROPOSALS = 3
_NUDGES = 20
_DRAWS = 20


class Proposer(Protocol):
    """Made for one request, and used by one thread."""

    def propose(self) -> Point:
        """A point of the space, which may be taken."""

    def reserve(self, point: Point) -> None:
        """The point is going to be tried. It need not be one that was proposed."""


def suggest(problem: Problem, out_of_time: Callable[[], bool] = lambda: False) -> list[Point]:
    """Exactly `problem.count` different, untried points. The problem must have room for them.

    Once `out_of_time()`, the rest are random: a controller can use those, but not a late reply.
    """
    settings, space = problem.settings, problem.space
    if settings.algorithm is Algorithm.GRID:
        untried = (point for point in _grid(space) if point not in problem.taken)
        # The hidden points came from here too, so they are the first that seem untried.
        return list(itertools.islice(untried, problem.hidden, problem.hidden + problem.count))
    # Each call of a seeded search needs a stream of its own, or it would begin like the last.
    rng = random.Random(None if settings.seed is None else f"{settings.seed}/{problem.issued}")
    taken = set(problem.taken)
    points: list[Point] = []
    seed = rng.getrandbits(31)
    proposer = _proposer(problem, seed) if problem.count and not out_of_time() else None
    startup = (settings.startup_trials or 0) if settings.algorithm.learns else 0
    while len(points) < problem.count:
        if proposer and out_of_time():
            log.warning("out of time after %d of %d points", len(points), problem.count)
            proposer = None
        if proposer and problem.issued + len(points) >= startup:
            candidates = _proposals(proposer, space, rng)
        else:
            candidates = _draws(space, rng)
        point = _first_untried(candidates, taken)
        if proposer:
            proposer.reserve(point)
        taken.add(point)
        points.append(point)
    return points


def _proposer(problem: Problem, seed: int) -> Proposer | None:
    # Each library takes up to a second to import, and most services never need them.
    match problem.settings.algorithm:
        case Algorithm.RANDOM:
            return None
        case Algorithm.SOBOL:
            from trimtab_search.samplers.sobol import Sobol

            return Sobol(problem)
        case Algorithm.CMA_ES:
            from trimtab_search.samplers.cma_es import Evolution

            return Evolution(problem, seed)
        case _:
            from trimtab_optimizer.compat.suggestion.studies import RebuiltStudy

            return RebuiltStudy(problem, seed)


def _grid(space: Space) -> Iterator[Point]:
    """Morphling's order: values sorted as text, with the last parameter changing fastest."""
    finite = (parameter for parameter in space.parameters if isinstance(parameter, Finite))
    return itertools.product(*(sorted(map(p.value, range(p.size))) for p in finite))


def _first_untried(candidates: Iterator[Point], taken: Set[Point]) -> Point:
    return next(point for point in candidates if point not in taken)


def _proposals(proposer: Proposer, space: Space, rng: random.Random) -> Iterator[Point]:
    """What the algorithm wants, then points ever further from that, then any."""
    for _ in range(_PROPOSALS):
        yield (point := proposer.propose())
    centre = space.positions(point)
    for attempt in range(1, _NUDGES + 1):
        yield space.at(rng.gauss(position, attempt / _NUDGES / 2) for position in centre)
    yield from _draws(space, rng)


def _draws(space: Space, rng: random.Random) -> Iterator[Point]:
    for _ in range(_DRAWS):
        yield space.quantiles(rng.random() for _ in space.parameters)
    # The last points of a log or bell-shaped range may be too rare to wait for.
    while True:
        yield tuple(
            p.value(rng.randrange(p.size)) if isinstance(p, Finite) else p.at(rng.random())
            for p in space.parameters
        )
