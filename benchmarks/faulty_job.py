"""A data-parallel job of several processes, with a fault that sets in at a chosen step.

The ranks exchange real messages over sockets, and really wait for each other. Most of a pass is a
wait, as it is for a host that drives an accelerator, so that one machine can run many such jobs.
Run it as `python -m benchmarks.faulty_job PLAN_AS_JSON`. It ends early when its input closes.
"""

import json
import multiprocessing
import os
import random
import select
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import trimtab

CAUSES = (
    "slow_rank",
    "data_loader",
    "checkpoint",
    "communication",
    "host_contention",
    "workload_imbalance",
)
_GRADIENT = bytes(16_384)
# Shares of a healthy step.
_LOADING, _LINK, _FORWARD, _BACKWARD = 0.03, 0.07, 0.3, 0.6
# Late wakings and the wait for the unluckiest rank make a real step longer than a planned one.
_OVERHEAD = 1.08


@dataclass(frozen=True)
class Plan:
    name: str
    ranks: int = 3
    steps: int = 500
    step_seconds: float = 0.1
    seed: int = 0
    # The standard deviation of a pass, as a share of it.
    jitter: float = 0.02
    warm_up_steps: int = 3
    evaluate_every: int = 70
    checkpoint_every: int = 25
    # Lengths, in steps.
    evaluation: float = 8
    checkpoint: float = 1
    # The share of a step that is work for the CPU, each rank on a core of its own.
    cpu_share: float = 0.0

    # One of CAUSES, "hang", or empty.
    fault: str = ""
    # By what share it slows the job.
    size: float = 0.0
    culprit: int = 0
    first_step: int = 0
    last_step: int = 2**31

    def extra_seconds(self, fault: str, step: int, rank: int | None = None) -> float:
        is_due = self.fault == fault and self.first_step <= step <= self.last_step
        extra = self.size * self.step_seconds * _OVERHEAD
        return extra if is_due and rank in (None, self.culprit) else 0.0


class Rank:
    def __init__(self, plan: Plan, rank: int, peers: list[Connection], competing: Any) -> None:
        self._plan = plan
        self._rank = rank
        self._peers = peers
        self._competing = competing
        self._random = random.Random(f"{plan.seed}/{rank}")

    def train(self) -> None:
        plan, rank = self._plan, self._rank
        if plan.cpu_share:
            os.sched_setaffinity(0, {_core_of(rank)})
        job = trimtab.init(plan.name, rank=rank, world_size=plan.ranks)
        for step in job.iterate(self._load()):
            if rank == plan.culprit and plan.fault == "host_contention":
                is_due = plan.first_step <= step <= plan.last_step
                self._competing.set() if is_due else self._competing.clear()
            with job.step():
                work = self._work(step)
                with job.forward():
                    self._compute(work * _FORWARD)
                with job.backward():
                    self._compute(work * _BACKWARD)
                if plan.extra_seconds("hang", step, rank):
                    _wait_for_a_lock_that_is_never_freed()
                with job.communication("all_reduce"):
                    is_last = self._all_reduce(step)
            if is_last:
                break
            if step % plan.evaluate_every == 0:
                time.sleep(plan.evaluation * plan.step_seconds)
            if rank == 0 and step % plan.checkpoint_every == 0:
                with job.checkpoint():
                    extra = plan.checkpoint_every * plan.extra_seconds("checkpoint", step)
                    time.sleep(self._vary(plan.checkpoint * plan.step_seconds + extra))
        job.finish(timeout=30)

    def _load(self) -> Iterator[int]:
        plan = self._plan
        for step in range(1, plan.steps + 1):
            extra = plan.extra_seconds("data_loader", step, self._rank)
            time.sleep(self._vary(_LOADING * plan.step_seconds + extra))
            yield step

    def _work(self, step: int) -> float:
        plan = self._plan
        extra = plan.extra_seconds("slow_rank", step, self._rank)
        # Sizes are uniform, and the largest of them is on average as much over as is asked.
        reach = plan.extra_seconds("workload_imbalance", step) * (plan.ranks + 1) / (plan.ranks - 1)
        extra += self._random.uniform(-reach, reach)
        cold = 2.5 if step <= plan.warm_up_steps else 1
        return cold * max(0.0, plan.step_seconds + extra / (_FORWARD + _BACKWARD))

    def _compute(self, seconds: float) -> None:
        seconds = self._vary(seconds)
        on_cpu = seconds * self._plan.cpu_share / (_FORWARD + _BACKWARD)
        done = time.thread_time() + on_cpu
        while time.thread_time() < done:
            sum(range(1000))
        time.sleep(seconds - on_cpu)

    def _all_reduce(self, step: int) -> bool:
        """Through rank 0, which also says whether to stop."""
        plan = self._plan
        if self._rank:
            self._peers[0].send_bytes(_GRADIENT)
            return not self._peers[0].recv_bytes()
        for peer in self._peers:
            peer.recv_bytes()
        time.sleep(
            self._vary(_LINK * plan.step_seconds + plan.extra_seconds("communication", step))
        )
        is_last = bool(select.select([0], [], [], 0)[0])
        for peer in self._peers:
            peer.send_bytes(b"" if is_last else _GRADIENT)
        return is_last

    def _vary(self, seconds: float) -> float:
        return seconds * self._random.lognormvariate(0, self._plan.jitter)


def _wait_for_a_lock_that_is_never_freed() -> None:
    select.select([0], [], [])


def _core_of(rank: int) -> int:
    cores = sorted(os.sched_getaffinity(os.getppid()))
    return cores[rank % len(cores)]


def _compete(rank: int, competing: Any) -> None:
    os.sched_setaffinity(0, {_core_of(rank)})
    while competing.wait():
        sum(range(100_000))


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    fork = multiprocessing.get_context("fork")
    competing = fork.Event()
    links = [fork.Pipe() for _ in range(plan.ranks - 1)]
    peers = [[ours for ours, _ in links], *([theirs] for _, theirs in links)]
    ranks = [
        fork.Process(target=Rank(plan, rank, peers[rank], competing).train)
        for rank in range(plan.ranks)
    ]
    if plan.fault == "host_contention":
        fork.Process(target=_compete, args=(plan.culprit, competing), daemon=True).start()
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    raise SystemExit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
