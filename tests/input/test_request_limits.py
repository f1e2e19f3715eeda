"""Requests past a limit are refused with the limit, and cost the service little memory."""

import asyncio
import gzip
import re
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import h2.connection
import h2.events
import pytest

from tests.input import stories
from tests.input.caller import request_for
from tests.input.playing import fresh, play
from tests.support import raw_grpc
from tests.support.console import CONSOLE, Visitor
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError
from trimtab_runtime.servers import intake

MIB = 2**20
HEALTH = "/grpc.health.v1.Health/Check"


@contextmanager
def growing_little(stack, process, mebibytes):
    folder = Path("/proc", str(stack.process(process)["pid"]))

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1]) * 1024

    (folder / "clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak()
    yield
    assert peak() - before < mebibytes * MIB


def refusal(caller, method, request):
    with pytest.raises(grpc.RpcError) as refused:
        caller.call(method, request)
    return refused.value.code().name, refused.value.details()


@contextmanager
def begun_call(stack, data, *, end=False):
    """Sends these bytes as a call's body. Yields a function that waits for its status."""
    host, port = stack.address("switch-service").split(":")
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":path": HEALTH, ":authority": host}
    headers |= {"te": "trailers", "content-type": "application/grpc"}
    connection.send_headers(1, headers.items())
    connection.send_data(1, data, end_stream=end)

    def status():
        events = connection.receive_data(wire.recv(65536))
        found = [dict(each.headers) for each in events if hasattr(each, "headers")]
        return found and (int(found[-1][b"grpc-status"]), found[-1][b"grpc-message"].decode())

    with socket.create_connection((host, int(port)), timeout=60) as wire:
        wire.sendall(connection.data_to_send())
        yield lambda: wait_for(status)


def empty_parts(*path):
    """Two million empty messages in the repeated field with these numbers."""
    message = bytes([path[-1] << 3 | 2, 0]) * (2 * MIB - 100)
    for number in reversed(path[:-1]):
        message = raw_grpc.encode({number: message})
    return message


@pytest.mark.parametrize(
    ("process", "method", "path", "message"),
    [
        ("brain-service", "Brain/optimize", [3], "over 200,000 values; send less"),
        ("brain-service", "Brain/persist_metrics", [8, 2], "job_meta.uuid"),
        ("metrics-collector", "Reports/Report", [3, 3, 1], "must be from 0 to 16384"),
        ("optimizer-service", "v1.beta1.Suggestion/GetSuggestions", [2], "the most is 20,000"),
    ],
)
def test_a_message_of_millions_of_empty_parts(odd_stack, caller, process, method, path, message):
    with growing_little(odd_stack, process, 300):
        assert message in refusal(caller, method, empty_parts(*path))[1]


def test_a_message_of_millions_of_unknown_fields_is_served(caller):
    assert caller.call("Reports/GetTime", b"\x78\x00" * (2 * MIB - 1)).unix_ns


@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (b"", 3, "has no message"),
        (b"\0\0", 3, "shorter than its prefix"),
        (b"\0\0\0\0\x09", 3, "has no message"),
        (b"\0\0\0\0\x09abc", 3, "shorter than its prefix"),
        (b"\1\0\0\0\0", 12, "turn compression off"),
    ],
)
def test_a_body_that_is_no_whole_plain_message(odd_stack, data, status, message):
    with begun_call(odd_stack, data, end=True) as outcome:
        code, text = outcome()
    assert code == status
    assert message in text


def test_stalled_uploads_take_bounded_room_and_hold_up_no_small_call(odd_stack):
    def large_call():
        with raw_grpc.channel(address) as channel:
            try:
                return channel.unary_unary(HEALTH)(b"\x78\x00" * 50_000, timeout=60) and "served"
            except grpc.RpcError as error:
                return error.details()

    address = odd_stack.address("switch-service")
    with ExitStack() as stalled:
        for _ in range(16):
            stalled.enter_context(begun_call(odd_stack, b"\0" + (4 * MIB).to_bytes(4, "big")))
        wait_for(lambda: "busy with large requests" in large_call(), pause=0.2)
        assert raw_grpc.call(address, HEALTH, {})
    wait_for(lambda: large_call() == "served")


