"""The page of what jobs held, used and wasted, and its rows as a file."""

from functools import partial
from pathlib import Path

from trimtab_core.rpc.discovery import COLLECTOR
from trimtab_core.units import parse_seconds
from trimtab_present import fleet as words
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import Page, Query
from trimtab_protos.trimtab.collector.v1 import FleetReport

_ROWS = 50
_REFRESH_SECONDS = 60


async def fleet(fetcher: Fetcher, query: Query) -> Page:
    report = await fetcher.require(COLLECTOR, partial(_report, query, _ROWS))
    return Page("fleet", "Fleet", "fleet", _REFRESH_SECONDS, {"found": report, "words": words})


async def as_csv(client: PageClient, query: Query, file: Path) -> None:
    file.write_bytes(words.as_csv(await _report(query, None, client)).encode())


async def _report(query: Query, limit: int | None, client: PageClient) -> FleetReport:
    return await client.fleet(
        since_seconds=parse_seconds(query.get("since") or "7d", "since"),
        by=query.get("by") or "namespace",
        namespace=query.get("namespace", ""),
        limit=limit,
    )
