"""A seeded data-parallel job, reported as the SDK reports it."""

from dataclasses import dataclass, field

import numpy as np

from trimtab_core import switches
from trimtab_protos.native import collector as native

SWITCHES = {
    "step": switches.STEP,
    "forward": switches.FORWARD,
    "backward": switches.FORWARD,
    "dataloader": switches.DATA_LOADER,
    "save_checkpoint": switches.CHECKPOINT,
    "all_reduce": switches.COMMUNICATION,
    "ddp_all_reduce": switches.COMMUNICATION,
}
FIRST_STEP = 100


@dataclass
class Job:
    """Times are in milliseconds, and a healthy step computes for 100."""

    ranks: int = 4
    steps: int = 9
    seed: int = 0
    jitter: float = 0.03
    loader: float = 3
    transfer: float = 8
    # With buckets, the exchange overlaps the backward pass as DDP's does.
    buckets: int = 0
    marked: tuple[str, ...] = tuple(SWITCHES)
    # Factors on compute, by rank: with no known reason, and from waiting for a core.
    slow: dict[int, float] = field(default_factory=dict)
    contended: dict[int, float] = field(default_factory=dict)
    slow_loaders: dict[int, float] = field(default_factory=dict)
    # The spread of the batches' sizes.
    uneven: float = 0
    # By the step's index, what comes before it on rank 0.
    checkpoints: dict[int, float] = field(default_factory=dict)
    evaluations: dict[int, float] = field(default_factory=dict)

    def batches(self):
        spans, queued = self._run()
        clocks = np.random.default_rng(self.seed).uniform(0, 1e9, self.ranks)
        names = [name for name in SWITCHES if name in self.marked]
        members = []
        for rank in range(self.ranks):
            member = native.MemberBatch(rank=rank)
            batch = member.batch
            for name in names:
                batch.spans.labels.add(switch=SWITCHES[name], name=name)
            for name, step, starts, ends in spans:
                start, duration = (
                    int((starts[rank] + clocks[rank]) * 1e6),
                    int((ends[rank] - starts[rank]) * 1e6),
                )
                always = {"step": batch.steps, "save_checkpoint": batch.checkpoints}.get(name)
                if duration and always is not None:
                    always.number.append(step)
                    always.start_ns.append(start)
                    always.duration_ns.append(duration)
                if duration and name in names:
                    batch.spans.label.append(names.index(name))
                    batch.spans.step.append(step)
                    batch.spans.start_ns.append(start)
                    batch.spans.duration_ns.append(duration)
                    batch.spans.thread.append(7)
            for times, waits in queued[::3]:
                batch.scheduling.time_ns.append(int((times[rank] + clocks[rank]) * 1e6))
                batch.scheduling.waiting_ns.append(int(waits[rank] * 1e6))
            members.append(member)
        return members

    def spans(self):
        """As name, rank, step, and start and duration in nanoseconds."""
        return [
            (name, rank, step, int(start * 1e6), int((end - start) * 1e6))
            for name, step, starts, ends in self._run()[0]
            for rank, (start, end) in enumerate(zip(starts, ends, strict=True))
            if end > start and name in self.marked
        ]

    def step_time(self):
        ends = [ends.max() for name, _, _, ends in self._run()[0] if name == "step"]
        return (ends[-1] - ends[0]) / (len(ends) - 1)

    def _run(self):
        random = np.random.default_rng(self.seed)
        everyone = np.ones(self.ranks)
        first = np.arange(self.ranks) == 0

        def by_rank(values, default):
            return np.array([values.get(rank, default) for rank in range(self.ranks)], float)

        def noisy(time):
            return time * random.lognormal(0, self.jitter, self.ranks)

        def spend(name, time):
            nonlocal now
            spans.append((name, step, now, now + time))
            now = now + time

        now, spans = 0 * everyone, []
        queued = [(now, now)]
        contended = by_rank(self.contended, 1)
        for index, step in enumerate(range(FIRST_STEP, FIRST_STEP + self.steps)):
            size = 1 + self.uneven * random.uniform(-1, 1, self.ranks) * 3**0.5
            pace = size * by_rank(self.slow, 1) * contended
            spend("forward", first * self.evaluations.get(index, 0))
            spend("save_checkpoint", first * self.checkpoints.get(index, 0))
            spend("dataloader", noisy(by_rank(self.slow_loaders, self.loader)))
            began = now
            spend("forward", noisy(30 * pace))
            transfer = noisy(self.transfer)[0]
            if self.buckets:
                backward_began, done = now, 0
                for _ in range(self.buckets):
                    now = now + noisy(60 * pace / self.buckets)
                    done = max(done, now.max()) + transfer / self.buckets
                    spans.append(("ddp_all_reduce", step, now, done * everyone))
                now = done * everyone + 0.01
                spans.append(("backward", step, backward_began, now))
            else:
                spend("backward", noisy(60 * pace))
                spend("all_reduce", now.max() + transfer - now)
            now = now + noisy(10 * contended * by_rank(self.slow, 1))
            spans.append(("step", step, began, now))
            queued.append((now, queued[-1][1] + 0.2 + 100 * pace * (1 - 1 / contended)))
        return spans, queued
