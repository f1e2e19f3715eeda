"""Decides whether memory is rising steadily.

It goes by the floor: at each moment, the least that has been held since. Whatever is freed again,
as in a spike or a sawtooth, leaves no mark on that.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from trimtab_core.growth.curve import Part, Point

# A stretch is cut into this many pieces, and each must rise. So three jumps are never growth.
_PIECES = 4
_FINE_PIECES = 12
_SHORTER = 0.88
# The last readings may hold what is about to be freed, so this share of a stretch is not judged.
_UNSETTLED = 0.04
_LEAST_POINTS = 8
# In steps, or in seconds.
_LEAST_LENGTH = 5
_LEAST_BYTES = 48 * 2**20
_LEAST_SHARE = 0.03
# The least that a piece may rise beside the usual one, and the later pieces beside the earlier.
_EVEN = 0.4
_UNSLOWED = 0.7
# Both are eased by this factor for growth that is known, so that a finding does not come and go.
_EASED = 0.75
# A fine piece is a pause if it rose by less than this share of the usual.
_FLAT = 0.25
# The rise must be this many times the readings' usual height above the floor.
_ABOVE_THE_SCATTER = 2
# These shares of the rise are the least that must lie above all earlier peaks, and the most by
# which its lows may fall back on the way.
_NEW_GROUND = 0.25
_SETBACKS = 0.05
# A part has the growth if it rose by this share of the most that any did. Together such parts must
# have the second share of the whole.
_LIKE_THE_WORST = 0.4
_ACCOUNTED_FOR = 0.4


@dataclass(frozen=True)
class Rise:
    points: Sequence[Point]
    # In the unit that progress was given in.
    first: float
    last: float
    bytes_per_unit: float
    from_bytes: int
    to_bytes: int

    @property
    def seconds(self) -> float:
        return self.points[-1].time - self.points[0].time

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_per_unit * (self.last - self.first) / self.seconds

    @property
    def latest_peak(self) -> int:
        return max(each.high for each in self.points[-len(self.points) // _PIECES :])

    def parts(self) -> list[Part]:
        """The parts that have risen, if they account for it."""
        count = len(self.points) // _PIECES
        early, late = self.points[:count], self.points[-count:]

        def gain(part: Part) -> int:
            before = min((each.parts[part] for each in early if part in each.parts), default=0)
            return min(each.parts.get(part, 0) for each in late) - before

        gains = {part: gain(part) for part in late[-1].parts}
        risen = [part for part in gains if gains[part] >= _LIKE_THE_WORST * max(gains.values())]
        whole = min(each.low for each in late) - min(each.low for each in early)
        return sorted(risen) if sum(gains[p] for p in risen) >= _ACCOUNTED_FOR * whole else []


def find_rise(
    points: Sequence[Point], progress: Sequence[float], *, is_known: bool = False
) -> Rise | None:
    """The longest stretch up to now that rose throughout, unless it is levelling off.

    `progress` has each point's step, or its time. In steps, an evaluation is no pause in a leak.
    """
    floors = list(accumulate((each.low for each in reversed(points)), min))[::-1]
    if len(points) < _LEAST_POINTS or floors[-1] - floors[0] < _LEAST_BYTES:
        return None
    ease = _EASED if is_known else 1.0

    def rises(length: float, pieces: int) -> list[int]:
        start, width = progress[-1] - length, length * (1 - _UNSETTLED) / pieces
        edges = (bisect.bisect_left(progress, start + n * width) for n in range(pieces + 1))
        return [floors[after] - floors[before] for before, after in pairwise(edges)]

    length = progress[-1] - progress[0]
    while True:
        first = bisect.bisect_left(progress, progress[-1] - length)
        pieces = rises(length, _PIECES)
        usual = median(pieces)
        if len(points) - first < _LEAST_POINTS or length < _LEAST_LENGTH:
            return None
        if min(pieces) > ease * _EVEN * usual:
            break
        length *= _SHORTER

    risen = usual * _PIECES
    if risen < max(_LEAST_BYTES, _LEAST_SHARE * floors[-1]):
        return None
    if _is_levelling_off(pieces, rises(length, _FINE_PIECES), ease):
        return None
    if _wanders(points[first:], risen / ease) or not _stands_out(points, floors, first, risen):
        return None
    rate = risen / (length * (1 - _UNSETTLED))
    return Rise(points[first:], progress[first], progress[-1], rate, floors[first], floors[-1])


def _is_levelling_off(pieces: Sequence[int], fine: Sequence[int], ease: float) -> bool:
    """It has slowed, or it has paused as it never did before. A staircase pauses all along."""
    has_slowed = (pieces[-2] + pieces[-1]) / 2 < ease * _UNSLOWED * min(pieces[:2])
    flat = _FLAT * median(pieces) * len(pieces) / len(fine)
    return has_slowed or fine[-1] < flat <= min(fine[2:-2])


def _wanders(points: Sequence[Point], risen: float) -> bool:
    """A heap under batches of changing size drifts both ways, and a leak's lows only go up."""
    width = math.ceil(len(points) / _FINE_PIECES)
    lows = [min(p.low for p in points[n : n + width]) for n in range(0, len(points) - width, width)]
    return sum(max(0, before - after) for before, after in pairwise(lows)) > _SETBACKS * risen


def _stands_out(points: Sequence[Point], floors: Sequence[int], first: int, risen: float) -> bool:
    """Whether the rise is more than the readings' scatter, and than a sawtooth's next tooth."""
    scatter = median(p.low - floor for p, floor in zip(points[first:], floors[first:], strict=True))
    earlier_peak = max((each.high for each in points[:first]), default=0)
    gained = max(each.high for each in points[first:]) - earlier_peak
    return risen > _ABOVE_THE_SCATTER * scatter and gained > _NEW_GROUND * risen
