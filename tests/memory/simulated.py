"""Plays a job's memory to a GrowthWatch, on a clock of its own."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from trimtab_core.growth.watch import GrowthWatch
from trimtab_core.states import RunState
from trimtab_protos.native import collector as native

MIB = 2**20
GIB = 2**30
PID = 2**22 + 1
START_UP_SECONDS = 6


@dataclass
class Played:
    # The step at each report that had growth, with that growth.
    live: list = field(default_factory=list)
    final: list = field(default_factory=list)


def process(mebibytes, parent=1):
    return SimpleNamespace(parent=parent, private_bytes=round(mebibytes * MIB), shared_bytes=0)


def play(
    shape,
    steps,
    *,
    step_seconds=0.1,
    limit=0,
    has_steps=True,
    epoch=0,
    scatter=10,
    seed=0,
    watch=None,
    processes=None,
    is_cut_short=False,
):
    """`shape` gives the MiB above the job's first 300 at a step. Past `limit` the job is killed."""
    watch, played, noise = watch or GrowthWatch(), Played(), random.Random(seed)
    watch.limit_bytes = limit
    for tenth in range(10 * START_UP_SECONDS):
        watch.add_reading(tenth / 10, 5 * tenth * MIB, 0, {})
    report_at = 0
    for step in range(1, steps + 1):
        now = START_UP_SECONDS + step * step_seconds
        held = 300 + shape(step) + noise.uniform(0, scatter)
        tree = processes(step) if processes else {PID: process(held)}
        watch.add_reading(now, round(held * MIB), 0, tree)
        if has_steps:
            watch.add_steps(PID, 0, [(now, step)])
        if epoch and step % epoch == 1:
            watch.add_epochs(now, PID, 1)
        if held * MIB > limit > 0:
            break
        if now >= report_at:
            report_at = now + max(2, steps * step_seconds / 100)
            played.live += [(step, each) for each in growths_of(watch)]
    watch.add_reading(now + 0.5, 0, 0, {})
    watch.state = RunState.FAILED if is_cut_short or step < steps else RunState.SUCCEEDED
    played.final = growths_of(watch)
    return played


def growths_of(watch):
    watch.fill(report := native.ReportRequest())
    if not report.HasField("memory") and report.usage.memory_leak_bytes_per_hour:
        return [None]
    return list(report.memory.growths)
