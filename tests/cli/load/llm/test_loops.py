"""Stages and searches against a modelled server, in virtual time, so the truth is exact."""

import asyncio
import itertools
import json
import selectors
import statistics
from contextlib import nullcontext

import pytest

from tests.cli.load.llm.streams import DONE, delta, usage
from trimtab_cli.load.llm import loops, run, warm_up
from trimtab_cli.load.llm.endpoint import read_endpoint
from trimtab_cli.load.llm.prompts import RandomPrompts
from trimtab_cli.load.llm.reply import EventReader
from trimtab_cli.load.llm.search import LoadSearch
from trimtab_cli.load.llm.stage import Limits, Stage
from trimtab_cli.load.target import Target
from trimtab_core.errors import UnavailableError

TOKEN = delta(content="a")
# A reply of 21 tokens takes 1 s to its first, and 4 s more to its last.
TTFT, ITL, TOKENS, E2E = 1, 0.2, 21, 5


class Clock(selectors.SelectSelector):
    """Skips the time that an event loop would wait."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Server:
    """Stands in for the client and its server, which works on `slots` requests at a time."""

    def __init__(self, clock, slots, error):
        self.endpoint = read_endpoint(Target("http://x"), {}, kind="", model="m", key_variable="")
        self.clock, self.slots, self.error = clock, asyncio.Semaphore(slots), error
        self.arrivals = []

    async def send(self, body, reply):
        reader, request = EventReader(reply), json.loads(body)
        reply.sent = self.clock.now
        self.arrivals.append(reply.sent)
        reply.error = self.error(len(self.arrivals))
        if not reply.error:
            async with self.slots:
                for number in range(request["max_tokens"]):
                    await asyncio.sleep(ITL if number else TTFT)
                    reader.read(TOKEN, self.clock.now)
            words = len(request["messages"][0]["content"].split())
            reader.read(usage(request["max_tokens"], words) + DONE, self.clock.now)
        reader.close(self.clock.now)


@pytest.fixture
def measure(monkeypatch):
    def start(load, *, slots=10_000, spread=0, limits=None, error=lambda number: "", **options):
        clock = Clock()
        server = Server(clock, slots, error)
        for module in (loops, run, warm_up):
            monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
        monkeypatch.setattr(run, "open_client", lambda *_: nullcontext(server))
        monkeypatch.setattr(run.gc, "freeze", lambda: None)
        usual = {"is_open_loop": False, "highest": 64, "seconds": None, "connections": 500}
        plan = run.Plan(Limits(limits or {}), load=load, timeout=999, wait=0, **usual | options)
        loop = asyncio.SelectorEventLoop(clock)
        loop.time = lambda: clock.now
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            prompts = RandomPrompts(50, TOKENS, spread)
            report = runner.run(run.run_load(server.endpoint, prompts, plan))
        start.seconds, start.arrivals = clock.now, server.arrivals
        return {**report.metrics(), "summary": report.summary, "blame": report.client_bottleneck}

    return start


@pytest.mark.parametrize("seconds", [0.5, 7, 23])
@pytest.mark.parametrize(("streams", "slots"), [(8, 8), (8, 2), (3, 1)])
def test_a_closed_loop_is_exact_whatever_the_window(measure, streams, slots, seconds):
    result = measure(streams, slots=slots, seconds=seconds)
    assert result["output_tokens_per_second"] == pytest.approx(slots * TOKENS / E2E, rel=0.001)
    waited = (streams / slots - 1) * E2E
    for name in ("ttft_p50_ms", "ttft_p99_ms"):
        assert result[name] == pytest.approx(1000 * (waited + TTFT), rel=0.003)
    assert result["itl_p50_ms"] == pytest.approx(1000 * ITL, rel=0.003)


def test_long_replies_are_not_left_out_of_a_short_window(measure):
    result = measure(40, spread=0.9, seconds=6)
    assert result["output_tokens_per_second"] == pytest.approx(40 * TOKENS / E2E, rel=0.02)


@pytest.mark.parametrize("seconds", [1, 7, 23])
def test_an_open_loop_is_exact_whatever_the_window(measure, seconds):
    result = measure(4, is_open_loop=True, seconds=seconds)
    assert result["output_tokens_per_second"] == pytest.approx(4 * TOKENS, rel=0.015)
    assert result["ttft_p99_ms"] == pytest.approx(1000 * TTFT, rel=0.005)
    assert result["within_limit"] == 1


def test_arrivals_are_poisson(measure):
    measure(20, is_open_loop=True, seconds=40)
    gaps = [b - a for a, b in itertools.pairwise(measure.arrivals[5:])]
    assert statistics.mean(gaps) == pytest.approx(0.05, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.05, rel=0.15)


def test_an_overloaded_server_shows_its_capacity(measure):
    result = measure(4, slots=10, is_open_loop=True, seconds=20)
    assert result["qps"] == pytest.approx(10 / E2E, rel=0.02)
    assert "fell behind" in result["summary"]
    assert (result["within_limit"], result["client_bound"]) == (0, 0)


def test_waiting_for_a_connection_is_latency_and_the_clients_fault(measure):
    result = measure(2, is_open_loop=True, seconds=10, connections=4)
    assert result["ttft_p50_ms"] > 10_000
    assert "--connections" in result["blame"]


def test_goodput_counts_only_the_requests_within_every_limit(measure):
    result = measure(20, spread=0.5, seconds=60, limits={"e2e": E2E + 0.1, "ttft": 2})
    assert result["goodput_qps"] == pytest.approx(result["qps"] / 2, rel=0.1)
    assert (result["within_limit"], result["stopped_early"]) == (0, 0)


@pytest.mark.parametrize(("load", "is_open_loop"), [(8, False), (2, True)])
def test_a_hopeless_load_ends_early_and_shows_the_broken_limit(measure, load, is_open_loop):
    options = {"is_open_loop": is_open_loop, "seconds": 600, "stop_early": True}
    result = measure(load, slots=2, limits={"ttft": 3}, **options)
    assert measure.seconds < 90
    assert (result["within_limit"], result["stopped_early"]) == (0, 1)
    assert result["ttft_p99_ms"] > 3000
    assert result["output_tokens_per_second"] == pytest.approx(2 * TOKENS / E2E, rel=0.15)


def test_a_load_that_can_still_pass_goes_on(measure):
    options = {"seconds": 200, "stop_early": True, "limits": {"ttft": 3}}
    result = measure(8, error=lambda number: "HTTP 500" * (number == 15), **options)
    assert (result["errors"], result["within_limit"], result["stopped_early"]) == (1, 1, 0)


def test_failures_are_no_throughput(measure):
    result = measure(4, seconds=60, error=lambda number: "HTTP 500" * (number % 5 == 0))
    assert result["error_rate"] == pytest.approx(0.2, abs=0.03)
    assert result["within_limit"] == 0
    assert result["output_tokens_per_second"] < 4 * TOKENS / E2E


@pytest.mark.parametrize("is_open_loop", [False, True])
def test_a_server_that_dies_gives_no_result(measure, is_open_loop):
    with pytest.raises(UnavailableError, match="went away"):
        measure(
            4, is_open_loop=is_open_loop, seconds=10**6, error=lambda n: "cannot connect" * (n > 20)
        )


@pytest.mark.parametrize("error", ["timeout", "HTTP 500"])
def test_a_server_that_listens_but_never_recovers_gives_no_result(measure, error):
    with pytest.raises(UnavailableError, match=f"answered no request for .*: {error}"):
        measure(4, error=lambda n: error * (n > 20))


def test_a_server_that_recovers_after_the_load_keeps_its_result(measure):
    measure(1, seconds=7, error=lambda n: "HTTP 503" * (n == 5))
    sent = len(measure.arrivals)
    found = measure(1, seconds=7, error=lambda n: "HTTP 503" * (n == 5 or sent <= n < sent + 9))
    assert (found["errors"], len(measure.arrivals)) == (1, sent + 9)


def test_the_search_finds_the_most_streams_within_a_limit(measure):
    result = measure(None, slots=6, limits={"ttft": 2})
    assert (result["concurrency"], result["within_limit"]) == (6, 1)
    assert "at 7 streams" in result["summary"]


def test_with_no_limit_the_search_finds_where_the_server_is_full(measure):
    assert measure(None, slots=4)["concurrency"] == 4


def test_the_search_for_a_rate_stays_below_capacity(measure):
    result = measure(None, slots=20, limits={"ttft": 3}, is_open_loop=True)
    assert 0.7 * 20 / E2E < result["offered_qps"] <= 20 / E2E


@pytest.mark.parametrize("is_open_loop", [False, True])
def test_a_search_in_which_nothing_passes_has_no_throughput(measure, is_open_loop):
    result = measure(None, limits={"itl": 0.1}, is_open_loop=is_open_loop)
    assert result["output_tokens_per_second"] == result["within_limit"] == 0
    assert result["itl_p50_ms"] == pytest.approx(200, rel=0.003)


@pytest.mark.parametrize("stall_at", [1, 2, 16])
def test_one_stall_does_not_end_a_search(stall_at):
    search, stalls = LoadSearch(1, 1, 1024, is_whole=True), {stall_at}
    while (load := search.next_load()) is not None:
        search.record(load, passed=load <= 100 and load not in stalls, throughput=load)
        stalls.discard(load)
    assert 90 < search.best <= 100


def test_a_busy_or_late_client_blames_itself():
    assert "of a core" in Stage(1, cpu=0.95).client_bottleneck
    stage = Stage(1)
    stage.latencies["ttft"].add(0.2)
    stage.lag.add(0.005)
    assert not stage.client_bottleneck
    stage.lag.add(0.05)
    assert "50 ms late" in stage.client_bottleneck
