"""Finds a rank that falls behind in a job whose ranks do not wait for each other.

Where they do wait, one rank's steps show any rank's slowness, and nothing is ever found here.
"""

import statistics
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_core.states import RunState

_LAG = 1.12
_FEWEST_STEPS = 8
_FEWEST_SECONDS = 4.0
# Ranks report at different moments, so a pause may fall into one's interval and not another's.
_INTERVALS = 3


class Lag(BaseModel):
    # Each rank's steps and seconds at the last look, as float64.
    packed: bytes = b""
    behind: list[int] = []
    intervals: int = 0
    # Seconds for a step, in the last interval.
    slowest: float = 0.0
    peers: float = 0.0

    @property
    def is_lasting(self) -> bool:
        return self.intervals >= _INTERVALS

    def look(self, ranks: Sequence[Rank]) -> None:
        stepping = [rank for rank in ranks if rank.state == RunState.RUNNING and rank.steps]
        now = np.array([(rank.steps, rank.stepping_seconds) for rank in stepping], np.float64)
        before = np.frombuffer(self.packed).reshape(-1, 2)
        if len(now) < 2 or before.shape != now.shape:
            self.packed, self.intervals = now.tobytes(), 0
            return
        steps, seconds = (now - before).T
        if steps.min() < _FEWEST_STEPS or seconds.min() < _FEWEST_SECONDS:
            return
        self.packed = now.tobytes()
        paces = list(zip(stepping, (seconds / steps).tolist(), strict=True))
        usual = {
            role: statistics.median_low(pace for rank, pace in paces if rank.role == role)
            for role in {rank.role for rank in stepping}
        }
        slow = [(pace, rank) for rank, pace in paces if pace > _LAG * usual[rank.role] > 0]
        behind = sorted(rank.rank for _, rank in slow)
        self.intervals = self.intervals + 1 if set(behind) & set(self.behind) else len(behind[:1])
        self.behind = behind
        if slow:
            self.slowest, slowest = max(slow, key=lambda each: each[0])
            self.peers = usual[slowest.role]
