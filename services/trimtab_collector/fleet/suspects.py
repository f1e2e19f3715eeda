"""The hosts that are suspect now. The leader judges them, and any replica reads its verdicts."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import partial

from trimtab_collector.fleet.decisions.hosts import Evidence, Record, find_suspects
from trimtab_collector.fleet.ledger import WEEK_SECONDS, Ledger
from trimtab_protos.trimtab.collector.v1 import HurtJob, SuspectHost
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Edit, Index, Store

_SHORTEST_PAUSE_SECONDS = 2.0
_PAUSE_FOR_EACH_RUN_SECONDS = 0.001
_STORED_JOBS = 1000
_SHOWN_JOBS = 20
# The document of a host that has been cleared stays this long, to carry its events.
_TOMBSTONE = timedelta(days=7)
_SUSPECT = {"cleared_at": None}


class Suspects:
    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._ledger = ledger
        expiring = Index([("cleared_at", 1)], expire_seconds=_TOMBSTONE.total_seconds())
        self._hosts = store.collection("suspect_hosts", indexes=[expiring], has_outbox=True)

    async def run(self) -> None:
        judged, pause = -1, _SHORTEST_PAUSE_SECONDS
        while True:
            if judged != (version := self._ledger.version):
                pause = max(
                    _SHORTEST_PAUSE_SECONDS, await self._judge() * _PAUSE_FOR_EACH_RUN_SECONDS
                )
                judged = version
            await asyncio.sleep(pause)

    async def present(self, may_see: Callable[[str], bool]) -> list[SuspectHost]:
        """Those that hurt a namespace that the caller may see, with only such namespaces' jobs."""
        hosts = []
        for stored in sorted(await self._hosts.find(_SUSPECT), key=lambda each: -each["weight"]):
            if any(map(may_see, stored["namespaces"])):
                jobs = [each for each in stored["jobs"] if may_see(each["job"].partition("/")[0])]
                hosts.append(_message(stored, jobs[:_SHOWN_JOBS]))
        return hosts

    async def forget(self, job: str) -> None:
        await self._hosts.update_many(_SUSPECT, {"$pull": {"jobs": {"job": job}}})

    async def _judge(self) -> int:
        """Returns how many runs that took."""
        since = time.time() - WEEK_SECONDS
        accounts = await self._ledger.since(since)
        known = [each["_id"] for each in await self._hosts.find(_SUSPECT, fields={"_id": 1})]
        found = await asyncio.to_thread(find_suspects, accounts, since, known)
        for host, evidence in (dict.fromkeys(known) | {each.host: each for each in found}).items():
            await self._hosts.edit(host, partial(_revised, evidence))
        return len(accounts)


async def _revised(evidence: Evidence | None, stored: Document | None) -> Edit | None:
    """Each namespace that the host hurts is told once, and told again when it is cleared."""
    now = datetime.now(UTC)
    was = stored if stored and not stored["cleared_at"] else None
    if evidence is None:
        cleared = {"cleared_at": now, "jobs": []}
        return Edit(cleared, _events("host.cleared", was, was["namespaces"])) if was else None
    told = set(was["namespaces"] if was else ())
    hurt = {each.job.partition("/")[0] for each in evidence.records}
    fields = {
        "host": evidence.host,
        "incident": was["incident"] if was else str(uuid.uuid4()),
        "since": was["since"] if was else now,
        "cleared_at": None,
        "weight": evidence.weight,
        "summary": _summary(evidence),
        "namespaces": sorted(told | hurt),
        "jobs": [Record._asdict(each) for each in evidence.records[:_STORED_JOBS]],
    }
    if was and all(was[name] == value for name, value in fields.items()):
        return None
    return Edit(fields, _events("host.suspect", fields, sorted(hurt - told)))


def _events(kind: str, stored: Document, namespaces: Iterable[str]) -> list[Event]:
    # A subject has one slash, and a host's name is whatever its jobs said.
    name = stored["host"].replace("/", "_")
    return [Event.new(kind, f"{each}/{name}", _message(stored, [])) for each in namespaces]


def _message(stored: Document, jobs: Iterable[Document]) -> SuspectHost:
    hurt = [HurtJob(**each) for each in jobs]
    return SuspectHost(stored["incident"], stored["host"], stored["since"], stored["summary"], hurt)


def _summary(evidence: Evidence) -> str:
    records = evidence.records
    slow, died = sum(each.slow for each in records), sum(each.died for each in records)
    fates = {"died or hung": died, "were slow" if slow > 1 else "was slow": slow}
    teams = len({each.job.partition("/")[0] for each in records})
    return (
        f"Of its last {evidence.runs:,} runs, "
        f"{' and '.join(f'{count:,} {fate}' for fate, count in fates.items() if count)}, "
        f"in {len(records):,} jobs of {teams:,} team{'s' * (teams > 1)}. "
        f"Their records on other hosts would explain {evidence.expected:,.1f} of those."
    )
