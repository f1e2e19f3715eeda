"""Tells from the time between steps that a job has slowed down.

A *period* runs from one step's start to the next one's. A *level* is the mean of some periods
without their longest eighth, or up to a fifth if those are pauses, which is what keeps evaluation
and checkpoints out of it. The usual level comes from the first *blocks* of periods and can only
fall afterwards, so warm-up is forgotten and a creep is not.

The periods are plain lists: at a block's size, a call of NumPy costs more than the work does.
"""

import bisect
import math
import statistics
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from trimtab_analysis.arrays import MAD_SCALE
from trimtab_analysis.profiles.comparing import slowdown_allowed_for

# The least slowdown that counts, as a share, and how many standard errors it must also exceed.
LEAST_SLOWDOWN = 0.10
_STANDARD_ERRORS = 5.0
_LEAST_AGAINST_EARLIER_RUNS = 0.12
_MORE_WORK = 1.03
_WARM_UP_STEPS = 5
_SHORTEST_WINDOW = 8
_SHORTEST_WINDOW_SECONDS = 1.0
# Longer windows find a slowdown that a job's own noise hides from the shorter. They also ask for
# less, since a level understates a slowdown that comes unevenly.
_WINDOWS = {1: LEAST_SLOWDOWN, 2: 0.09, 4: 0.08, 8: 0.08}
_BLOCK = 16
_BLOCK_SECONDS = 0.25
_USUAL_BLOCKS = 12
# While there are so few, one faster block shows that warm-up is over. Later it takes three.
_YOUNG_BLOCKS = 4
_KEPT_PERIODS = (256, 8192)


class Block(BaseModel):
    # How many periods had been seen at its end.
    end: int
    size: int
    level: float
    # The standard deviation that each period brings to a level.
    noise: float
    # The mean work in a step; 0 if that is not known.
    work: float = 0.0


@dataclass(frozen=True)
class Slowdown:
    first_step: int
    level: float
    is_creeping: bool


