"""Jobs whose true speeds are known, on a simulated machine that is noisy and drifts."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from trimtab_experiments.states import Ending, Reason, State
from trimtab_optimizer.speedup.decisions.runs import Conclusion, Run
from trimtab_optimizer.speedup.decisions.search import decide
from trimtab_protos.trimtab.collector.v1 import Cure, Finding, Place
from trimtab_protos.trimtab.optimizer.v1 import Observations, RunOutcome, SettingSeen, Speedup

JOB = "team/train"
MIB = 2**20


@dataclass(frozen=True)
class Job:
    """Its times are seconds a step."""

    compute: float = 0.02
    loading: float = 0.0
    collecting: float = 0.0
    # How many times as long the computing takes, by the count of threads. The job has 2.
    by_threads: dict = field(default_factory=lambda: {"1": 1.3})
    debugging: float = 1.0
    start_up: float = 6.0
    # Given the changes, "crash" or "hang" if the run does.
    mishap: Callable = lambda changes: None

    def parts(self, changes):
        compute = self.compute * self.by_threads.get(changes.get("threads"), 1)
        workers = int(changes.get("num_workers", 0))
        return {
            "compute": compute,
            "data_loader": max(0, self.loading / workers - compute) if workers else self.loading,
            "garbage_collection": 0 if "gc_freeze" in changes else self.collecting,
            "debug_mode": 0 if "debug_modes" in changes else compute * (self.debugging - 1),
        }

    def step_seconds(self, changes):
        return sum(self.parts(changes).values()) * (1 + 0.005 * int(changes.get("num_workers", 0)))

    def speedup(self, changes):
        return self.step_seconds({}) / self.step_seconds(changes)

    def memory(self, changes):
        return (500 + 100 * int(changes.get("num_workers", 0))) * MIB

    def seen(self, changes):
        cures = {
            "data_loader": "num_workers",
            "garbage_collection": "gc_freeze",
            "debug_mode": "debug_modes",
        }
        parts = self.parts(changes)
        total = sum(parts.values())
        findings = [
            Finding(cause, slowdown=total / (total - parts[cause]), cures=[Cure(setting)])
            for cause, setting in cures.items()
            if parts[cause] > 0.12 * total
        ]
        loader = Place(file="train.py", line=7)
        settings = [
            SettingSeen("num_workers", "0", loader, ["2", "4", "8", "1"], ["data_loader"]),
            SettingSeen("threads", "2", None, ["1"], ["data_loader"]),
            SettingSeen("gc_freeze", "false", None, ["true"], ["garbage_collection"]),
            SettingSeen("gc_threshold", "700", None, ["50000"], ["garbage_collection"]),
            SettingSeen("allocator", "default", None, ["keep"]),
        ]
        if "num_workers" in changes:
            settings.append(SettingSeen("prefetch_factor", "2", None, ["4", "8"], ["data_loader"]))
        if self.debugging > 1:
            settings.append(SettingSeen("debug_modes", "on", None, ["off"], ["debug_mode"]))
        return Observations(settings, sorted(findings, key=lambda f: -f.slowdown), "steps/s")


async def perform(order):
    """A caller's answer for a job with a debug mode on."""
    job = Job(debugging=3)
    metrics = {"throughput": 1 / job.step_seconds(order.values), "steps": 50}
    seen = job.seen(order.values)
    return RunOutcome(output=b"hello\n", seconds=1, metrics=metrics, observations=seen)


class Machine:
    """At `unrest` 1 its speed wanders twofold within minutes, and now and then it jumps."""

    def __init__(self, seed, unrest=1.0):
        self._chance, self._unrest = random.Random(seed), unrest
        self._level = self._chance.gauss(0, 0.22)
        self.now = 0.0

    def run(self, job, order):
        chance, changes = self._chance, dict(order.values)
        speed = math.exp(self._unrest * (self._level + chance.gauss(0, 0.03)))
        rate = speed / job.step_seconds(changes)
        steps = order.measure_steps or max(5, round(order.measure_seconds * rate))
        if rate < order.give_up_below:
            steps = min(steps, max(5, round(2 * rate)))
        mishap = job.mishap(changes)
        seconds = math.inf if mishap == "hang" else job.start_up / speed + steps / rate
        self._pass(min(seconds, order.timeout_seconds) + 0.2)
        if seconds > order.timeout_seconds:
            return Run(changes, self.now, Ending(State.FAILED, Reason.DEADLINE_EXCEEDED, "it hung"))
        if mishap:
            return Run(changes, self.now, Ending(State.FAILED, Reason.ERROR, "it crashed"))
        seen = job.seen(changes)
        if not order.diagnose:
            seen.findings = []
        return Run(
            changes, self.now, None, seconds, rate, 0.05, steps, 0.5, job.memory(changes), seen
        )

    def _pass(self, seconds):
        self.now += seconds
        kept = 0 if self._chance.random() < seconds / 300 else math.exp(-seconds / 150)
        self._level = kept * self._level + self._chance.gauss(0, 0.22 * math.sqrt(1 - kept**2))


@dataclass(frozen=True)
class Searched:
    conclusion: Conclusion
    orders: list
    seconds: float

    @property
    def result(self):
        return self.conclusion.result

    @property
    def changes(self):
        return {each.setting: each.to for each in self.result.changes}


def search(job, seed=0, unrest=1.0, **speedup):
    machine, runs, orders = Machine(seed, unrest), [], []
    while not isinstance(order := decide(JOB, Speedup(**speedup), runs), Conclusion):
        orders.append(order)
        runs.append(machine.run(job, order))
    return Searched(order, orders, machine.now)
