"""ClusterD's API on the wire, through grpcio and the contract's field numbers alone."""

from contextlib import contextmanager

import grpc
import pytest

from tests.support import raw_grpc
from tests.support.ranks import finish, ranks
from tests.support.waiting import wait_for

MODIFY = "/TrainingDataTrace/ModifyTrainingDataTraceSwitch"
GET = "/TrainingDataTrace/GetTrainingDataTraceSwitch"
SUBSCRIBE = "/TrainingDataTrace/SubscribeDataTraceSwitch"
ALL_OFF = ("off",) * 5


@pytest.fixture
def address(stack):
    return stack.address("switch-service")


def modify(address, job, values):
    return raw_grpc.call(address, MODIFY, {1: job, 2: dict(enumerate(values, 1))})


def values_in(reply):
    assert reply[3] == 200
    switch = raw_grpc.decode(reply[2])
    return tuple(switch[number].decode() for number in range(1, 6))


def get(address, job):
    return values_in(raw_grpc.call(address, GET, {1: job}))


def pattern(number):
    return tuple("on" if number >> bit & 1 else "off" for bit in range(5))


@contextmanager
def subscription(address, run_id):
    with raw_grpc.channel(address) as channel:
        replies = channel.unary_stream(SUBSCRIBE)(raw_grpc.encode({1: run_id, 2: "taskd"}))
        yield (values_in(raw_grpc.decode(reply)) for reply in replies)


def test_a_known_job_with_nothing_set_reads_as_all_off(address, job):
    assert get(address, job) == ALL_OFF


def test_modify_replaces_all_five_in_any_letter_case_and_empty_means_off(address, job):
    assert modify(address, job, ["ON", "Off", "", "oN", "on"])[2] == 200
    assert get(address, job) == ("on", "off", "off", "on", "on")
    assert raw_grpc.call(address, MODIFY, {1: job})[2] == 200
    assert get(address, job) == ALL_OFF


@pytest.mark.parametrize("bad_name", ["", "job", "a/b/c"])
def test_a_bad_name_fails_modify_and_is_answered_by_get(address, bad_name):
    status, message = raw_grpc.refusal(address, MODIFY, {1: bad_name})
    assert (status, "300" in message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
    assert raw_grpc.call(address, GET, {1: bad_name})[3] == 300


@pytest.mark.parametrize("value", ["yes", "true", " on"])
def test_a_bad_value_is_refused_by_name_and_changes_nothing(address, job, value):
    status, message = raw_grpc.refusal(address, MODIFY, {1: job, 2: {2: "on", 4: value}})
    assert status == grpc.StatusCode.INVALID_ARGUMENT
    assert message.startswith("code 300: FP")
    assert get(address, job) == ALL_OFF


@pytest.mark.parametrize("unknown", ["no/such", "/", "ns/", "a/\n"])
def test_an_unknown_job_is_not_found_with_upstreams_code(address, unknown):
    for route, code in ((MODIFY, "500"), (GET, "404")):
        status, message = raw_grpc.refusal(address, route, {1: unknown})
        assert (status, code in message) == (grpc.StatusCode.NOT_FOUND, True)


def test_subscribing_to_an_unknown_id_is_not_found(address):
    with subscription(address, "no-such-id") as states, pytest.raises(grpc.RpcError) as failure:
        next(states)
    assert failure.value.code() == grpc.StatusCode.NOT_FOUND


def test_with_the_store_down_calls_fail_and_subscribers_stay(stack, client, address, job):
    with subscription(address, client.job(job).id) as states:
        assert next(states) == ALL_OFF
        with stack.without("mongodb"):
            for route in (MODIFY, GET):
                status, message = raw_grpc.refusal(address, route, {1: job})
                assert (status, "404" in message) == (grpc.StatusCode.UNAVAILABLE, True)
        modify(address, job, pattern(3))
        assert next(states) == pattern(3)


@pytest.mark.parametrize("route", [MODIFY, GET])
def test_a_call_that_waits_for_a_silent_store_fails_with_upstreams_code(stack, address, job, route):
    with stack.frozen("mongodb"):
        status, message = raw_grpc.refusal(address, route, {1: job})
    stack.wait_until_healthy()
    assert status == grpc.StatusCode.UNAVAILABLE
    assert message.startswith("code 404: MongoDB")


def test_subscribers_on_two_replicas_get_the_state_then_every_change(stack, client, address, job):
    run_id = client.job(job).id
    modify(address, job, pattern(31))
    with (
        stack.replica("switch-service") as (_, other),
        subscription(address, run_id) as here,
        subscription(other, run_id) as there,
        subscription(other, run_id) as also_there,
    ):
        assert [next(here), next(there), next(also_there)] == [pattern(31)] * 3
        changes = [pattern(number) for number in [*range(20), 19]]
        for number, values in enumerate(changes):
            modify((address, other)[number % 2], job, values)
        with stack.without("nats"):
            modify(address, job, pattern(7))
            for states in (here, there, also_there):
                assert [next(states) for _ in range(22)] == [*changes, pattern(7)]
        client.delete_job(job)
        assert [*here, *there, *also_there] == []


def test_a_deleted_job_is_unknown_and_its_successor_starts_afresh(run_once, client, address, job):
    modify(address, job, pattern(31))
    client.delete_job(job)
    assert raw_grpc.refusal(address, GET, {1: job})[0] == grpc.StatusCode.NOT_FOUND
    run_once(job)
    assert get(address, job) == ALL_OFF


def test_a_job_can_be_switched_before_any_event_about_it_has_come(stack, run_once, address, name):
    with stack.without("nats"):
        run_once(name)
        modify(address, name, pattern(1))
        assert get(address, name) == pattern(1)


def test_a_job_can_be_switched_while_the_collector_is_down(stack, address, job):
    assert get(address, job) == ALL_OFF
    with stack.without("metrics-collector"):
        modify(address, job, pattern(2))
        assert get(address, job) == pattern(2)


def test_both_apis_share_the_switches(stack, shell, client, address, name):
    with (
        ranks(stack, client, name) as (rank,),
        subscription(address, client.job(name).id) as states,
    ):
        assert next(states) == ALL_OFF
        shell.cli("trace", "on", name, "FP", "--for", "0.2s")
        assert [next(states), next(states)] == [("off", "off", "off", "on", "off"), ALL_OFF]
        modify(address, name, ["off", "off", "on", "off", "off"])
        wait_for(
            lambda: any(span.name == "save_checkpoint" for span in client.spans(name)), pause=0.5
        )
        finish(rank)
