"""A figure's whole history in a few hundred points: close together of late, and sparse long ago."""

import bisect
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

# A point may stand for this share of its age, and at most this share of the whole history.
_SHARE_OF_AGE = 1 / 24
_SHARE_OF_HISTORY = 1 / 96
_THIN_EVERY = 64


class Part(NamedTuple):
    """A rank's own process, or all those that it has started."""

    rank: int
    is_workers: bool = False


class Point(NamedTuple):
    """The lowest of some readings, with its time and its parts, and the highest of them."""

    time: float
    low: int
    high: int = 0
    parts: Mapping[Part, int] = {}


class Curve:
    """One thread may add while another reads."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._thin_at = _THIN_EVERY

    def add(self, point: Point) -> None:
        self._points.append(point)
        if len(self._points) >= self._thin_at:
            self._points = _thinned(self._points)
            self._thin_at = len(self._points) + _THIN_EVERY

    @property
    def points(self) -> list[Point]:
        return list(self._points)


def value_at(points: Sequence[Point], time: float) -> float:
    """Interpolates between the lows on either side of `time`."""
    index = bisect.bisect_left(points, time, key=attrgetter("time"))
    if index in (0, len(points)):
        return points[max(0, index - 1)].low
    before, after = points[index - 1], points[index]
    return before.low + (after.low - before.low) * (time - before.time) / (after.time - before.time)


def _thinned(points: Sequence[Point]) -> list[Point]:
    now = points[-1].time
    widest = (now - points[0].time) * _SHARE_OF_HISTORY
    kept, began = [points[0]], points[0].time
    for point in points[1:]:
        if point.time - began < min(widest, (now - point.time) * _SHARE_OF_AGE):
            lower = min(kept[-1], point, key=attrgetter("low"))
            kept[-1] = lower._replace(high=max(kept[-1].high, point.high))
        else:
            kept.append(point)
            began = point.time
    return kept
