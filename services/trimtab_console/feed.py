"""The page of events, and the stream of server-sent events that fills it."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any

from aiohttp import web

from trimtab_console.assets import TEMPLATES
from trimtab_core.errors import TrimtabError, UnavailableError
from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import SERVICES
from trimtab_present import wording
from trimtab_present.addresses import url
from trimtab_present.events import event_details
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import Page, Query
from trimtab_present.states import Tone, tone
from trimtab_protos.trimtab.operations.v1 import FollowEventsRequest, OperationsStub

_TOPICS = ("job", "switch", "experiment", "trial", "benchmark", "build", "plan", "metrics")
_PAGE_OF_TOPIC = {
    **dict.fromkeys(("job", "switch"), "/job"),
    **dict.fromkeys(("experiment", "trial"), "/experiment"),
    "benchmark": "/benchmark",
}
_TONES = {"job.degraded": Tone.WARN, "job.diagnosed": Tone.WARN, "benchmark.regressed": Tone.BAD}
_STEADY = ("job.usage", "trial.usage", "metrics.persisted")
_EARLIER_EVENTS = 200
_ANY_AGE_SECONDS = 10**9
_MOST_SHOWN_CHARACTERS = 4000
# Writing is also the only way to learn that the browser has gone.
_HEARTBEAT_SECONDS = 3
_RENEWAL_SECONDS = 60


async def events(fetcher: Fetcher, query: Query) -> Page:
    return Page(
        "events", "Events", "events", content={"topics": _TOPICS, "earlier": _EARLIER_EVENTS}
    )


async def stream(
    client: PageClient,
    request: web.Request,
    response: web.StreamResponse,
    check_user: Callable[[], Awaitable[object]],
    *,
    renews: bool,
) -> None:
    """The latest events and then each new one, as rows. The browser drops those that it has.

    The stream ends, before any further row, once `check_user` raises. If it `renews`, it soon has
    the browser connect again, since a proxy checks its user only as a request begins.
    """
    response.content_type = "text/event-stream"
    response.headers["X-Accel-Buffering"] = "no"
    await response.prepare(request)

    async def send(kind: str, text: str) -> None:
        await response.write(f"event: {kind}\ndata: {json.dumps(text)}\n\n".encode())

    async def relay() -> None:
        try:
            name = request.query.get("name", "").strip()
            wanted = FollowEventsRequest(
                _ANY_AGE_SECONDS,
                type=request.query.get("type", ""),
                subject=name and full_name(name, "name"),
                last=_EARLIER_EVENTS,
            )
            async with aclosing(_follow(client, wanted)) as documents:
                async for document in documents:
                    if row := _row(document, wanted.type):
                        await check_user()
                        await send("row", row)
        except TrimtabError as error:
            await send("problem", wording.sentence(str(error)))

    renew_at = time.monotonic() + _RENEWAL_SECONDS if renews else math.inf
    relaying = asyncio.create_task(relay())
    try:
        with suppress(ConnectionError, TrimtabError):
            while not relaying.done():
                if time.monotonic() > renew_at:
                    return await send("renew", "")
                await response.write(b"retry: 2000\n\n")
                await asyncio.wait([relaying], timeout=_HEARTBEAT_SECONDS)
                await check_user()
            await relaying
    finally:
        relaying.cancel()


async def _follow(client: PageClient, request: FollowEventsRequest) -> AsyncGenerator[str, None]:
    """Follows events through whichever service answers. They may repeat if that changes."""
    for service in SERVICES:
        try:
            with client.links[service].call(OperationsStub, timeout=None) as stub:
                async for event in stub.follow_events(request):
                    yield event.json
            return
        except UnavailableError:
            if service is SERVICES[-1]:
                raise


def _row(document: str, asked_type: str) -> str:
    """Other programs publish to the stream too, so any part may be missing or of any type."""
    try:
        event: dict[str, Any] = json.loads(document)
        kind, subject = str(event["type"]), str(event.get("subject", ""))
        at = datetime.fromisoformat(event["time"]) if "time" in event else None
        page = _PAGE_OF_TOPIC.get(kind.partition(".")[0]) if subject else None
        data = json.dumps(event.get("data"), indent=2, ensure_ascii=False)
        state = event["data"].get("state") if isinstance(event.get("data"), dict) else None
        return TEMPLATES.get_template("event.html").render(
            id=str(event.get("id") or hash(document)),
            at=at,
            # Such events come in a steady stream, and each outdates the one before.
            series=f"{kind} {subject}" if kind in _STEADY and kind != asked_type else "",
            kind=kind,
            tone=_TONES.get(kind, Tone.BAD if tone(str(state)) is Tone.BAD else Tone.QUIET),
            subject=subject,
            link=url(page, name=subject) if page and kind.split(".")[-1] != "deleted" else "",
            details=event_details(event),
            data=data[:_MOST_SHOWN_CHARACTERS],
        )
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return ""
