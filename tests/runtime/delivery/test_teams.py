"""A token gets the events and the dead letters of its own namespaces."""

import json
import uuid
from contextlib import aclosing

import nats
import pytest

from tests.support.reports import linked
from tests.support.waiting import eventually
from trimtab import AsyncClient
from trimtab.errors import AccessDeniedError, UnauthenticatedError
from trimtab_core.access.acting import Acting
from trimtab_core.names import escape
from trimtab_protos.trimtab.operations.v1 import FollowEventsRequest, OperationsStub


@pytest.fixture
def namespaces():
    """The first would match the others if it were a prefix or a pattern."""
    stem = uuid.uuid4().hex[:8]
    return f"{stem}.*", f"{stem}.b", f"{stem}.*c"


async def publish(stack, namespaces, event_type="note.made", data=None):
    async with await nats.connect(stack.nats_url) as bus:
        for namespace in namespaces:
            event = {"id": uuid.uuid4().hex, "type": event_type, "subject": f"{namespace}/job"}
            subject = f"trimtab.{event_type}.{escape(namespace)}.job"
            await bus.jetstream().publish(
                subject, json.dumps(event | {"data": data or {}}).encode()
            )


def namespace_of(event):
    return event["subject"].partition("/")[0]


@pytest.mark.parametrize("count", [1, 2])
async def test_a_token_replays_and_follows_its_own_until_it_is_revoked(stack, namespaces, count):
    own, other = namespaces[:count], namespaces[-1]
    order = [*namespaces, *reversed(namespaces), *namespaces]
    expected = [each for each in order if each in own]
    await publish(stack, order)
    async with stack.client(client_type=AsyncClient) as admin:
        made = await admin.create_token(uuid.uuid4().hex, "viewer", own)
        async with stack.client(client_type=AsyncClient, token=made.token) as viewer:
            stored = viewer.events(since_seconds=3600, follow=False)
            assert [namespace_of(event) async for event in stored] == expected
            with pytest.raises(AccessDeniedError):
                await anext(viewer.events(subject=f"{other}/job"))
            async with aclosing(viewer.events(since_seconds=3600)) as events:
                assert [namespace_of(await anext(events)) for _ in expected] == expected
                await publish(stack, order)
                assert [namespace_of(await anext(events)) for _ in expected] == expected
                await admin.revoke_token(made.details.name)
                with pytest.raises(UnauthenticatedError, match="revoked"):
                    await anext(events)


async def test_the_last_events_of_several_namespaces_are_the_last_of_them_all(stack, namespaces):
    a, b, other = namespaces
    await publish(stack, [b, b, b, a, b, a, other, other, other])
    headers = Acting(name="ada", namespaces=frozenset([a, b])).headers()
    with linked(stack, OperationsStub) as stub:
        found = stub.follow_events(
            FollowEventsRequest(3600, stop_at_end=True, last=3),
            metadata={"authorization": f"Bearer {stack.token()}", **headers},
        )
        assert [namespace_of(json.loads(event.json)) async for event in found] == [a, b, a]


async def test_a_token_lists_only_its_own_dead_letters(stack, namespaces):
    await publish(stack, namespaces, "job.started", {"attempt": "one"})
    async with stack.client(client_type=AsyncClient) as admin:

        async def all_are_set_aside():
            subjects = {letter.subject.split(".")[3] for letter in await admin.dead_letters()}
            return subjects >= set(map(escape, namespaces))

        await eventually(all_are_set_aside)
        made = await admin.create_token(uuid.uuid4().hex, "viewer", namespaces[:1])
    async with stack.client(client_type=AsyncClient, token=made.token) as viewer:
        subjects = {letter.subject for letter in await viewer.dead_letters()}
    assert subjects == {f"trimtab.job.started.{escape(namespaces[0])}.job"}
