"""What a journaled `persist_metrics` call costs brain-service, beside two baselines.

One is grpcio's asyncio server doing nothing, not even parsing. The other is a plain betterproto
handler with one `insert_one` for each call, which does not wait for the journal. The three take
turns under the same load, and each figure is the median of its rounds.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import statistics
import struct
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import grpc
import uvloop
from grpclib.server import Server
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import MongoClient

from benchmarks.flood import Flood
from benchmarks.footprint import cpu_seconds, pids
from tests.support.backlog import worked_off
from tests.support.stack import Stack, free_port
from tests.support.waiting import wait_for
from trimtab_brain.compat.dlrover.decisions.model import KEPT_SAMPLES
from trimtab_cli.local.health import accepts_connections
from trimtab_cli.output import note, print_table, say
from trimtab_protos import brain
from trimtab_protos.google.protobuf import Empty

ROUTE = "/brain.Brain/persist_metrics"
_TRIMTAB, _IDLE, _PLAIN = "brain-service", "grpcio, doing nothing", "betterproto and insert_one"
_LEAST_THROUGHPUT_RATIO = 8
# brain-service announces a job's reports after 5 s. The clock starts once that is under way.
_LEAD_IN_SECONDS = {_TRIMTAB: 6, _IDLE: 1, _PLAIN: 1}
_SPEED = 12.5

_Figures = dict[str, float]


def usage_report(job: int) -> bytes:
    """792 bytes, for a job of 12 workers and 4 parameter servers."""
    name = f"job-{job:04}"
    pods = [
        brain.PodMeta(f"{name}-edljob-{role}-{n}", mem_usage=2**32 + n, cpu_usage=3.5 + n / 16)
        for role, count in (("worker", 12), ("ps", 4))
        for n in range(count)
    ]
    return bytes(
        brain.JobMetrics(
            data_store="base_datastore",
            job_meta=brain.JobMeta(f"uuid-{job:04}", name, "ada", namespace="bench"),
            metrics_type=brain.MetricsType.Runtime_Info,
            runtime_info=brain.RuntimeInfo(1000, pods, int(time.time()), _SPEED),
        )
    )


def _unrepeated(bodies: list[bytes]) -> Iterator[bytes]:
    """Each pass over the jobs has another speed, as a sample that is sent again is not stored."""
    for number in itertools.count():
        old, new = (struct.pack("<f", speed) for speed in (_SPEED, _SPEED + number))
        yield from (body.replace(old, new) for body in bodies)


async def _serve_idle(port: int, mongo_url: str) -> None:
    async def ignore(request: bytes, context: object) -> bytes:
        return b""

    methods = {"persist_metrics": grpc.unary_unary_rpc_method_handler(ignore)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("brain.Brain", methods)]
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


async def _serve_plain(port: int, mongo_url: str) -> None:
    reports = AsyncIOMotorClient[dict[str, Any]](mongo_url)["baseline"]["reports"]

    class Plain(brain.BrainBase):
        async def persist_metrics(self, message: brain.JobMetrics) -> Empty:
            await reports.insert_one(message.to_dict())
            return Empty()

    server = Server([Plain()])
    await server.start("127.0.0.1", port, backlog=2048)
    await server.wait_closed()


def _run(serve: Callable[[int, str], Awaitable[None]], port: int, mongo_url: str) -> None:
    uvloop.run(serve(port, mongo_url))  # type: ignore[arg-type]


@contextmanager
def _baseline(
    serve: Callable[[int, str], Awaitable[None]], mongo_url: str
) -> Iterator[tuple[str, int]]:
    """Its address and its pid."""
    port = free_port()
    server = multiprocessing.get_context("spawn").Process(
        target=_run, args=(serve, port, mongo_url)
    )
    server.start()
    try:
        wait_for(lambda: accepts_connections(f"127.0.0.1:{port}"))
        assert server.pid is not None
        yield f"127.0.0.1:{port}", server.pid
    finally:
        server.kill()
        server.join()


async def _load(flood: Flood, bodies: Iterator[bytes], lead_in: float, seconds: float) -> _Figures:
    ended = asyncio.Event()
    sending = asyncio.create_task(
        flood.send(itertools.takewhile(lambda _: not ended.is_set(), bodies))
    )
    await asyncio.sleep(lead_in)
    first, started = len(flood.seconds), time.perf_counter()
    await asyncio.sleep(seconds)
    taken, elapsed = flood.seconds[first:], time.perf_counter() - started
    ended.set()
    await sending
    percentiles = statistics.quantiles(taken, n=100)
    return {
        "calls_per_second": len(taken) / elapsed,
        "p50_ms": 1000 * percentiles[49],
        "p99_ms": 1000 * percentiles[98],
    }


@contextmanager
def _cpu_per_call(flood: Flood, watched: Mapping[str, int]) -> Iterator[_Figures]:
    """`watched` has every process that works for the calls, and the server under "server"."""
    figures: _Figures = {}
    first, before = len(flood.seconds), {name: cpu_seconds(pid) for name, pid in watched.items()}
    yield figures
    calls = len(flood.seconds) - first
    used = {name: 1e6 * (cpu_seconds(pid) - before[name]) / calls for name, pid in watched.items()}
    figures["server_cpu_us"] = used["server"]
    figures["mongodb_cpu_us"] = used.get("mongodb", 0)
    figures["all_cpu_us"] = sum(used.values())


def measure(options: argparse.Namespace) -> dict[str, Any]:
    bodies = _unrepeated([usage_report(job) for job in range(options.jobs)])
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(Stack(cleanup.enter_context(tempfile.TemporaryDirectory())))
        database = cleanup.enter_context(MongoClient[dict[str, Any]](stack.mongo_url))["trimtab"]
        suite = pids(stack)
        suite["server"] = suite.pop(_TRIMTAB)
        idle, idle_pid = cleanup.enter_context(_baseline(_serve_idle, stack.mongo_url))
        plain, plain_pid = cleanup.enter_context(_baseline(_serve_plain, stack.mongo_url))
        servers = {
            _TRIMTAB: (stack.address(_TRIMTAB), suite),
            _IDLE: (idle, {"server": idle_pid}),
            _PLAIN: (plain, {"server": plain_pid, "mongodb": suite["mongodb"]}),
        }
        floods = {
            name: Flood(where, ROUTE, connections=options.connections, in_flight=options.in_flight)
            for name, (where, _) in servers.items()
        }
        note("filling each job's record")
        uvloop.run(floods[_TRIMTAB].send(itertools.islice(bodies, options.jobs * KEPT_SAMPLES)))
        uvloop.run(worked_off(stack))
        rounds: dict[str, list[_Figures]] = {name: [] for name in servers}
        for number in range(options.rounds):
            note(f"round {number + 1} of {options.rounds}")
            for name, (_, watched) in servers.items():
                seconds = options.seconds if name == _TRIMTAB else options.seconds / 2
                # The events that the calls owe are part of their cost, and of no other server's.
                with _cpu_per_call(floods[name], watched) as cpu:
                    load = uvloop.run(_load(floods[name], bodies, _LEAD_IN_SECONDS[name], seconds))
                    uvloop.run(worked_off(stack))
                rounds[name].append(load | cpu)
        stored = sum(each["sample_count"] for each in database["brain_records"].find())
    medians = {
        name: {key: statistics.median(each[key] for each in figures) for key in figures[0]}
        for name, figures in rounds.items()
    }
    ours = medians[_TRIMTAB]
    return {
        "servers": medians,
        "cpu_ratio": ours["server_cpu_us"] / medians[_IDLE]["server_cpu_us"],
        "throughput_ratio": ours["calls_per_second"] / medians[_PLAIN]["calls_per_second"],
        "message_bytes": len(next(bodies)),
        "acknowledged": len(floods[_TRIMTAB].seconds),
        "stored": stored,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.ingest", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--in-flight", type=int, default=128)
    parser.add_argument("--connections", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="Half as long for a baseline.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    result = measure(options)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print_table(
            ("SERVER", ">CALLS/S", ">P50 MS", ">P99 MS", ">CPU US/CALL", ">MONGODB'S", ">ALL"),
            (
                (name, *(f"{figure:,.0f}" for figure in figures.values()))
                for name, figures in result["servers"].items()
            ),
        )
        say(f"CPU: {result['cpu_ratio']:.2f} times grpcio's.")
        say(
            f"Throughput: {result['throughput_ratio']:.1f} times the plain handler's; "
            f"the aim is {_LEAST_THROUGHPUT_RATIO} at least."
        )
        say("{stored:,} of {acknowledged:,} acknowledged calls are stored.".format(**result))
    if result["stored"] != result["acknowledged"]:
        raise SystemExit("the store does not hold each acknowledged call once")


if __name__ == "__main__":
    main()
