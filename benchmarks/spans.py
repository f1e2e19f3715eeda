"""How many spans a second one collector stores from a job of 1,024 ranks, beside `insert_one` with
a document for each span, and how soon it names that job's slow rank, beside a job of 8 ranks."""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import psutil
from pymongo import MongoClient

from benchmarks.footprint import peak_resident_mb
from benchmarks.simulated_job import SimulatedJob
from tests.support.reports import linked
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

_BASELINE_SECONDS = 3.0
_BASELINE_WRITERS = (1, 8)
_SMALL_JOB = 8
_FAULT_SECONDS = 15.0


def insert_one_rate(stack: Stack, writers: int) -> float:
    """With the plain driver and no wait for the journal, which both favour the baseline."""
    with MongoClient[dict[str, Any]](stack.mongo_url) as mongo:
        spans = mongo["baseline"]["spans"]
        until = time.perf_counter() + _BASELINE_SECONDS

        def write(rank: int) -> int:
            step = 0
            while time.perf_counter() < until:
                step += 1
                span = {"name": "forward", "start_ns": time.time_ns(), "duration_ns": 10**6}
                spans.insert_one({"run_id": "baseline", "rank": rank, "step": step, **span})
            return step

        with ThreadPoolExecutor(writers) as pool:
            return sum(pool.map(write, range(writers))) / _BASELINE_SECONDS


def stored_spans(stack: Stack, run_id: str) -> int:
    spans = native.Spans
    with MongoClient[dict[str, Any]](stack.mongo_url) as mongo:
        batches = mongo["trimtab"]["collector_batches"].find({"run_id": run_id}, {"spans": 1})
        return sum(len(spans.FromString(batch["spans"]).label) for batch in batches)


async def train(stack: Stack, job: SimulatedJob) -> tuple[float, float]:
    """The seconds that it took, and the collector's CPU seconds."""
    collector = psutil.Process(stack.process("metrics-collector")["pid"])
    with linked(stack, api.ReportsStub) as reports:
        await job.join(reports)
        started, cpu = time.perf_counter(), sum(collector.cpu_times()[:2])
        await job.train(reports)
        return time.perf_counter() - started, sum(collector.cpu_times()[:2]) - cpu


def run(stack: Stack, ranks: int, seconds: float) -> dict[str, float]:
    job = SimulatedJob(f"spans/{ranks}", ranks, fault_seconds=_FAULT_SECONDS, seconds=seconds)
    elapsed, cpu = asyncio.run(train(stack, job))
    with stack.client() as client:
        named = wait_for(lambda: [each for each in client.diagnoses(job.name) if each.findings])[-1]
    if (named.findings[0].cause, named.findings[0].ranks) != ("slow_rank", [job.culprit]):
        raise SystemExit(f"the wrong cause was named: {named.findings[0].summary}")
    if (stored := stored_spans(stack, job.run_id)) != job.acknowledged_spans:
        raise SystemExit(f"{job.acknowledged_spans} spans were acknowledged, and {stored} stored")
    return {
        "spans_per_second": stored / elapsed,
        "collector_cores": cpu / elapsed,
        "report_p99_ms": 1000 * statistics.quantiles(job.report_seconds, n=100)[-1],
        "seconds_to_cause": named.diagnosed_at.timestamp() - job.fault_time,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.spans", description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=35, help="The fault sets in after 15.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(Stack(cleanup.enter_context(tempfile.TemporaryDirectory())))
        baseline = max(insert_one_rate(stack, writers) for writers in _BASELINE_WRITERS)
        small = run(stack, _SMALL_JOB, _FAULT_SECONDS + 8)
        result = run(stack, options.ranks, options.seconds)
        result["collector_peak_mb"] = peak_resident_mb(stack.process("metrics-collector")["pid"])
    result |= {
        "insert_one_per_second": baseline,
        "over_insert_one": result["spans_per_second"] / baseline,
        "small_job_seconds_to_cause": small["seconds_to_cause"],
    }
    if options.json:
        print(json.dumps(result))
        return
    print(
        "{spans_per_second:,.0f} spans a second, {over_insert_one:.0f} times insert_one's "
        "{insert_one_per_second:,.0f}\n"
        "the collector used {collector_cores:.2f} cores and at most {collector_peak_mb:.0f} MB; "
        "99% of reports took under {report_p99_ms:.0f} ms\n"
        "the slow rank was named after {seconds_to_cause:.1f} s, and in a job of 8 ranks after "
        "{small_job_seconds_to_cause:.1f} s".format(**result)
    )


if __name__ == "__main__":
    main()
