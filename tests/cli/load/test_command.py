"""`trimtab load` against real sockets. A busy machine makes it slower, so no bound needs speed."""

import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.optimizer.compat.suggestion.wire import parts

pytestmark = pytest.mark.server
BRIEFLY = ("--rate", 20, "--duration", "0.5s")
# The warm-up sends at most this many.
WARM_UP = 10


def printed_metrics(output):
    return {name: float(value) for name, value in re.findall(r"([\w|-]+)\s*=\s*(\S+)", output)}


def test_a_held_rate_prints_metrics_that_a_tuner_can_read(load, server):
    done = load(server.url + "?qps=1", "--rate", 40, "--duration", "1s", "--percentile", 99.5)
    metrics = printed_metrics(done.stdout)
    assert next(iter(metrics)) == "qps"
    assert 0 < metrics["qps"] <= metrics["offered_qps"] == 40
    assert 0 < metrics["p50_ms"] <= metrics["p99_ms"] <= metrics["p99_5_ms"] <= metrics["max_ms"]
    assert metrics["requests"] + metrics["unsent"] == 40
    assert 0 < len(server.requests) - metrics["requests"] <= WARM_UP
    assert not printed_metrics(done.stderr)


def test_the_method_headers_and_body_arrive(load, server, tmp_path):
    (tmp_path / "body").write_bytes(b"\xff\x00\r\n")
    headers = ("-H", "X-Model: a: b", "-H", "Content-Type: image/png")
    load(server.url + "v1?n=2", *BRIEFLY, "-X", "put", *headers, "--body-file", tmp_path / "body")
    assert {
        (r.method, r.path, r.headers["X-Model"], r.headers["Content-Type"], r.body)
        for r in server.requests
    } == {("PUT", "/v1?n=2", "a: b", "image/png", b"\xff\x00\r\n")}


def test_requests_leave_while_none_is_answered(load, server):
    server.respond = lambda number: 200 if number <= WARM_UP else server.hang()
    done = load(server.url, "--rate", 20, "--duration", "2s", "--timeout", "3s", status=None)
    assert len(server.requests) > WARM_UP + 20
    assert "x timeout" in done.stdout + done.stderr


def test_waiting_for_a_connection_counts_as_latency_and_is_blamed_on_the_client(load, server):
    server.respond = lambda number: time.sleep(0.1) or 200
    result = load(server.url, "--rate", 100, "--duration", "2s", "--connections", 1, "--json")
    assert result["metrics"]["p99_ms"] > 1000
    assert result["metrics"]["unsent"] > 150
    assert result["metrics"]["within_limit"] == 0
    assert "--connections" in result["client_bottleneck"]


def test_a_rate_beyond_the_client_is_said_to_be_so(load, server):
    done = load(
        server.url, "--rate", 10**6, "--duration", "0.5s", "--connections", 8, "--limit", "5s"
    )
    assert printed_metrics(done.stdout)["client_bound"] == 1
    assert "the client was the bottleneck" in done.stderr


def test_the_search_stays_below_a_servers_capacity(load, server):
    one_at_a_time = threading.Lock()

    def respond(number):
        with one_at_a_time:
            time.sleep(0.02)
        return 200

    server.respond = respond
    result = load(server.url, "--limit", "1s", "--duration", "8s", "--json")
    assert 0 < result["metrics"]["qps"] <= 51
    assert result["metrics"]["p99_ms"] <= 1000
    assert any(step["breach"] for step in result["steps"])


def test_a_slow_first_request_does_not_set_the_pace(load, server):
    server.respond = lambda number: time.sleep(2 if number == 1 else 0) or 200
    result = load(server.url, "--duration", "1s", "--json")
    assert result["steps"][0]["offered_qps"] > 1


def test_the_search_keeps_to_the_highest_rate(load, server):
    result = load(server.url, "--limit", "9s", "--max-rate", 3, "--duration", "8s", "--json")
    assert {step["offered_qps"] for step in result["steps"]} == {3}
    assert "--max-rate" in result["summary"]


def test_a_limit_that_no_rate_meets_gives_zero(load, server):
    server.respond = lambda number: time.sleep(0.03) or 200
    result = load(server.url, "--limit", "10ms", "--duration", "2s", "--json")
    assert result["metrics"]["qps"] == result["metrics"]["within_limit"] == 0
    assert result["metrics"]["p99_ms"] >= 30
    assert result["summary"].startswith("No rate keeps p99 within 10 ms")