class Pace(BaseModel):
    last_step: int = 0
    last_start_ns: int | None = None
    seen: int = 0
    longest_pause: float = 0.0
    # The latest periods, as float32.
    packed: bytes = b""
    # The work of the step that begins each of those, and last that of the latest step.
    packed_work: bytes = b""
    not_in_a_block: int = 0
    usual_blocks: list[Block] = []
    faster_blocks: list[Block] = []
    # The run's first blocks, warm-up and all, for later runs to be compared with.
    first_blocks: list[Block] = []

    @property
    def usual(self) -> float:
        """0 until there has been a block."""
        return statistics.median_low([block.level for block in self.usual_blocks] or [0.0])

    @property
    def current(self) -> float:
        periods = self._periods()
        return level(periods[-self._window(periods) :]) if len(periods) else 0.0

    def add(self, last_step: int, starts_ns: Sequence[int], work: Sequence[int] = ()) -> None:
        new_work = array("f", work).tobytes() or bytes(4 * len(starts_ns))
        self.packed_work = (self.packed_work + new_work)[-4 * _KEPT_PERIODS[1] :]
        known = [] if self.last_start_ns is None else [self.last_start_ns]
        new = [(b - a) / 1e9 if b > a else 1e-9 for a, b in pairwise([*known, *starts_ns])]
        self.last_step, self.last_start_ns = last_step, starts_ns[-1]
        warm_up = max(0, _WARM_UP_STEPS - self.seen)
        self.seen += len(new)
        if not len(new := new[warm_up:]):
            return
        self.longest_pause = max(self.longest_pause, *new)
        periods = self._periods() + new
        self.not_in_a_block += len(new)
        self._make_blocks(periods)
        fewest, most = _KEPT_PERIODS
        kept = min(max(fewest, max(_WINDOWS) * self._window(periods)), most)
        self.packed = array("f", periods[-kept:]).tobytes()
        self.packed_work = self.packed_work[-4 * (kept + 1) :] if any(self.packed_work) else b""
        self.not_in_a_block = min(self.not_in_a_block, kept)

    def more_work_explains(self, slowdown: Slowdown) -> bool:
        usual = statistics.fmean(block.work for block in self.usual_blocks)
        latest = self._works()[-max(_SHORTEST_WINDOW, self.last_step - slowdown.first_step) :]
        more = statistics.fmean(latest) / usual if usual and len(latest) else 1.0
        return more > _MORE_WORK and slowdown.level < slowdown_allowed_for(more) * self.usual

    def forget_usual(self) -> None:
        """The job has changed by plan, and the next blocks are its usual ones."""
        self.usual_blocks, self.faster_blocks, self.not_in_a_block = [], [], 0

    def slowdown(self) -> Slowdown | None:
        periods, usual = self._periods(), self.usual
        if not usual:
            return None
        shortest = self._window(periods)
        now = level(periods[-shortest:])
        if now < usual * (1 + min(_WINDOWS.values()) / 2):
            return None
        for multiple, least in _WINDOWS.items():
            if (size := multiple * shortest) > len(periods):
                break
            window, margin = periods[-size:], self._margin(size, least)
            # In both halves and still now: a burst is no slowdown, however large.
            lowest = min(now, level(window[: size // 2]), level(window[size // 2 :]))
            if level(window) > usual * (1 + margin) and lowest > usual * (1 + margin / 2):
                return self._describe(periods, size)
        return None

    def has_stayed_below(self, seconds: float, since_step: int) -> bool:
        periods = self._periods()
        size = 2 * self._window(periods)
        return size <= min(len(periods), self.last_step - since_step) and all(
            level(periods[-last:]) < seconds for last in (size, size // 2)
        )

    def level_of_earlier_runs(self, earlier: Sequence["Pace"]) -> float | None:
        """Their level at this point of a run, if this run is clearly slower."""
        levels = [max(pace.usual, pace._level_around(self.seen)) for pace in earlier if pace.usual]
        if not levels:
            return None
        theirs = statistics.median(levels)
        spread = statistics.median(abs(each - theirs) for each in levels) / theirs
        size = sum(block.size for block in self.usual_blocks)
        margin = max(_LEAST_AGAINST_EARLIER_RUNS, self._margin(size), 3 * spread)
        return theirs if min(self.usual, self.current) > theirs * (1 + margin) else None

    def _periods(self) -> list[float]:
        return _unpacked(self.packed)

    def _works(self) -> list[float]:
        return _unpacked(self.packed_work)

    def _window(self, periods: Sequence[float]) -> int:
        latest = level(periods[-_SHORTEST_WINDOW:]) if len(periods) else 1.0
        return max(_SHORTEST_WINDOW, int(_SHORTEST_WINDOW_SECONDS / latest))

    def _margin(self, size: int, least: float = LEAST_SLOWDOWN) -> float:
        """By what share the level of so many periods may differ from the usual by chance."""
        blocks, usual = self.usual_blocks, self.usual
        # The median, since a block in which warm-up ended is noisy for no lasting reason. The
        # fewer blocks there are, the more it may understate.
        noise = statistics.median(block.noise for block in blocks) * (1 + 0.6 / len(blocks))
        if len(blocks) > _YOUNG_BLOCKS:
            # Noise that comes in waves shows between blocks, and not within them.
            apart = statistics.median(abs(block.level - usual) for block in blocks)
            noise = max(noise, MAD_SCALE * apart * math.sqrt(blocks[-1].size))
        error = noise * math.sqrt(1 / size + 1 / sum(block.size for block in blocks))
        return max(least, _STANDARD_ERRORS * error / usual)

    def _make_blocks(self, periods: Sequence[float]) -> None:
        all_works = self._works()
        while self.not_in_a_block >= _BLOCK:
            first = len(periods) - self.not_in_a_block
            size = max(_BLOCK, int(_BLOCK_SECONDS / level(periods[first : first + _BLOCK])))
            if size > self.not_in_a_block:
                return
            self.not_in_a_block -= size
            end = self.seen - self.not_in_a_block
            chosen = periods[first : first + size]
            if self._has_nothing_to_learn(level(chosen)):
                self.faster_blocks = []
                continue
            works = all_works[-1 - self.not_in_a_block - size : -1 - self.not_in_a_block]
            work = statistics.fmean(works) if works else 0.0
            self._learn(
                Block(end=end, size=size, level=level(chosen), noise=_noise(chosen), work=work)
            )

    def _has_nothing_to_learn(self, block_level: float) -> bool:
        """True of nearly every block of a long run: enough are known, and it is no faster."""
        is_full = len(self.first_blocks) == len(self.usual_blocks) == _USUAL_BLOCKS
        return is_full and block_level * (1 + LEAST_SLOWDOWN) >= self.usual

    def _learn(self, block: Block) -> None:
        if len(self.first_blocks) < _USUAL_BLOCKS:
            self.first_blocks.append(block)
        if not self.usual_blocks:
            self.usual_blocks = [block]
            return
        margin = self._margin(block.size)
        if block.level * (1 + margin) < self.usual:
            self.faster_blocks.append(block)
            if len(self.usual_blocks) <= _YOUNG_BLOCKS or len(self.faster_blocks) == 3:
                self.usual_blocks, self.faster_blocks = self.faster_blocks, []
            return
        self.faster_blocks = []
        if len(self.usual_blocks) >= _YOUNG_BLOCKS:
            margin /= 2  # Otherwise a fault just within the margin would become the usual.
        if len(self.usual_blocks) < _USUAL_BLOCKS and block.level < self.usual * (1 + margin):
            self.usual_blocks.append(block)

    def _level_around(self, seen: int) -> float:
        near = [b.level for b in self.first_blocks if seen - 3 * b.size < b.end <= seen]
        return min(near, default=0.0)

    def _describe(self, periods: Sequence[float], size: int) -> Slowdown:
        usual, slow = self.usual, level(periods[-size:])
        # The slowdown began where the most periods after it are nearer to slow than to usual.
        sides = np.sign(np.array(periods) - (usual + slow) / 2)
        count = int(np.argmax(np.cumsum(sides[::-1]))) + 1
        before = periods[:-count][-max(4 * _BLOCK, 2 * size) :]
        is_creeping = len(before) < _BLOCK or level(before) > usual + (slow - usual) / 5
        first_step = max(0, self.last_step - count)
        return Slowdown(first_step, max(slow, level(periods[-count:])), is_creeping)


def level(periods: Sequence[float]) -> float:
    return statistics.fmean(_without_longest(periods))


def _without_longest(periods: Sequence[float]) -> list[float]:
    ordered, count = sorted(periods), len(periods)
    pauses = count - bisect.bisect_left(ordered, 2 * ordered[count // 2])
    return ordered[: max(1, count - max(math.ceil(count / 8), min(pauses, max(2, count // 5))))]


def _noise(periods: Sequence[float]) -> float:
    """Tukey and McLaughlin's figure for a trimmed mean, from the winsorised periods."""
    kept, count = _without_longest(periods), len(periods)
    winsorised = kept + kept[-1:] * (count - len(kept))
    deviation = math.dist(winsorised, [statistics.fmean(winsorised)] * count) / math.sqrt(count - 1)
    return deviation * count / len(kept)


def _unpacked(packed: bytes) -> list[float]:
    return array("f", packed).tolist()
