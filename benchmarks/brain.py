"""How `optimize` and `advise` take to a large store: 100,000 jobs against 1,000.

Two suites run side by side, and calls alternate between them, so that both meet the same noise.
Each store is filled with copies of the documents that the services wrote for one real job. The
jobs fall into the same few families at both sizes, so a job's relatives grow with the store.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from statistics import median
from typing import Any

from pymongo import MongoClient

from tests.support.brain import CREATE, GIB, Wire
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_brain.compat.dlrover.decisions.similarity import ModelShape, model_key
from trimtab_cli.output import note, print_table
from trimtab_protos import brain

_FAMILIES = 20
_BATCH = 2000
_WARM_UP_CALLS = 5


def _shape(family: int) -> ModelShape:
    return ModelShape(100, 1000, 10**6 * 2**family)


def _model(family: int) -> brain.ModelFeature:
    return brain.ModelFeature(**_shape(family)._asdict())


def _varied(collection: str, number: int) -> dict[str, Any]:
    """What tells the copy of this number from the others."""
    family, job, run = number % _FAMILIES, f"bench/job{number}", f"run{number}"
    record = {
        "_id": run,
        "kin": {"meta": f"bench/family{family}", "model": model_key(_shape(family))},
        "model_feature": bytes(_model(family)),
        "created_at": datetime.now(UTC) - timedelta(seconds=number),
    }
    fields: dict[str, dict[str, Any]] = {
        "brain_records": record,
        "brain_plans": {"_id": run, "run_id": run},
        "brain_histories": {"_id": job, "waste": number % 977},
        "collector_jobs": {"_id": job, "run_id": run},
        "collector_runs": {"_id": run, "job": job},
    }
    return fields[collection]


def _fill(stack: Stack, wire: Any, jobs: int) -> None:
    first = wire.job("bench/first").report(model_feature=_model(_FAMILIES))
    first.plan(CREATE)
    first.sample(times=5, worker=[(2, GIB)] * 6, ps=[(4, GIB)] * 2).end()
    run_id = wire.run("bench/tracked", GIB, memory=4 * GIB)
    originals = {
        "brain_records": {"_id": first.id},
        "brain_plans": {"run_id": first.id},
        "brain_histories": {"_id": "bench/tracked"},
        "collector_jobs": {"_id": "bench/tracked"},
        "collector_runs": {"_id": run_id},
    }
    with MongoClient[dict[str, Any]](stack.mongo_url) as mongo:
        for name, query in originals.items():
            collection = mongo["trimtab"][name]
            original = wait_for(lambda: collection.find_one(query))  # noqa: B023
            # The copies owe no events.
            for debt in ("outbox", "unannounced_at"):
                original.pop(debt, None)
            for start in range(0, jobs, _BATCH):
                numbers = range(start, min(start + _BATCH, jobs))
                collection.insert_many(original | _varied(name, number) for number in numbers)


def _calls(wire: Any, client: Any) -> dict[str, Callable[[], bool]]:
    """Each says whether its answer drew on the store, so that no shortcut is timed."""
    named = wire.job("bench/family3").report(type="ps")
    by_model = wire.job().report(model_feature=_model(5))
    running = wire.job().sample(times=10, worker=[(2, GIB)] * 6, ps=[(4, GIB)] * 2)
    for _ in range(10):
        wire.run("bench/advised", GIB)
    return {
        "optimize: create, by name": lambda: named.plan(CREATE)["worker"][1] == 2,
        "optimize: create, by model": lambda: by_model.plan(CREATE)["worker"][1] == 2,
        "optimize: running": lambda: running.plan("job_stage_worker_running")["worker"][0] == 10,
        "advise": lambda: client.advise("bench/advised").runs == 10,
        "advise: the 20 most wasteful": lambda: len(client.advise_all(20)) == 20,
    }


def measure(sizes: tuple[int, int], repeats: int) -> dict[str, dict[str, float]]:
    with ExitStack() as cleanup:
        suites = []
        for jobs in sizes:
            note(f"storing {jobs:,} jobs")
            home = cleanup.enter_context(tempfile.TemporaryDirectory())
            stack = cleanup.enter_context(Stack(home))
            wire = cleanup.enter_context(Wire(stack))
            _fill(stack, wire, jobs)
            suites.append(_calls(wire, cleanup.enter_context(stack.client())))
        results = {}
        for name in suites[0]:
            times: list[list[float]] = [[], []]
            for _ in range(_WARM_UP_CALLS + repeats):
                for calls, taken in zip(suites, times, strict=True):
                    started = time.perf_counter()
                    if not calls[name]():
                        raise AssertionError(f"{name} gave the wrong answer")
                    taken.append(1000 * (time.perf_counter() - started))
            small, large = (median(taken[_WARM_UP_CALLS:]) for taken in times)
            results[name] = {"small_ms": small, "large_ms": large, "ratio": large / small}
        return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.brain", description=__doc__)
    parser.add_argument("--small", type=int, default=1000, help="Jobs in the small store.")
    parser.add_argument("--large", type=int, default=100_000, help="Jobs in the large store.")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    sizes = (arguments.small, arguments.large)
    results = measure(sizes, arguments.repeats)
    if arguments.json:
        worst = max(result["ratio"] for result in results.values())
        print(json.dumps({"jobs": sizes, "worst_ratio": worst, "calls": results}))
        return
    print_table(
        ("CALL", *(f">MEDIAN MS, {jobs:,} JOBS" for jobs in sizes), ">RATIO"),
        ((name, *(f"{figure:.2f}" for figure in each.values())) for name, each in results.items()),
    )


if __name__ == "__main__":
    main()
