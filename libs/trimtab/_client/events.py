"""Events on the bus, read through a service so that no NATS client is needed."""

import json
from collections.abc import AsyncGenerator
from typing import Any

from trimtab._client.base import AsyncBase
from trimtab_core.rpc.discovery import COLLECTOR, SERVICES
from trimtab_protos.trimtab.operations import v1 as api


class AsyncEvents(AsyncBase):
    async def events(
        self,
        *,
        since_seconds: float = 0,
        follow: bool = True,
        event_type: str = "",
        subject: str = "",
    ) -> AsyncGenerator[dict[str, Any], None]:
        """CloudEvents documents from `since_seconds` ago, and with `follow` those still to come.

        `event_type` is a topic ("job") or a type ("job.ended"); `subject` is a job's or an
        experiment's name.
        """
        request = api.FollowEventsRequest(
            since_seconds=since_seconds, stop_at_end=not follow, type=event_type, subject=subject
        )
        with self._links[COLLECTOR].call(api.OperationsStub, timeout=None) as operations:
            async for event in operations.follow_events(request):
                if document := _parse(event.json):
                    yield document

    async def dead_letters(self) -> list[api.DeadLetter]:
        """The events that some service could never handle."""
        letters: list[api.DeadLetter] = []
        for service in SERVICES:
            with self._links[service].call(api.OperationsStub) as operations:
                letters += (await operations.list_dead_letters()).dead_letters
        return letters


def _parse(text: str) -> dict[str, Any] | None:
    """Other programs publish to the stream too, and one's garbage must not end the reading."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None
