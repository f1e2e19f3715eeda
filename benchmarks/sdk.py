"""What the SDK costs a training loop, beside an empty `with` block and an OpenTelemetry span."""

import argparse
import json
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from itertools import count
from typing import Any

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import trimtab
from tests.support.stack import Stack
from tests.support.waiting import wait_for

SPANS_PER_ROUND = 5000
STEP_SECONDS = 0.01


class Empty:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


def nanoseconds_each(expressions: dict[str, str], names: dict[str, Any]) -> dict[str, float]:
    """The best of interleaved rounds, which is the cost without the machine's other work."""
    rounds: dict[str, list[float]] = {label: [] for label in expressions}
    for _ in range(20):
        for label, expression in expressions.items():
            timer = timeit.Timer(
                f"with {expression}: pass", "import gc; gc.enable()", globals=names
            )
            rounds[label].append(timer.timeit(SPANS_PER_ROUND))
    return {label: min(each) / SPANS_PER_ROUND * 1e9 for label, each in rounds.items()}


def span_costs(job: trimtab.Job, client: trimtab.Client) -> dict[str, float]:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(InMemorySpanExporter(), max_queue_size=10**6))
    names = {"job": job, "empty": Empty(), "tracer": provider.get_tracer("benchmark")}
    costs = nanoseconds_each({"empty_ns": "empty", "off_ns": "job.forward()"}, names)
    client.trace_on(job.name)
    costs |= nanoseconds_each(
        {"on_ns": "job.forward()", "otel_ns": "tracer.start_as_current_span('forward')"}, names
    )
    provider.shutdown()
    return costs


def compute(seconds: float) -> float:
    """Hold the interpreter for this much of our own CPU time. Returns exactly how much it was."""
    started = time.thread_time()
    while (spent := time.thread_time() - started) < seconds:
        sum(range(500))
    return spent


def plain_loop(steps: int) -> float:
    work = 0.0
    for _ in range(steps):
        work += compute(STEP_SECONDS * 0.4) + compute(STEP_SECONDS * 0.6)
    return work


def traced_loop(job: trimtab.Job, steps: int) -> float:
    work = 0.0
    for step in job.iterate(count(1)):
        with job.step():
            with job.forward():
                work += compute(STEP_SECONDS * 0.4)
            with job.communication("all_reduce"):
                work += compute(STEP_SECONDS * 0.6)
        with job.checkpoint():
            pass
        if step == steps:
            break
    return work


def time_loop(loop: Callable[[], float]) -> tuple[float, float]:
    """The process's CPU time, all threads included, and the wall time, for each second of work."""
    cpu, wall = time.process_time(), time.perf_counter()
    work = loop()
    return (time.process_time() - cpu) / work, (time.perf_counter() - wall) / work


def joined(client: trimtab.Client, name: str) -> trimtab.Job:
    job = trimtab.init(name)
    wait_for(lambda: client.trace_status(name).applied_ranks, ignoring=trimtab.TrimtabError)
    return job


def loop_costs(client: trimtab.Client, rounds: int, steps: int) -> dict[str, float]:
    """The plain loop runs with no job at all, so it has no background thread either."""
    plain, traced = [], []
    for _ in range(rounds):
        plain.append(time_loop(lambda: plain_loop(steps)))
        with joined(client, "benchmark/loop") as job:
            client.trace_on(job.name)
            traced_loop(job, 100)
            traced.append(time_loop(lambda: traced_loop(job, steps)))
        progress = client.job(job.name).run.progress  # type: ignore[union-attr]
        if progress is None or progress.spans != 5 * (100 + steps):
            raise SystemExit(f"the loop's spans did not all arrive: {progress}")
    return {
        f"loop_{clock}_percent": 100
        * (statistics.median(t[n] for t in traced) / statistics.median(p[n] for p in plain) - 1)
        for n, clock in enumerate(("cpu", "wall"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Stack(home) as stack, stack.client() as client:
        os.environ.clear()
        os.environ.update(stack.environment)
        result = loop_costs(client, options.rounds, options.steps)
        with joined(client, "benchmark/spans") as job:
            result |= span_costs(job, client)
    result["off_over_empty"] = result["off_ns"] / result["empty_ns"]
    result["on_over_otel"] = result["on_ns"] / result["otel_ns"]
    if options.json:
        print(json.dumps(result))
        return
    print(
        "span off: {off_ns:.0f} ns, {off_over_empty:.2f} of an empty `with` ({empty_ns:.0f} ns)\n"
        "span on:  {on_ns:.0f} ns, {on_over_otel:.3f} of OpenTelemetry's ({otel_ns:.0f} ns)\n"
        "10 ms steps, all switches on: {loop_cpu_percent:+.2f}% CPU of all threads, "
        "{loop_wall_percent:+.2f}% wall time".format(**result)
    )


if __name__ == "__main__":
    main()
