"""How a job's speed follows its worker count, and where more workers stop paying."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

from trimtab_brain.advice.history import Observation
from trimtab_core.states import RunState
from trimtab_protos.trimtab.brain.v1 import Scaling, ScalingPoint

# Added workers pay if each brings at least this share of what the present ones do.
_WORTHWHILE = 0.25
# A rank that steps this much faster in a larger job must be doing less in each step.
_SHARED_STEP = 1.15
_RUNS_PER_POINT = 5


def scaling_of(runs: Sequence[Observation]) -> Scaling | None:
    finished = [
        run for run in runs if run.state == RunState.SUCCEEDED and run.workers and run.seconds
    ]
    stepping = [run for run in finished if run.steps_per_second > 0]
    points = _curve(stepping, lambda run: run.steps_per_second)
    if len(points) < 2:
        unit, points = "runs/hour", _curve(finished, lambda run: 3600 / run.seconds)
    elif stepping[-1].global_steps or any(point.speedup > _SHARED_STEP for point in points):
        unit = "steps/s"
    else:
        # Data parallel: each worker takes a batch of its own through every step.
        unit = "batches/s"
        points = _curve(stepping, lambda run: run.steps_per_second * run.workers)
    if len(points) < 2:
        return None
    enough = points[0]
    for point in points[1:]:
        gain_per_worker = (point.speed - enough.speed) / (point.workers - enough.workers)
        if gain_per_worker >= _WORTHWHILE * enough.speed / enough.workers:
            enough = point
    return Scaling(
        unit=unit, points=points, enough_workers=None if enough is points[-1] else enough.workers
    )


def explain_scaling(scaling: Scaling) -> str:
    most = scaling.points[-1]
    for point in scaling.points:
        if point.workers == scaling.enough_workers:
            return (
                f"Workers: they stop paying past {point.workers}; "
                f"{most.workers} ran {most.speed / point.speed:.2f} times as fast."
            )
    return f"Workers: they still paid at {most.workers}, the most that was tried."


def _curve(
    runs: Sequence[Observation], speed_of: Callable[[Observation], float]
) -> list[ScalingPoint]:
    speeds: dict[int, list[float]] = defaultdict(list)
    for run in runs:
        speeds[run.workers].append(speed_of(run))
    points = []
    for workers in sorted(speeds):
        recent = speeds[workers][-_RUNS_PER_POINT:]
        points.append(ScalingPoint(workers=workers, runs=len(recent), speed=median(recent)))
    for point in points:
        point.speedup = point.speed / points[0].speed
        point.efficiency = point.speedup * points[0].workers / point.workers
    return points
