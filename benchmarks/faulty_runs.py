"""Faulty jobs that mostly sleep and need no framework, as load for the soak test."""

import dataclasses
import json
import random
import sys
import time

from benchmarks.faulty_job import CAUSES, Plan
from tests.support.stack import Stack
from trimtab import Client
from trimtab.errors import NotFoundError

_SIZES = (0.15, 0.15, 0.2, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1.0)
# Batches cannot be smaller than empty, which bounds how uneven they can be.
_MOST_UNEVEN = {2: 0.25, 3: 0.4, 4: 0.5}
_STEPS_TO_WAIT = 150


def _healthy_plan(name: str, chance: random.Random) -> Plan:
    return Plan(
        name,
        ranks=chance.choice([2, 3, 4]),
        step_seconds=chance.uniform(0.1, 0.15),
        seed=chance.randrange(2**32),
        jitter=chance.uniform(0.01, 0.05),
        warm_up_steps=chance.randint(1, 25),
        evaluate_every=chance.randint(40, 100),
        checkpoint_every=chance.randint(20, 50),
        evaluation=chance.uniform(3, 15),
        checkpoint=chance.uniform(0.5, 3),
    )


def faulty_plan(number: int, chance: random.Random) -> Plan:
    plan = _healthy_plan(f"faulty/{number}", chance)
    turn, index = divmod(number, len(CAUSES))
    fault, size = CAUSES[index], _SIZES[turn % len(_SIZES)]
    if fault == "workload_imbalance":
        size = min(size, _MOST_UNEVEN[plan.ranks])
    if fault == "host_contention":
        # With a rival for its core, a rank takes about twice as long over its work there.
        plan = dataclasses.replace(plan, ranks=2, cpu_share=min(0.85, 1.15 * size))
    is_from_the_start = fault in ("slow_rank", "data_loader") and turn % 5 == 4
    first_step = 1 if is_from_the_start else chance.randint(80, 130)
    return dataclasses.replace(
        plan,
        steps=first_step + _STEPS_TO_WAIT,
        fault=fault,
        size=size,
        culprit=0 if fault == "checkpoint" else chance.randrange(plan.ranks),
        first_step=first_step,
    )


def run(stack: Stack, client: Client, plan: Plan) -> str:
    """The first cause that was named, if any."""

    def causes() -> list[str]:
        try:
            return [each.findings[0].cause for each in client.diagnoses(plan.name) if each.findings]
        except NotFoundError:
            return []

    command = (sys.executable, "-m", "benchmarks.faulty_job", json.dumps(dataclasses.asdict(plan)))
    with stack.spawn(*command) as job:
        while plan.fault and job.poll() is None and not causes():
            time.sleep(1)
        if plan.fault:
            job.stdin.close()
        if job.wait():
            raise RuntimeError(f"{plan.name} ended with status {job.returncode}")
    client.diagnose(plan.name)  # Has the finished run looked at now, and not in a moment.
    found = causes()
    return found[-1] if found else ""
