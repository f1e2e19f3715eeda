"""What a setting declares, and what it finds out about a job. Nothing here imports a framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

BOOLEAN = ("true", "false")


class Effect(str, Enum):
    """What a setting may change besides the speed, from the least to the most."""

    NOTHING = "nothing"
    RANDOM_ORDER = "random order"
    ROUNDING = "rounding"
    # The setting's `risk` says what.
    RISK = "risk"


class State(str, Enum):
    # The job has something that the setting could change, and no change was asked for.
    APPLICABLE = "applicable"
    APPLIED = "applied"
    REFUSED = "refused"


@dataclass(frozen=True)
class Observation:
    """How a job stands with one setting. A setting that a job has no use for gets none."""

    state: State
    # The value that the job has without Trimtab.
    had: str
    # What the setting may change in this job, which can be less than it declares.
    effect: Effect = Effect.NOTHING
    # The user's line that set the value, or that made the object which holds it.
    file: str = ""
    line: int = 0
    # The library or the name through which the value was set, such as "transformers".
    via: str = ""
    # Why it was refused, as a clause.
    reason: str = ""


@dataclass(frozen=True)
class Machine:
    """What the values that are worth trying depend on."""

    # The cores that the job may use on this host, and the ranks that share them.
    cores: int
    ranks: int = 1
    has_gpu: bool = False

    @property
    def cores_per_rank(self) -> int:
        return max(1, self.cores // self.ranks)


class Site(NamedTuple):
    """The fields of an `Observation` that say where a value was set."""

    file: str = ""
    line: int = 0
    via: str = ""


NOWHERE = Site()


@dataclass(frozen=True)
class Handle:
    """A setting's link to the job that it is installed in.

    A job may have several things for one setting, such as two loaders. The report with the
    greatest `weight` stands for the job.
    """

    # The value to apply. With None the setting only looks.
    wanted: str | None
    effect: Effect
    tell: Callable[[Observation, float], None]

    def report(
        self, had: object, site: Site = NOWHERE, *, effect: Effect | None = None, weight: float = 0
    ) -> None:
        """Say that the setting applies to this job, and has been applied if it is wanted."""
        state = State.APPLICABLE if self.wanted is None else State.APPLIED
        self.tell(Observation(state, _text(had), effect or self.effect, *site), weight)

    def refuse(self, had: object, reason: str, site: Site = NOWHERE, *, weight: float = 0) -> None:
        self.tell(Observation(State.REFUSED, _text(had), self.effect, *site, reason), weight)


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Setting:
    """One thing that Trimtab can change in an unedited job. Its values are always text."""

    name: str
    summary: str
    # The values that it takes: these words, or a range of whole numbers.
    takes: Sequence[str] | range
    # The causes of the findings that call for it.
    causes: Sequence[str]
    # Runs at the start of each Python in the job. It hooks what it needs, reports what the job
    # has, and makes the change if `Handle.wanted` is set.
    install: Callable[[Handle], None]
    # Values that may be better than the one which the job had, the most promising first.
    propose: Callable[[str, Machine], Sequence[object]]
    # A sentence that says how to make a value permanent.
    edit: Callable[[str, Observation], str]
    effect: Effect = Effect.NOTHING
    # A sentence, for a setting that is tried only when asked for.
    risk: str = ""
    # The variables that a process must start with for a value, given those that it would have.
    variables: Callable[[str, Mapping[str, str]], Mapping[str, str]] = lambda value, present: {}

    @property
    def is_default(self) -> bool:
        return not self.risk

    def values(self, seen: Observation | None, machine: Machine) -> list[str]:
        """The values worth trying on a job, the most promising first."""
        if seen is None or seen.state is State.REFUSED:
            return []
        proposed = dict.fromkeys(map(str, self.propose(seen.had, machine)))
        return [value for value in proposed if value != seen.had and self.accepts(value)]

    def accepts(self, value: str) -> bool:
        if isinstance(self.takes, range):
            return value.isascii() and value.isdigit() and int(value[:12]) in self.takes
        return value in self.takes
