"""Reduces a run's profiles to where the time of one steady step goes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trimtab import signals
from trimtab_analysis.arrays import Floats, Mask, ratio
from trimtab_analysis.diff import saved
from trimtab_analysis.diff.machine import read_gauge
from trimtab_analysis.profiles.comparing import Steps
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.profiles.stacks import library_call, own_frames
from trimtab_analysis.profiles.stretches import share_in
from trimtab_analysis.profiles.timeline import PASSES, Part, Row, Stack, Timeline
from trimtab_core import phases
from trimtab_core.frames import INTERPRETING
from trimtab_core.states import Fact
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector.v1 import PhaseTime, Place, RunSummary, RunTotals, StackTime

_FEWEST_SLICES = 2
_FEWEST_FROM_WORKERS = 3
_BLOCKS = 8
# Slices at the start are warm-up while their steps take this many times as long as later ones.
_WARMING_UP = 1.25
# Compilation never ends if this share of the later slices have some.
_RECURRING = 0.7
# How much one evaluation or save differs from the next.
_PAUSE_SPREAD = 0.25
_PAUSES = {
    Part.EVALUATION: (phases.EVALUATION, signals.EVALUATIONS),
    Part.CHECKPOINT: (phases.CHECKPOINT, signals.SAVES),
}
_WAITS = {"sleep", "fsync", "fdatasync", "recv", "recv_into", "readinto", "create_connection"}


class _Key(NamedTuple):
    phase: str
    # Innermost first.
    frames: Stack = ()
    library_call: str = ""
    is_waiting: bool = False


def summarize(
    profiles: Sequence[native.Profile], totals: RunTotals, setup: Mapping[str, str]
) -> RunSummary:
    """`totals` has what the run's record says, and gains what its profiles do."""
    summary = RunSummary(saved.FORMAT, totals := replace(totals), dict(setup))
    run = Run(profiles)
    steady = {timeline: _steady(timeline) for timeline in run.everyone}
    ranks = [Steps(each, slices) for each, slices in steady.items() if slices.any()]
    if not ranks:
        return summary
    steps = max(ranks, key=lambda each: _lateness(run, each))
    timeline = steps.timeline
    totals.ranks, totals.rank = max(totals.ranks, len(run.hosts)), timeline.rank
    totals.steps = min(int(steps.count), saved.LARGEST)
    totals.work_per_step = float(np.mean([each.work for each in ranks])) * totals.ranks
    counted = _counted_rows(steps)
    summary.phases = _phases(steps, counted)
    summary.stacks = _stacks(run, steps, counted, {each.name for each in summary.phases})
    totals.step_seconds = sum(each.seconds_per_step for each in summary.phases)
    summary.blocks = _blocks(steps, timeline.total(counted & ~timeline.of(*_PAUSES)))
    summary.on_gpu = run.on_gpu
    if parameters := timeline.last(signals.PARAMETERS):
        summary.setup[f"{Fact.PARAMETERS}"] = f"{parameters:,.0f}"
    modes = sorted({mode.name for mode in timeline.modes})
    summary.setup[f"{Fact.DEBUG_MODES}"] = ", ".join(modes)
    summary.gauge = read_gauge(
        timeline, steps.slices, _sizes(timeline, np.flatnonzero(steps.slices))
    )
    summary.on_core_share, summary.queued_share = (
        share_in(timeline.signal(signal), timeline.lengths, steps.slices)
        for signal in (signals.ON_CORE, signals.RUN_QUEUE)
    )
    return summary


