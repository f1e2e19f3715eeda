"""One attempt's steps and usage at the resolution of a chart."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from trimtab_analysis.arrays import Floats
from trimtab_collector.views.grid import Extent, Grid
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import Charts, Curve, RankCurve, RoleCurves

_POINTS = 256
_HEAT_COLUMNS = 128
# Each rank up to this many has a row of its own, so that one slow rank is not averaged away.
_KEPT_RANKS = 1024
_SHOWN_RANKS = 32
_MOST_ROLES = 8


@dataclass
class Cursor:
    """How far one member's reports have been added."""

    sequence: int = -1
    # The number of its last step, and that step's end on the member's own clock.
    number: int | None = None
    end_ns: float = 0


class Rollup:
    def __init__(self, dumped: dict[str, Any] | None = None) -> None:
        self.cursors: dict[str, Cursor] = {}
        self._steps = {
            "whole": Grid(1, _POINTS),
            "latest": Grid(1, _POINTS, sliding=True),
            "ranks": Grid(_KEPT_RANKS, _HEAT_COLUMNS),
        }
        self._usage: dict[str, tuple[Grid, Grid]] = {}
        if dumped is None:
            return
        self.cursors = {member: Cursor(*rest) for member, *rest in dumped["cursors"]}
        for name, grid in self._steps.items():
            grid.load(dumped[name])
        for role, cpu, memory in dumped["usage"]:
            for grid, cells in zip(self._usage_of(role), (cpu, memory), strict=True):
                grid.load(cells)

    def dump(self) -> dict[str, Any]:
        return {
            "cursors": [[member, *astuple(cursor)] for member, cursor in self.cursors.items()],
            **{name: grid.dump() for name, grid in self._steps.items()},
            "usage": [[role, a.dump(), b.dump()] for role, (a, b) in self._usage.items()],
        }

    def add(self, found: Sequence[native.MemberBatch]) -> None:
        """Add MemberBatch messages, among which each member's come in the order of its reports."""
        ranks: list[int] = []
        numbers: list[int] = []
        durations: list[int] = []
        periods: list[float] = []
        samples: dict[str, tuple[list[int], list[float], list[int]]] = {}
        for each in found:
            steps, sampled = each.batch.steps, each.batch.samples
            ranks += [each.rank] * len(steps.number)
            numbers += steps.number
            durations += steps.duration_ns
            periods += _periods(self.cursors.setdefault(each.member_id, Cursor()), steps)
            if sampled.time_ns:
                times, cores, sizes = samples.setdefault(each.role, ([], [], []))
                times += [(time + each.batch.clock_offset_ns) // 10**9 for time in sampled.time_ns]
                cores += sampled.cpu_cores
                sizes += sampled.memory_bytes
        self._steps["ranks"].add(
            np.array(ranks, np.int64), np.array(numbers, np.int64), np.array(durations, float) / 1e9
        )
        for name in ("whole", "latest"):
            _add_to_curve(self._steps[name], numbers, np.array(periods, float) / 1e9)
        for role, (times, cores, sizes) in samples.items():
            if role in self._usage or len(self._usage) < _MOST_ROLES:
                cpu, memory = self._usage_of(role)
                _add_to_curve(cpu, times, np.array(cores, float))
                _add_to_curve(memory, times, np.array(sizes, float))

    def charts(self) -> Charts:
        return Charts(
            step_seconds=_curve(self._steps["whole"]),
            latest_step_seconds=_curve(self._steps["latest"]),
            ranks=_rank_curves(self._steps["ranks"]),
            roles=[
                RoleCurves(role, _curve(cpu), _curve(memory))
                for role, (cpu, memory) in sorted(self._usage.items())
            ],
        )

    def _usage_of(self, role: str) -> tuple[Grid, Grid]:
        return self._usage.setdefault(role, (Grid(1, _POINTS), Grid(1, _POINTS)))


def _periods(cursor: Cursor, steps: native.Steps) -> list[float]:
    """Each step with the time before it, in which its data was loaded. Moves the cursor on."""
    periods = []
    for number, start, duration in zip(
        steps.number, steps.start_ns, steps.duration_ns, strict=True
    ):
        end = float(start + duration)
        periods.append(end - cursor.end_ns if cursor.number == number - 1 else duration)
        cursor.number, cursor.end_ns = number, end
    return periods


def _add_to_curve(grid: Grid, positions: Sequence[int], values: Floats) -> None:
    grid.add(np.zeros(len(values), dtype=np.int64), np.array(positions, np.int64), values)


def _curve(grid: Grid) -> Curve | None:
    if not grid.columns.size:
        return None
    return Curve(*_axis(grid.columns), grid.means()[0].tolist(), grid.peaks()[0].tolist())


def _rank_curves(grid: Grid) -> list[RankCurve]:
    means, shown = grid.means(), grid.rows.merged_to(_SHOWN_RANKS)
    first_ranks = grid.rows.positions()
    curves = []
    for group in range(shown.first, shown.last + 1):
        members = first_ranks >> shown.shift == group
        slowest = np.fmax.reduce(means[members])
        if not np.isnan(slowest).all():
            first, last = first_ranks[members][[0, -1]].tolist()
            curve = Curve(*_axis(grid.columns), slowest.tolist())
            curves.append(RankCurve(first, last + (1 << grid.rows.shift) - 1, curve))
    return curves


def _axis(columns: Extent) -> tuple[int, int]:
    return columns.first << columns.shift, 1 << columns.shift
