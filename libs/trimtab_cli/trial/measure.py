"""Works out a job's steady throughput from its steps, and whether a trial has seen enough.

Epochs, evaluations and saves come round at intervals, and a short trial would count too many or too
few of them. So it measures whole epochs, and charges each step its share of the other two.
"""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from trimtab.trial.reporter import Rhythm, Step
from trimtab_cli.trial.plan import StoppingRule, Throughput
from trimtab_search.statistics import mean_interval

# The first step holds the start-up, and the second still fills caches.
_WARM_UP_STEPS = 2
_WARM_UP_SHARE = 0.1
_LEAST_STEPS = 3
# Neighbouring steps are alike, so the noise is judged from the means of this many runs of them.
_BLOCKS = 8
# Batches loaded ahead during the start-up are used up slowly if the loader nearly keeps pace.
STEPS_PER_PREFETCHED = 5
# A job that still compiles in this share of its later steps will go on doing so.
_ALWAYS_COMPILING = 0.25
_PERIODIC = {"evaluating": "evaluation", "saving": "save"}


def throughput(
    steps: Sequence[Step], rhythm: Rhythm, compared_steps: int = 0, steps_in_all: int = 0
) -> Throughput | None:
    """None if there are too few steps to go by. `plan` explains the last two arguments."""
    window, epoch = _window(steps, rhythm)
    if len(window) < _LEAST_STEPS:
        return None
    later = steps[len(steps) // 2 :]
    recompiles = sum(bool(s.compiling) for s in later) > max(2, _ALWAYS_COMPILING * len(later))
    own = [
        max(0, step.seconds - step.saving - step.evaluating - step.compiling * (not recompiles))
        for step in window
    ]
    compared = steps[: compared_steps or None]
    shares = {name: _share(compared, field) for field, name in _PERIODIC.items()}
    each = statistics.fmean(own) + sum(shares.values())
    notes = []
    # In a job of one epoch, the start of the workers is a part of the start-up.
    is_one_epoch = rhythm.is_one_epoch or 0 < steps_in_all <= rhythm.epoch_steps
    if not (epoch or is_one_epoch) and rhythm.epoch_steps > 1:
        each += rhythm.epoch_start_seconds / rhythm.epoch_steps
        if not _epoch_starts(steps):
            notes.append(
                f"The trial ended within the first epoch, of {rhythm.epoch_steps:,} steps."
            )
    if unseen := [name for name, share in shares.items() if not share]:
        kinds = " or ".join(unseen)
        notes.append(f"No {kinds} came in {len(compared):,} steps, so none is counted.")
    if len(steps) - len(window) < rhythm.prefetched_steps and not epoch:
        notes.append("Some of the batches were loaded ahead during the start-up.")
    if each <= 0:
        return None
    work = statistics.fmean(step.work for step in window)
    margin = _margin(own, window, epoch) / each
    return Throughput(1 / each, work / each, margin, len(window), each * len(window), notes)


def is_enough(rule: StoppingRule, steps: Sequence[Step], rhythm: Rhythm) -> bool:
    if rule.compared_steps and _wall_seconds(steps[rule.compared_steps - 1 :]) >= rule.max_seconds:
        return True
    if rule.steps and not rule.give_up_below:
        return False
    found = throughput(steps, rhythm, rule.compared_steps)
    if found is None:
        return False
    elapsed = math.fsum(step.seconds - step.compiling for step in steps[1:])
    best_case = found.steps_per_second * (1 + 2 * found.margin)
    if best_case < rule.give_up_below and elapsed >= rule.min_seconds / 2:
        return True
    if rule.steps:
        return False
    if elapsed >= rule.max_seconds or _wall_seconds(steps) >= 10 * rule.max_seconds:
        return True
    within_reach = len(steps) + (rule.max_seconds - elapsed) * found.steps_per_second
    return (
        elapsed >= rule.min_seconds
        and found.margin <= rule.precision
        and found.steps >= STEPS_PER_PREFETCHED * rhythm.prefetched_steps
        and not any(len(steps) < due <= within_reach for due in _due(steps, rhythm, within_reach))
    )


def _wall_seconds(steps: Sequence[Step]) -> float:
    return math.fsum(step.seconds for step in steps[1:])


def _due(steps: Sequence[Step], rhythm: Rhythm, within_reach: float) -> list[float]:
    """The counts of steps by which more will be known of the job's cycle."""
    due = [rhythm.scheduled_steps + 2]
    if rhythm.epoch_steps:
        due += [rhythm.epoch_steps + 2, rhythm.epoch_steps / (1 - _WARM_UP_SHARE) + 2]
        due += [rhythm.epoch_steps + rhythm.prefetched_steps + _WARM_UP_STEPS + 2]
    for field in _PERIODIC:
        seen = _occurrences(steps, field)
        # One occurrence gives no interval, since many scripts also evaluate at their first step.
        if len(seen) == 1 and 2 * seen[0] < within_reach:
            due.append(within_reach)
    return due


def _window(steps: Sequence[Step], rhythm: Rhythm) -> tuple[Sequence[Step], int]:
    """The steps to measure, and the length of an epoch if they are a whole number of epochs."""
    count, starts = len(steps), _epoch_starts(steps)
    first = max(
        _WARM_UP_STEPS,
        round(_WARM_UP_SHARE * count),
        *(index + 2 for index in range(count // 2) if steps[index].compiling),
        math.ceil(rhythm.prefetched_steps) + 1,
    )
    first = max(1, min(first, count // 2))
    if starts:
        # Each epoch fills the loader's queue anew, so whole epochs are fair wherever they begin.
        epoch = statistics.median_low(b - a for a, b in pairwise([0, *starts]))
        if (whole := (count - first) // epoch * epoch) >= _LEAST_STEPS:
            return steps[count - whole :], epoch
        if starts[-1] - first >= _LEAST_STEPS:
            count = starts[-1]
    # The queue that filled during the start-up lasts beyond its own length, as workers top it up.
    first = max(first, min(round(STEPS_PER_PREFETCHED / 2 * rhythm.prefetched_steps), count // 2))
    # Workers hand their batches over in bursts, one from each.
    in_bursts = count - first - (count - first) % max(1, rhythm.workers)
    return steps[count - in_bursts if in_bursts >= _LEAST_STEPS else first : count], 0


def _epoch_starts(steps: Sequence[Step]) -> list[int]:
    return [index for index, step in enumerate(steps) if index and step.begins_epoch]


def _occurrences(steps: Sequence[Step], field: str) -> list[int]:
    return [index for index, step in enumerate(steps) if index and getattr(step, field)]


def _share(steps: Sequence[Step], field: str) -> float:
    """The seconds that evaluations, or saves, add to the average step."""
    seen = _occurrences(steps, field)
    if not seen or (len(seen) == 1 and seen[0] <= _WARM_UP_STEPS):
        return 0.0
    # The first one also warms up, which a long run pays for only once.
    cost: float = statistics.fmean(getattr(steps[index], field) for index in seen[1:] or seen)
    interval = (seen[-1] - seen[0]) / (len(seen) - 1) if len(seen) > 1 else seen[0]
    is_overdue = len(steps) - seen[-1] > 1.5 * interval
    return cost / (len(steps) / len(seen) if is_overdue else interval)


def _margin(own: Sequence[float], window: Sequence[Step], epoch: int) -> float:
    """Half the width of the 95% interval of the mean step, in seconds."""
    if epoch and len(own) >= 3 * epoch:
        size = epoch * max(1, len(own) // epoch // _BLOCKS)
    else:
        # An epoch's first step is long by nature, and is no noise.
        usual = [s for s, step in zip(own, window, strict=True) if not step.begins_epoch]
        own = usual if len(usual) >= _LEAST_STEPS else own
        size = max(1, len(own) // _BLOCKS)
    starts = range(len(own) % size, len(own), size)
    low, high = mean_interval([statistics.fmean(own[start : start + size]) for start in starts])
    return (high - low) / 2
