"""A service that exports no spans still carries traces."""

import uuid

from tests.support import raw_grpc
from tests.support.waiting import wait_for


def test_events_carry_the_callers_trace_or_a_new_one(stack, client, name):
    def trace_of_a_join(job, metadata):
        request = {1: job, 2: uuid.uuid4().hex, 3: {1: uuid.uuid4().hex}}
        address, route = stack.address("metrics-collector"), "/trimtab.collector.v1.Reports/Join"
        raw_grpc.call(address, route, request, stack.token("trainer"), metadata)
        events = wait_for(lambda: list(client.events(subject=job, since_seconds=600, follow=False)))
        return events[0]["traceparent"].split("-")[1:]

    trace_id, caller_span = uuid.uuid4().hex, "00f067aa0ba902b7"
    unsampled = [("traceparent", f"00-{trace_id}-{caller_span}-00")]
    continued, span, flags = trace_of_a_join(name, unsampled)
    assert (continued, flags) == (trace_id, "00")
    assert span != caller_span

    first, second = (trace_of_a_join(f"{name}-{n}", []) for n in range(2))
    assert len({trace_id, first[0], second[0]}) == 3
    assert first[2] == "01"
