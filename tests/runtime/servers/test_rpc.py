"""What every service's listeners do."""

import os
import signal
import socket
import urllib.error
import urllib.request

import grpc
import h2.connection
import h2.events
import pytest
from google.protobuf import descriptor_pb2
from grpclib.reflection.v1 import reflection_pb2 as reflection

from tests.support import raw_grpc
from tests.support.ranks import ranks
from tests.support.waiting import wait_for
from trimtab_core.rpc.discovery import SERVICES
from trimtab_protos.trimtab.switch.v1 import SetSwitchesRequest, SwitchStatus

NAMES = [service.name for service in SERVICES]
HEALTH = "/grpc.health.v1.Health/Check"
LIST_JOBS = "/trimtab.collector.v1.Jobs/ListJobs"
SERVING, NOT_SERVING = 1, 2


def routes_by_reflection(address):
    with raw_grpc.channel(address) as channel:
        ask = channel.stream_stream(
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
            reflection.ServerReflectionRequest.SerializeToString,
            reflection.ServerReflectionResponse.FromString,
        )
        (listed,) = ask(iter([reflection.ServerReflectionRequest(list_services="")]))
        for service in listed.list_services_response.service:
            request = reflection.ServerReflectionRequest(file_containing_symbol=service.name)
            (reply,) = ask(iter([request]))
            encoded = reply.file_descriptor_response.file_descriptor_proto[0]
            file = descriptor_pb2.FileDescriptorProto.FromString(encoded)
            (described,) = (s for s in file.service if s.name == service.name.split(".")[-1])
            yield from (f"/{service.name}/{method.name}" for method in described.method)


def http_get(address, path, token=None):
    request = urllib.request.Request(f"http://{address}{path}")
    if token:
        request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@pytest.mark.parametrize("service", NAMES)
def test_reflection_describes_our_methods_and_health(stack, service):
    routes = set(routes_by_reflection(stack.address(service)))
    assert {HEALTH, "/trimtab.operations.v1.Operations/FollowEvents"} < routes


@pytest.mark.parametrize("service", NAMES)
def test_metrics_take_the_readers_token(stack, service):
    address = stack.address(service, "http")
    assert [http_get(address, "/metrics", t)[0] for t in (None, stack.token("trainer"))] == [
        401,
        403,
    ]
    status, text = http_get(address, "/metrics", stack.token("reader"))
    assert status == 200
    assert "process_resident_memory_bytes " in text
    assert 'trimtab_store_seconds_bucket{le="0.005",method="find"' in text


def test_health_follows_the_store(stack):
    grpc_address, http_address = (stack.address("brain-service", use) for use in ("grpc", "http"))
    assert raw_grpc.call(grpc_address, HEALTH, {})[1] == SERVING
    with stack.without("mongodb"):
        wait_for(lambda: raw_grpc.call(grpc_address, HEALTH, {})[1] == NOT_SERVING)
        assert [http_get(http_address, path)[0] for path in ("/readyz", "/livez")] == [503, 200]
    wait_for(lambda: raw_grpc.call(grpc_address, HEALTH, {})[1] == SERVING)


def test_garbage_is_an_invalid_argument(stack):
    address = stack.address("metrics-collector")
    status, _ = raw_grpc.refusal(address, LIST_JOBS, b"\xff\xff\xff", stack.token())
    assert status == grpc.StatusCode.INVALID_ARGUMENT


def test_a_message_is_refused_by_its_declared_size_before_its_body_comes(stack):
    host, port = stack.address("switch-service").split(":")
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":path": HEALTH, ":authority": host}
    connection.send_headers(
        1, {**headers, "te": "trailers", "content-type": "application/grpc"}.items()
    )
    connection.send_data(1, b"\0" + (2**31).to_bytes(4, "big"))
    with socket.create_connection((host, int(port)), timeout=60) as wire:
        wire.sendall(connection.data_to_send())

        def responses():
            events = connection.receive_data(wire.recv(65536))
            return [event for event in events if isinstance(event, h2.events.ResponseReceived)]

        (response,) = wait_for(responses)
    assert dict(response.headers)[b"grpc-status"] == b"8"


def test_a_peer_that_answers_no_pings_is_dropped(stack, client, name):
    flags = ("--keepalive-seconds", "1", "--keepalive-timeout-seconds", "5")
    with (
        stack.replica("switch-service", *flags) as (_, address),
        ranks(stack, client, name, env={"TRIMTAB_SWITCH_ADDR": address}) as (rank,),
    ):
        os.kill(rank.pid, signal.SIGSTOP)
        wait_for(lambda: client.trace_status(name).delivery == "no_rank_connected")


def test_sigterm_lets_a_call_finish_and_ends_the_streams(stack, client, name):
    with (
        stack.replica("switch-service", "--drain-seconds", "60") as (service, address),
        ranks(stack, client, name) as (rank,),
        raw_grpc.channel(address) as channel,
    ):
        subscribe = channel.unary_stream("/TrainingDataTrace/SubscribeDataTraceSwitch")
        stream = subscribe(raw_grpc.encode({1: client.job(name).id}))
        next(stream)
        # The call waits for the frozen rank's answer, which keeps it in flight.
        os.kill(rank.pid, signal.SIGSTOP)
        request = SetSwitchesRequest(name, on=True, wait_seconds=60)
        in_flight = channel.unary_unary("/trimtab.switch.v1.TraceSwitches/SetSwitches").future(
            bytes(request), metadata=[("authorization", f"Bearer {stack.token()}")]
        )
        next(stream)
        service.terminate()
        with pytest.raises(grpc.RpcError) as ended:
            next(stream)
        assert ended.value.code() == grpc.StatusCode.UNAVAILABLE
        assert raw_grpc.call(address, HEALTH, {})[1] == NOT_SERVING
        os.kill(rank.pid, signal.SIGCONT)
        assert SwitchStatus.parse(in_flight.result()).delivery == "applied"
        assert service.wait() == 0
