"""A seeded pipeline-parallel job, simulated operation by operation and written as a table."""

import csv
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

COLUMNS = ["dp_rank", "stage", "rank", "step", "optype", "start_ts", "duration"]
COLUMNS += ["seq_id", "mc", "mb_id", "gmc"]
# By pipeline, since many tests compare with the same ones and simulating is slow.
_STEP_TIMES = {}


@dataclass
class Pipeline:
    """Rank `stage * replicas + replica`. A forward pass takes 0.1 s, and a backward pass 0.2 s."""

    stages: int = 4
    replicas: int = 3
    micro_batches: int = 6
    steps: int = 10
    seed: int = 0
    # With several chunks to a stage, sends do not block, and passes with no peer record one too.
    chunks: int = 1
    transfer: float = 0.002
    collective: float = 0.06
    # Factors by rank and by stage.
    slow: dict[int, float] = field(default_factory=dict)
    heavy: dict[int, float] = field(default_factory=dict)
    # Transfer time, by the pair of ranks.
    links: dict[tuple[int, int], float] = field(default_factory=dict)
    uneven: float = 0
    # Seconds for each micro-batch, by rank of the first stage.
    loaders: dict[int, float] = field(default_factory=dict)
    # Seconds, by step.
    checkpoints: dict[int, float] = field(default_factory=dict)
    # How one rank in each step loses a second: "gc", "idle", or within a "pass".
    pauses: str = ""
    clock_error: float = 0

    def rows(self):
        random = np.random.default_rng(self.seed)
        clocks = random.uniform(0, self.clock_error, self.stages * self.replicas)
        rows = []
        for step in range(self.steps):
            counts = Counter()
            for rank, name, start, end, batch, chunk in self._run(self._programs(step, random)):
                stage, replica = divmod(rank, self.replicas)
                times = start + clocks[rank], end - start
                order = counts[rank, name], chunk // self.stages, batch, chunk
                values = (replica, stage, rank, 7 * step, name, *times, *order)
                rows.append(dict(zip(COLUMNS, values, strict=True)))
                counts[rank, name] += 1
        ends = defaultdict(float)
        for row in rows:
            ends[row["step"]] = max(ends[row["step"]], row["start_ts"] + row["duration"])
        _STEP_TIMES[repr(self)] = np.mean(list(ends.values()))
        return rows

    def step_time(self):
        if repr(self) not in _STEP_TIMES:
            self.rows()
        return _STEP_TIMES[repr(self)]

    def _programs(self, step, random):
        """For each rank, its calls. A call is work, or exchanges that begin and end together."""
        sizes = random.lognormal(0, self.uneven, (self.replicas, self.micro_batches))
        paused = random.integers(self.stages * self.replicas)
        return {
            rank: deque(self._program(rank, step, sizes[rank % self.replicas], paused, random))
            for rank in range(self.stages * self.replicas)
        }

    def _program(self, rank, step, sizes, paused, random):
        stage, replica = divmod(rank, self.replicas)
        last = self.stages * self.chunks - 1
        pace = self.slow.get(rank, 1) * self.heavy.get(stage, 1) / self.chunks

        def link(name, batch, chunk):
            side = 1 if name in ("forward-send", "backward-recv") else -1
            if not 0 <= chunk + side <= last:
                return [(name, (rank, name, batch), 1, 0)] * (self.chunks > 1)
            peer = (stage + side) % self.stages * self.replicas + replica
            time = self.links.get((min(rank, peer), max(rank, peer)), self.transfer)
            return [(name, (name[0], replica, batch, min(chunk, chunk + side)), 2, time)]

        def run(direction, batch, chunk):
            time = (0.1 if direction == "forward" else 0.2) * pace * sizes[batch]
            if (direction, chunk) == ("forward", 0) and rank in self.loaders:
                yield "data-loader", self.loaders[rank], -1, -1
            if (rank, direction, batch) == (paused, "forward", 2) and self.pauses:
                if self.pauses == "pass":
                    time += 1
                else:
                    yield self.pauses, 1, -1, -1
            yield f"{direction}-compute", time * random.lognormal(0, 0.02), batch, chunk

        yield [("params-all-gather", ("gather", stage), self.replicas, self.collective / 2)]
        ahead = min(self.stages - 1 - stage, self.micro_batches)
        batches = range(self.micro_batches)
        order = [("forward", batch, stage) for batch in batches[:ahead]]
        for batch in batches:
            order += [("forward", each, stage) for each in batches[batch + ahead :][:1]]
            order.append(("backward", batch, stage))
        if self.chunks > 1:
            parts = range(stage, last + 1, self.stages)
            order = [("forward", batch, chunk) for chunk in parts for batch in batches]
            order += [("backward", batch, chunk) for chunk in parts[::-1] for batch in batches]
        sends, before = [], None
        for direction, batch, chunk in order:
            receives = link(f"{direction}-recv", batch, chunk)
            is_fused = direction != before and self.chunks == 1
            yield from filter(None, [sends + receives] if is_fused else [sends, receives])
            yield from run(direction, batch, chunk)
            sends, before = link(f"{direction}-send", batch, chunk), direction
        yield from filter(None, [sends])
        yield [("grads-reduce-scatter", ("scatter", stage), self.replicas, self.collective)]
        yield [("optimizer-clip-main-grad", ("clip", replica), self.stages, 0.005)]
        yield "optimizer", 0.03, -1, -1
        if step in self.checkpoints and replica == 0:
            yield "save-checkpoint", self.checkpoints[step], -1, -1

    def _run(self, programs):
        now, arrivals = defaultdict(float), defaultdict(dict)
        while any(programs.values()):
            for rank, calls in programs.items():
                while calls:
                    start = now[rank]
                    if isinstance(calls[0], tuple):
                        name, time, batch, chunk = calls[0]
                        now[rank] += time
                        if name != "idle":
                            yield rank, name, start, now[rank], batch, chunk
                    else:
                        for _, meeting, _, _ in calls[0]:
                            arrivals[meeting][rank] = start
                        if self.chunks > 1 and calls[0][0][0].endswith("send"):
                            now[rank] += 1e-4
                        elif all(len(arrivals[key]) == size for _, key, size, _ in calls[0]):
                            now[rank] = max(
                                max(arrivals[key].values()) + time for _, key, _, time in calls[0]
                            )
                        else:
                            break
                        yield from ((rank, part[0], start, now[rank], -1, -1) for part in calls[0])
                    calls.popleft()


def write(rows, file, columns=COLUMNS, **dialect):
    with file.open("w", newline="") as output:
        writer = csv.DictWriter(output, columns, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return file