def _steady(timeline: Timeline) -> Floats:
    """1 for each slice of steady steps, and 0 for all if those are too few to go by."""
    used = np.flatnonzero(timeline.training * timeline.stepping)
    # The last slice runs on to the end of the process, with whatever follows the loop.
    used = used[used < len(timeline.steps) - 1]
    chosen = np.zeros(len(timeline.steps))
    if len(used) >= _FEWEST_SLICES:
        seconds = timeline.stepping - timeline.total(timeline.of(Part.COMPILATION))
        paces = ratio(seconds, _sizes(timeline, used))[used]
        is_warm = paces <= _WARMING_UP * np.median(paces[len(used) // 3 :])
        chosen[used[min(int(is_warm.argmax()), len(used) // 3) :]] = 1
    return chosen


def _sizes(timeline: Timeline, used: np.typing.NDArray[np.intp]) -> Floats:
    """By slice: its work, or its steps where that is not known throughout."""
    work = timeline.signal(signals.WORK)
    return work if work[used].all() else timeline.steps


def _lateness(run: Run, steps: Steps) -> float:
    """Highest on the rank that the others wait for."""
    if run.sees_waits and not run.on_gpu:
        return steps.seconds - steps.part(Part.COMMUNICATION)
    # Unseen waits hide in the passes, so the late rank is the one with most time outside them.
    return 2 * steps.seconds - sum(map(steps.part, (*PASSES, Part.COMMUNICATION)))


def _counted_rows(steps: Steps) -> Mask:
    """The rank's own time, less compilation. Compilation that never ends is part of the step."""
    timeline = steps.timeline
    compiling = timeline.of(Part.COMPILATION)
    used = np.flatnonzero(steps.slices)
    recurs = float((timeline.total(compiling)[used[len(used) // 2 :]] > 0).mean()) > _RECURRING
    return ~timeline.of(Part.WORKER, Part.THREAD) & (~compiling | recurs)


def _phase_of(row: Row) -> str:
    if row.part in _PAUSES:
        return _PAUSES[row.part][0]
    return phases.SEPARATOR.join(row.phases)[: saved.MAX_TEXT]


def _phases(steps: Steps, counted: Mask) -> list[PhaseTime]:
    timeline, used = steps.timeline, steps.slices > 0
    by_name: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(used)))
    for number in np.flatnonzero(counted):
        by_name[_phase_of(timeline.rows[number])] += timeline.seconds[number]
    for name in sorted(by_name, key=lambda name: -steps.of(by_name[name]))[saved.MAX_PHASES - 1 :]:
        by_name[""] = by_name.pop(name) + by_name[""]
    stepping = timeline.total(counted & ~timeline.of(*_PAUSES))
    counts = {name: timeline.signal(signal) @ steps.slices for name, signal in _PAUSES.values()}
    found = []
    for name, seconds in sorted(by_name.items()):
        if not (mean := steps.of(seconds)):
            continue
        if name in counts:
            count = int(np.clip(counts[name], 1, saved.LARGEST))
            made = np.cumsum(timeline.steps * steps.slices)[(seconds * steps.slices > 0).argmax()]
            error = _PAUSE_SPREAD * mean / count**0.5
            found.append(PhaseTime(name, mean, error, count, min(int(made), saved.LARGEST)))
        else:
            apart = (seconds - stepping * mean / steps.of(stepping))[used]
            # The spread of a few slices may understate, as Student's t allows for.
            spread = apart.std(ddof=1) * (1 + 2 / len(apart))
            error = spread * np.sqrt(len(apart)) / steps.count
            found.append(PhaseTime(name, mean, float(error)))
    return found


def _stacks(run: Run, steps: Steps, counted: Mask, names: set[str]) -> list[StackTime]:
    timeline = steps.timeline
    seconds, samples = steps.rows()
    phase_of = np.array([n if n in names else "" for n in map(_phase_of, timeline.rows)], object)
    loading, workers = timeline.of(Part.LOADING), timeline.of(Part.WORKER)
    if seconds[loading].any() and samples[workers].sum() >= _FEWEST_FROM_WORKERS:
        # The rank's own stack shows only that it waits, and the workers' show what for.
        phase = phase_of[(seconds * loading).argmax()]
        waits = (phase_of == phase) & timeline.select(_waits_for_a_worker)
        seconds[workers] *= seconds[waits].sum() / (seconds[workers].sum() or 1)
        phase_of[workers], counted = phase, (counted & ~waits) | workers
    sums: defaultdict[_Key, Floats] = defaultdict(lambda: np.zeros(3))
    for number in np.flatnonzero(counted & (seconds > 0)):
        row, count = timeline.rows[number], samples[number]
        # A row with no sample in these steps has only borrowed its stack from the start-up.
        key = _key(phase_of[number], row.stack if count else (), run)
        sums[key] += seconds[number], count, count * bool(row.state & INTERPRETING)
    _charge_callees(sums)
    heaviest = sorted(sums, key=lambda key: -sums[key][0])
    for key in heaviest[saved.MAX_STACKS - saved.MAX_PHASES :]:
        sums[_Key(key.phase)] = sums.pop(key) + sums[_Key(key.phase)]
    return [_stack_time(key, *each.tolist()) for key, each in sums.items() if key.phase in names]


def _charge_callees(sums: dict[_Key, Floats]) -> None:
    """A line that calls a function of the user's is often sampled just as that returns."""
    callees: dict[_Key, _Key] = {}
    for key in sorted((each for each in sums if each.frames), key=lambda each: sums[each][0]):
        callees[_Key(key.phase, key.frames[1:])] = key
    for line, callee in callees.items():
        if line.frames and line in sums and callee in sums and sums[line][0] < 2 * sums[callee][0]:
            sums[callee] += sums.pop(line)


def _waits_for_a_worker(row: Row) -> bool:
    return any(frame.function == "_get_data" for frame in row.stack)


def _key(phase: str, stack: Stack, run: Run) -> _Key:
    return _Key(
        phase,
        own_frames(stack)[::-1][: saved.MAX_DEPTH],
        library_call(stack, run.loop)[: saved.MAX_TEXT],
        bool(stack and stack[-1].library and stack[-1].function in _WAITS),
    )


def _stack_time(key: _Key, seconds: float, samples: float, interpreting: float) -> StackTime:
    cut = -saved.MAX_TEXT
    where = [Place(each.function[cut:], each.file[cut:], max(0, each.line)) for each in key.frames]
    call, is_waiting = key.library_call, key.is_waiting
    return StackTime(key.phase, where, call, seconds, samples, is_waiting, interpreting)


def _blocks(steps: Steps, seconds: Floats) -> list[float]:
    """Neighbouring slices are alike, so a few long blocks give a truer spread than many short."""
    used = np.flatnonzero(steps.slices)
    sizes = _sizes(steps.timeline, used)
    middles = (np.cumsum(sizes[used]) - sizes[used] / 2) / sizes[used].sum()
    block_of = np.unique((middles * _BLOCKS).astype(int), return_inverse=True)[1]
    paces = np.bincount(block_of, seconds[used]) / np.bincount(block_of, sizes[used])
    return [float(each) for each in paces * steps.of(sizes)]