async def test_a_stalled_upload_is_given_up(monkeypatch):
    monkeypatch.setattr(intake, "_ARRIVAL_SECONDS", 0)
    with pytest.raises(UnavailableError, match="took over 0 s to arrive"):
        await intake.arriving(asyncio.Future())


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"index": 1026}, "index: 1026 must be from 0 to 1025"), ({"index": -1}, "index: -1 must")],
)
def test_a_capture_has_a_bounded_number_of_chunks(caller, fields, message):
    play(caller, stories.job(name := fresh())[:1])
    chunk = request_for("Reports/UploadCapture", {"capture_id": name, "member_id": name} | fields)
    assert message in refusal(caller, "Reports/UploadCapture", chunk)[1]


def test_a_job_has_at_most_100_labels(caller):
    method, fields = stories.job(fresh())[0]
    request = request_for(method, fields | {"labels": [*map(str, range(101))]})
    assert refusal(caller, method, request) == ("INVALID_ARGUMENT", "labels: give at most 100")
    del request.labels[100]
    assert caller.call(method, request).attempt == 1


@pytest.mark.parametrize("directory", [b"/\xff", f"/{'é' * 100}".encode() * 15])
def test_a_refusal_arrives_whatever_it_quotes(caller, directory):
    method, fields = stories.experiment(fresh())[0]
    request = request_for(method, fields)
    request.caller.directory = directory
    code, message = refusal(caller, method, request)
    assert code == "INVALID_ARGUMENT"
    assert re.fullmatch("directory: /.* is not on the service's machine", message)


BOMB = gzip.compress(b" " * MIB) * 2000


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b" " * (5 * MIB), {}, "over 4194304 bytes; send less"),
        (BOMB, {"Content-Encoding": "gzip"}, "is compressed"),
        (b"[" + b"[]," * MIB, {}, "over 10,000 values"),
        (b"[" * 9000, {}, "must be a JSON object"),
    ],
    ids=["size", "gzip", "values", "depth"],
)
def test_the_open_parser_route(odd_stack, body, headers, message):
    visitor = Visitor(odd_stack.address("optimizer-service", "http"))
    with growing_little(odd_stack, "optimizer-service", 40):
        assert message in visitor.send("/raw-parse", body, headers).json["msg"]


@pytest.mark.parametrize(
    ("body", "headers", "message"),
    [
        (b"a" * (5 * MIB), {}, "over 4194304 bytes; send less"),
        (BOMB, {"Content-Encoding": "gzip"}, "is compressed"),
        (b"a=&" * MIB, {}, "too many fields"),
    ],
    ids=["size", "gzip", "fields"],
)
def test_the_consoles_sign_in(odd_stack, body, headers, message):
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    visitor = Visitor(odd_stack.address(CONSOLE, "http"), kind)
    with growing_little(odd_stack, CONSOLE, 40):
        assert message in visitor.send("/sign-in", body, headers).json["error"]


def test_a_trial_that_prints_without_end_keeps_its_start_and_its_end(odd_stack, caller):
    method, fields = stories.experiment(name := fresh())[0]
    script = "echo first; head -c 130000000 /dev/zero | tr '\\0' x; echo; echo qps=7 {x}"
    fields["spec"]["command"]["words"] = ["sh", "-c", script]
    with growing_little(odd_stack, "optimizer-service", 100):
        caller.ask(method, **fields)
    (trial,) = caller.ask("Experiments/GetExperiment", name=f"odd/{name}").trials
    log = b"".join(each.data for each in caller.ask("Experiments/ReadLog", trial=trial.name))
    assert trial.metrics["qps"] == 7
    assert len(log) < 1.3 * MIB
    assert re.search(rb"first\n.*of output left out.*qps=7", log, re.DOTALL)
