"""How long a steady rise must have lasted to be reported.

A cache that is filling looks just like a leak, and only time tells them apart. So the wait is long
where there is reason to expect a cache, and short where the job has little time left.
"""

from dataclasses import dataclass
from enum import Enum, auto

from trimtab_core.states import RunState

_USUAL_SECONDS = 20.0
_IF_IT_MAY_STOP_SECONDS = 3600.0
# Near its limit, and at the end of a run, there is no more time to wait. A job whose steps are not
# seen must show more, since its start-up cannot be left out.
_LEAST_SECONDS = 0.5
_LEAST_SECONDS_WITHOUT_STEPS = 5.0
_LEAST_SECONDS_OF_A_WHOLE_RUN = 5.0
_MOST_OF_THE_RUN = 0.6
# What may stop by itself is reported once it has taken three quarters of the room that it had.
_ROOM_LEFT_IF_IT_MAY_STOP = 1 / 3
# A rise that would take this long to do harm is passed over, until it is this share of the whole.
_OUT_OF_SIGHT_SECONDS = 90 * 86400
_LARGE_SHARE = 1 / 3


class Doubt(Enum):
    """A reason to think that a rise may stop by itself."""

    # Nothing shows a cache, but this is when one would fill.
    FIRST_EPOCH = auto()
    START_UP = auto()
    # The user's code looks things up in the container, or empties it.
    CACHE = auto()
    # The container has a greatest length.
    BOUNDED = auto()


@dataclass(frozen=True)
class Circumstances:
    has_steps: bool
    doubt: Doubt | None
    state: RunState
    watched_seconds: float
    risen_share: float
    # Infinite if no limit is known.
    seconds_left: float


def is_due(seconds: float, given: Circumstances) -> bool:
    """`seconds` is how long the rise has lasted."""
    if seconds < (_LEAST_SECONDS if given.has_steps else _LEAST_SECONDS_WITHOUT_STEPS):
        return False
    if given.seconds_left > _OUT_OF_SIGHT_SECONDS and given.risen_share < _LARGE_SHARE:
        return False
    if _is_the_last_chance(given):
        most_of_the_run = max(
            _LEAST_SECONDS_OF_A_WHOLE_RUN, _MOST_OF_THE_RUN * given.watched_seconds
        )
        return seconds >= min(_USUAL_SECONDS, most_of_the_run, given.seconds_left)
    if given.doubt:
        return seconds >= min(
            _IF_IT_MAY_STOP_SECONDS, given.seconds_left / _ROOM_LEFT_IF_IT_MAY_STOP
        )
    return seconds >= min(_USUAL_SECONDS, given.seconds_left)


def _is_the_last_chance(given: Circumstances) -> bool:
    if given.state == RunState.RUNNING or given.doubt == Doubt.BOUNDED:
        return False
    # A run that was cut short has had no chance to end its start-up or to fill its cache.
    return given.state == RunState.SUCCEEDED or given.doubt in (None, Doubt.FIRST_EPOCH)