def test_errors_are_counted_by_kind_and_redirects_are_not_followed(load, server):
    replies = (302, 200, 503, b"not HTTP\r\n\r\n", b"")
    server.respond = lambda number: replies[number % 5]
    result = load(server.url, "--rate", 25, "--duration", "2s", "--body", "x", "--json")
    assert set(result["errors"]) == {"HTTP 302", "HTTP 503", "malformed reply", "connection lost"}
    assert result["metrics"]["error_rate"] == pytest.approx(0.8, abs=0.1)
    assert {request.path for request in server.requests} == {"/"}


def test_a_server_that_is_still_starting_is_waited_for(load, server):
    server.respond = lambda number: 503 if number < 4 else 200
    assert load(server.url, *BRIEFLY, "--wait", "60s", "--json")["metrics"]["errors"] == 0


def test_a_server_that_never_answers_well_fails_the_run(load, server):
    server.respond = lambda number: 404
    assert "HTTP 404" in load(server.url, "--wait", "0.3s", status=1).stderr
    assert "TLS failure" in load(f"https://{server.address}", "--wait", 0, status=1).stderr
    server.respond = lambda number: server.hang()
    assert "timeout" in load(server.url, "--wait", 0, "--timeout", "0.2s", status=1).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = load(f"127.0.0.1:{deaf.getsockname()[1]}", "--wait", 0, status=1)
    assert "Connection refused" in done.stderr
    assert not done.stdout


def test_a_server_that_dies_under_load_gets_no_result(load, server):
    def respond(number):
        if number == WARM_UP + 5:
            server.stop()
        return 200 if number < WARM_UP + 5 else b""

    server.respond = respond
    done = load(server.url, "--rate", 20, "--duration", "2s", status=1)
    assert "went away under load" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    "option",
    [("--limit", 50), ("--rate", "nan"), ("--duration", "soon"), ("--body-file", "missing")],
    ids=lambda option: option[0],
)
def test_a_bad_option_is_named_and_nothing_is_sent(load, server, option):
    assert f"{option[0]}: " in load(server.url, *option, status=2).stderr
    assert not server.requests


@pytest.fixture
def results():
    """An api.storage.DB in grpcio. It refuses calls with the statuses in `refusals`, in turn."""

    def save(request, context):
        if store.refusals:
            context.abort(store.refusals.pop(0), "not now")
        store.saved.append(request)
        return b""

    methods = {"SaveResult": grpc.unary_unary_rpc_method_handler(save)}
    with ThreadPoolExecutor(1) as thread:
        store = grpc.server(
            thread, [grpc.method_handlers_generic_handler("api.storage.DB", methods)]
        )
        store.saved, store.refusals = [], []
        store.variables = {
            "TrialName": "trial-1",
            "Namespace": "team",
            "TRIMTAB_RESULT_ADDR": f"127.0.0.1:{store.add_insecure_port('127.0.0.1:0')}",
            "TRIMTAB_LOAD_DURATION": "1s",
            "TRIMTAB_LOAD_LIMIT": "5s",
        }
        store.start()
        yield store
        store.stop(None).wait()


def test_as_a_trials_client_it_needs_no_arguments_and_outlasts_a_restart(load, server, results):
    template = '{"text": "100%s $HOME é"}'
    results.refusals.append(grpc.StatusCode.UNAVAILABLE)
    done = load(ServiceName=server.address, RequestTemplate=template, **results.variables)
    assert {(r.method, r.headers["Content-Type"], r.body.decode()) for r in server.requests} == {
        ("POST", "application/json", template)
    }
    (request,) = results.saved
    assert (parts(request, 1), parts(request, 2)) == ([b"team"], [b"trial-1"])
    saved = [(parts(p, 1)[0].decode(), float(parts(p, 2)[0])) for p in parts(request, 4)]
    assert saved[0][0] == "qps"
    assert saved == list(printed_metrics(done.stdout).items())


def test_a_result_that_is_refused_fails_the_client(load, server, results):
    results.refusals.append(grpc.StatusCode.FAILED_PRECONDITION)
    done = load(status=1, ServiceName=server.address, **results.variables)
    assert "team/trial-1 was not saved: not now" in done.stderr
    assert "qps=" in done.stdout
