"""What a search is given: a problem that stays the same, and the trials so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from trimtab_search.space import Space, Values


class Outcome(Enum):
    # It has no result yet.
    PENDING = auto()
    MEASURED = auto()
    FAILED = auto()
    # It was stopped early, as it was doing poorly.
    PRUNED = auto()
    # It teaches the search nothing, and only keeps its configuration from coming again.
    IGNORED = auto()


@dataclass(frozen=True)
class Observation:
    """A trial as a search sees it. Unless it is ignored, its values lie in the space."""

    values: Values
    outcome: Outcome = Outcome.PENDING
    # A finite number for each objective, if it was measured.
    results: tuple[float, ...] = ()
    # By how much it exceeds each limit. It keeps a limit at zero or below.
    excesses: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class EarlierSearch:
    """A search to start warm from. Its space and its objectives may differ from the present one."""

    name: str
    maximize: Sequence[bool]
    trials: Sequence[Observation]


@dataclass(frozen=True)
class Problem:
    space: Space
    # The direction of each objective.
    maximize: Sequence[bool]
    seed: int | None = None
    earlier: Sequence[EarlierSearch] = ()
    # How many trials are random before an algorithm that learns takes over. None leaves it to it.
    startup_trials: int | None = None
    # Whether a grid is walked in Morphling's order; see `Space.grid`.
    as_morphling: bool = False
    # How many earlier suggestions are missing from the trials.
    hidden: int = 0
    # Of more trials than this, a model starts from the latest and the best. None takes all.
    most_modelled: int | None = None

    def loss(self, trial: Observation) -> float:
        """The first objective, signed so that less is better. Infinite for an unusable trial."""
        if trial.outcome is not Outcome.MEASURED or any(x > 0 for x in trial.excesses.values()):
            return float("inf")
        return -trial.results[0] if self.maximize[0] else trial.results[0]
