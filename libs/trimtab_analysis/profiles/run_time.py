"""Accounts for all of a run's wall time."""

from collections import defaultdict
from dataclasses import astuple

import numpy as np

from trimtab_analysis.arrays import Floats
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.timeline import Part, Timeline
from trimtab_protos.trimtab.collector.v1 import RunTime


def run_time(run: Run) -> tuple[RunTime, float]:
    """The times and the goodput. Call it after the causes have marked the rows that they blame."""
    last = min(run.ranks or run.everyone, key=lambda each: float(_useful(each).sum()))
    attempts = [*run.earlier_attempts, last]
    spent: defaultdict[str, float] = defaultdict(float)
    clock = min(min(each.launched, each.starts[0]) for each in attempts)
    for number, timeline in enumerate(attempts):
        stepped = np.flatnonzero(timeline.steps)
        judged = np.flatnonzero(timeline.training)
        index = np.arange(len(timeline.steps))
        is_start = index < (judged[0] if len(judged) else 1)
        is_restart = (index > (stepped[-1] if len(stepped) else 0)) & (timeline is not last)
        parts = {
            "compilation": timeline.total(timeline.of(Part.COMPILATION)),
            "evaluation": timeline.total(timeline.of(Part.EVALUATION)),
            "saves": timeline.total(timeline.of(Part.CHECKPOINT)),
            "data": timeline.total(timeline.of(Part.LOADING)) * timeline.training,
            "steps": _useful(timeline),
        }
        rest = np.maximum(timeline.lengths - sum(parts.values()), 0)
        before = max(0.0, timeline.starts[0] - clock) + float(rest @ is_start)
        spent["start_up"] += 0 if number else before
        spent["restarts"] += (before if number else 0) + float(rest @ is_restart)
        spent["other"] += float(rest @ ~(is_start | is_restart))
        for name, seconds in parts.items():
            spent[name] += float(seconds.sum())
        clock = timeline.ends[-1]
    time = RunTime(**{name: round(float(seconds), 3) for name, seconds in spent.items()})
    total = sum(astuple(time))
    return time, round(time.steps / total, 4) if total else 0.0


def _useful(timeline: Timeline) -> Floats:
    rows = timeline.own | (timeline.of(Part.COMMUNICATION) & ~timeline.blamed)
    return timeline.total(rows) * timeline.training * (1 - timeline.drag)
