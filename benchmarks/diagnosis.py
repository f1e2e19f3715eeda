"""How well and how soon Trimtab names an injected fault, beside ClusterD's 1.3-times rule."""

import argparse
import bisect
import dataclasses
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks.faulty_job import CAUSES, Plan
from tests.support.stack import Stack
from trimtab import Client
from trimtab.errors import NotFoundError
from trimtab_protos.trimtab.collector.v1 import Diagnosis

_SIZES = (0.15, 0.15, 0.2, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1.0)
# Batches cannot be smaller than empty, which bounds how uneven they can be.
_MOST_UNEVEN = {2: 0.25, 3: 0.4, 4: 0.5}
_STEPS_TO_WAIT = 150
_SECONDS_BETWEEN_STARTS = 1.0


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    alarmed: bool
    cause: str
    ranks: list[int]
    steps_to_cause: int | None
    upstream_alarm_step: int | None

    @property
    def is_right(self) -> bool:
        plan = self.plan
        if self.steps_to_cause is None or self.steps_to_cause < 0 or self.cause != plan.fault:
            return False
        if plan.fault in ("communication", "workload_imbalance"):
            return len(self.ranks) in (0, plan.ranks)
        return self.ranks == [plan.culprit]


def healthy_plan(name: str, chance: random.Random) -> Plan:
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
    plan = healthy_plan(f"faulty/{number}", chance)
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


def upstream_alarm(periods: Sequence[float]) -> int | None:
    """The step at which ClusterD's history test fires, were it run after every step."""
    normal = sorted(periods[:20])[3:-3]
    for index in range(20, len(periods)):
        limit = 1.3 * statistics.fmean(normal)
        if min(periods[index - 2 : index + 1]) > limit and index >= 22:
            return index + 1
        if periods[index] <= limit:
            normal.append(periods[index])
    return None


def run(stack: Stack, client: Client, plan: Plan) -> Outcome:
    def named() -> list[Diagnosis]:
        try:
            return [each for each in client.diagnoses(plan.name) if each.findings]
        except NotFoundError:
            return []

    command = (sys.executable, "-m", "benchmarks.faulty_job", json.dumps(dataclasses.asdict(plan)))
    with stack.spawn(*command) as job:
        while plan.fault and job.poll() is None and not named():
            time.sleep(1)
        if plan.fault:
            job.stdin.close()
        if job.wait():
            raise RuntimeError(f"{plan.name} ended with status {job.returncode}")
    client.diagnose(plan.name)  # Has the finished run looked at now, and not in a moment.
    starts = [step.start_ns / 1e9 for step in client.steps(plan.name) if step.rank == 0]
    upstream = upstream_alarm([later - earlier for earlier, later in itertools.pairwise(starts)])
    alarmed = any(each.state != "healthy" for each in client.diagnoses(plan.name))
    if not (found := named()):
        return Outcome(plan, alarmed, "", [], None, upstream)
    first = found[-1]
    assert first.diagnosed_at is not None
    steps = bisect.bisect(starts, first.diagnosed_at.timestamp()) - plan.first_step
    return Outcome(plan, True, first.findings[0].cause, first.findings[0].ranks, steps, upstream)


def measure(plans: Sequence[Plan], parallel: int, home: str) -> list[Outcome]:
    with Stack(home, TRIMTAB_AUTO_TRACE="on") as stack, stack.client() as client:
        groups = (
            ([plan for plan in plans if not plan.fault], parallel),
            # Fewer of these, or the steps counted would be spent waiting for a busy collector.
            ([plan for plan in plans if plan.fault and not plan.cpu_share], max(1, parallel // 3)),
            # A rival for a core would be every other job's rival too.
            ([plan for plan in plans if plan.cpu_share], 1),
        )
        futures = []
        for group, at_once in groups:
            with ThreadPoolExecutor(at_once) as pool:
                for plan in group:
                    futures.append(pool.submit(run, stack, client, plan))
                    time.sleep(_SECONDS_BETWEEN_STARTS)
        return [future.result() for future in futures]


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def of_faulty(runs: Sequence[Outcome]) -> dict[str, Any]:
        delays = [each.steps_to_cause for each in runs if each.is_right and each.steps_to_cause]
        return {
            "runs": len(runs),
            "right": sum(each.is_right for each in runs),
            "median_steps_to_cause": statistics.median(delays) if delays else None,
            "upstream_noticed": sum(
                (each.upstream_alarm_step or 0) >= each.plan.first_step for each in runs
            ),
        }

    faulty = [each for each in outcomes if each.plan.fault]
    healthy = [each for each in outcomes if not each.plan.fault]
    return {
        "faulty": of_faulty(faulty),
        "by_cause": {c: of_faulty([o for o in faulty if o.plan.fault == c]) for c in CAUSES},
        "healthy": {
            "runs": len(healthy),
            "false_alarms": sum(each.alarmed for each in healthy),
            "upstream_false_alarms": sum(each.upstream_alarm_step is not None for each in healthy),
        },
        "mistakes": [
            dataclasses.asdict(each)
            for each in outcomes
            if (not each.is_right if each.plan.fault else each.alarmed)
        ],
    }


def show(result: dict[str, Any]) -> None:
    print(f"{'fault':<20}{'runs':>6}{'named rightly':>15}{'median steps':>14}{'1.3x noticed':>14}")
    for name, row in [*result["by_cause"].items(), ("all", result["faulty"])]:
        steps = row["median_steps_to_cause"] or "-"
        print(
            f"{name:<20}{row['runs']:>6}{row['right']:>15}{steps:>14}{row['upstream_noticed']:>14}"
        )
    healthy = result["healthy"]
    print(
        f"\nFalse alarms in {healthy['runs']} healthy runs: {healthy['false_alarms']}, "
        f"and {healthy['upstream_false_alarms']} by the 1.3x rule."
    )
    for mistake in result["mistakes"]:
        plan = mistake["plan"]
        truth = f"{plan['fault']} of {plan['size']:.0%}" if plan["fault"] else "healthy"
        print(f"{plan['name']} ({truth}): {mistake['cause'] or 'no cause'} {mistake['ranks']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faulty", type=int, default=60, help="how many runs have a fault")
    parser.add_argument("--healthy", type=int, default=60, help="how many have none")
    parser.add_argument("--parallel", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--home", help="keep the runs in this TRIMTAB_HOME")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    plans = [healthy_plan(f"healthy/{number}", chance) for number in range(options.healthy)]
    plans += [faulty_plan(number, chance) for number in range(options.faulty)]
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder:
        result = summarise(measure(plans, options.parallel, options.home or folder))
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    main()
