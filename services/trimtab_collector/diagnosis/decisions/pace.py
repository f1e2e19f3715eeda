"""Tells from the time between steps that a job has slowed down.

A *period* runs from one step's start to the next one's. A *level* is the mean of some periods
without their longest eighth, or up to a fifth if those are pauses, which is what keeps evaluation
and checkpoints out of it. The usual level comes from the first *blocks* of periods and can only
fall afterwards, so warm-up is forgotten and a creep is not.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from trimtab_analysis.arrays import MAD_SCALE, Floats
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
        works = np.concatenate([self._works(), work or np.zeros(len(starts_ns))])
        self.packed_work = works[-_KEPT_PERIODS[1] :].astype(np.float32).tobytes()
        known = [] if self.last_start_ns is None else [self.last_start_ns]
        new = np.diff(np.array([*known, *starts_ns], np.float64)) / 1e9
        new = np.maximum(new, 1e-9)
        self.last_step, self.last_start_ns = last_step, starts_ns[-1]
        warm_up = max(0, _WARM_UP_STEPS - self.seen)
        self.seen += len(new)
        if not len(new := new[warm_up:]):
            return
        self.longest_pause = max(self.longest_pause, float(new.max()))
        periods = np.concatenate([self._periods(), new])
        self.not_in_a_block += len(new)
        self._make_blocks(periods)
        fewest, most = _KEPT_PERIODS
        kept = min(max(fewest, max(_WINDOWS) * self._window(periods)), most)
        self.packed = periods[-kept:].astype(np.float32).tobytes()
        self.packed_work = self.packed_work[-4 * (kept + 1) :] if works.any() else b""
        self.not_in_a_block = min(self.not_in_a_block, kept)

    def more_work_explains(self, slowdown: Slowdown) -> bool:
        usual = statistics.fmean(block.work for block in self.usual_blocks)
        latest = self._works()[-max(_SHORTEST_WINDOW, self.last_step - slowdown.first_step) :]
        more = float(latest.mean()) / usual if usual and len(latest) else 1.0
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

    def _periods(self) -> Floats:
        return np.frombuffer(self.packed, np.float32).astype(np.float64)

    def _works(self) -> Floats:
        return np.frombuffer(self.packed_work, np.float32).astype(np.float64)

    def _window(self, periods: Floats) -> int:
        latest = level(periods[-_SHORTEST_WINDOW:]) if len(periods) else 1.0
        return max(_SHORTEST_WINDOW, int(_SHORTEST_WINDOW_SECONDS / latest))

    def _margin(self, size: int, least: float = LEAST_SLOWDOWN) -> float:
        """By what share the level of so many periods may differ from the usual by chance."""
        blocks = self.usual_blocks
        # The median, since a block in which warm-up ended is noisy for no lasting reason. The
        # fewer blocks there are, the more it may understate.
        noise = statistics.median(block.noise for block in blocks) * (1 + 0.6 / len(blocks))
        if len(blocks) > _YOUNG_BLOCKS:
            # Noise that comes in waves shows between blocks, and not within them.
            apart = statistics.median(abs(block.level - self.usual) for block in blocks)
            noise = max(noise, MAD_SCALE * apart * math.sqrt(blocks[-1].size))
        error = noise * math.sqrt(1 / size + 1 / sum(block.size for block in blocks))
        return max(least, _STANDARD_ERRORS * error / self.usual)

    def _make_blocks(self, periods: Floats) -> None:
        while self.not_in_a_block >= _BLOCK:
            waiting = periods[-self.not_in_a_block :]
            size = max(_BLOCK, int(_BLOCK_SECONDS / level(waiting[:_BLOCK])))
            if size > len(waiting):
                return
            self.not_in_a_block -= size
            end = self.seen - self.not_in_a_block
            chosen = waiting[:size]
            works = self._works()[: -1 - self.not_in_a_block][-size:]
            work = float(works.mean()) if len(works) else 0.0
            self._learn(
                Block(end=end, size=size, level=level(chosen), noise=_noise(chosen), work=work)
            )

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

    def _describe(self, periods: Floats, size: int) -> Slowdown:
        usual, slow = self.usual, level(periods[-size:])
        # The slowdown began where the most periods after it are nearer to slow than to usual.
        count = int(np.argmax(np.cumsum(np.sign(periods - (usual + slow) / 2)[::-1]))) + 1
        before = periods[:-count][-max(4 * _BLOCK, 2 * size) :]
        is_creeping = len(before) < _BLOCK or level(before) > usual + (slow - usual) / 5
        first_step = max(0, self.last_step - count)
        return Slowdown(first_step, max(slow, level(periods[-count:])), is_creeping)


def level(periods: Floats) -> float:
    return float(_without_longest(periods).mean())


def _without_longest(periods: Floats) -> Floats:
    ordered, count = np.sort(periods), len(periods)
    pauses = count - int(ordered.searchsorted(2 * ordered[count // 2]))
    return ordered[: max(1, count - max(math.ceil(count / 8), min(pauses, max(2, count // 5))))]


def _noise(periods: Floats) -> float:
    """Tukey and McLaughlin's figure for a trimmed mean, from the winsorised periods."""
    kept = _without_longest(periods)
    return float(np.minimum(periods, kept[-1]).std(ddof=1)) * len(periods) / len(kept)
