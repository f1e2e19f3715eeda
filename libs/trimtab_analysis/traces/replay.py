"""Works out how long each step would take if some of its parts took other times."""

from dataclasses import dataclass

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.traces.trace import Kind, Trace


@dataclass(frozen=True)
class Remedy:
    """Factors for the seconds of each entry, and for the transfer time of each exchange."""

    entries: Floats | float = 1.0
    transfers: Floats | float = 1.0


class Replay:
    """Ranks start a step together, and an exchange ends its transfer time after the last arrival.

    The order in which things can happen is found once, as waves that hold at most one event of a
    lane. A replay then costs a few array operations for each wave, whatever the number of ranks.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._lanes = len(trace.ranks) * len(trace.steps)
        self._work = np.where(trace.is_of(Kind.TRANSFER, Kind.WAITING), 0, trace.seconds)
        self._events = np.flatnonzero(trace.is_of(Kind.POST, Kind.AWAIT))
        self._lane = trace.lane[self._events]
        self._exchange = trace.exchange[self._events]
        self._meeting = trace.exchanges.meeting[self._exchange]
        self._waves = self._find_waves()

    def step_seconds(self, remedy: Remedy) -> Floats:
        trace = self._trace
        work = self._work * remedy.entries
        totals = arrays.sums(trace.lane, work, self._lanes)
        # When each event would come if its rank never had to wait.
        unhindered = np.cumsum(work)[self._events] - (np.cumsum(totals) - totals)[self._lane]
        transfer = (trace.exchanges.transfer * remedy.transfers)[self._exchange]
        delay = np.zeros(self._lanes)
        arrival = np.zeros(len(trace.exchanges.meeting))
        for posts, awaits in self._waves:
            np.maximum.at(
                arrival, self._meeting[posts], unhindered[posts] + delay[self._lane[posts]]
            )
            lanes = self._lane[awaits]
            end = arrival[self._meeting[awaits]] + transfer[awaits]
            delay[lanes] = np.maximum(delay[lanes], end - unhindered[awaits])
        slowest: Floats = (totals + delay).reshape(trace.shape).max(axis=0)
        return slowest

    def _find_waves(self) -> list[tuple[Ints, Ints]]:
        is_post = self._trace.kind[self._events] == Kind.POST
        absent = np.bincount(self._meeting[is_post])
        lanes = np.unique(self._lane)
        position = np.searchsorted(self._lane, lanes)
        stop = np.searchsorted(self._lane, lanes, "right")
        waves = []
        while len(position):
            can_go = is_post[position] | (absent[self._meeting[position]] == 0)
            if not can_go.any():
                # Lost records have matched exchanges in a circle. Go on without those peers.
                can_go[:] = True
            events = position[can_go]
            posts = events[is_post[events]]
            np.subtract.at(absent, self._meeting[posts], 1)
            waves.append((posts, events[~is_post[events]]))
            position = position + can_go
            position, stop = position[position < stop], stop[position < stop]
        return waves
