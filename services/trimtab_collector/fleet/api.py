"""The API and the Prometheus gauges that say what the fleet wastes."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextvars import Context
from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily

from trimtab_collector.fleet.bookkeeper import Bookkeeper
from trimtab_collector.fleet.decisions.account import Account
from trimtab_collector.fleet.decisions.prices import Price, Prices
from trimtab_collector.fleet.decisions.totals import GROUPINGS, Totals, Waste
from trimtab_collector.fleet.ledger import DELETED, WEEK_SECONDS
from trimtab_collector.fleet.suspects import Suspects
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_runtime.access import Access, allow, caller
from trimtab_runtime.store.group_commit import GroupCommit

_MOST_ROWS = 10_000
_MENDS = 5
_CATCH_UP_SECONDS = 10.0
_WINDOWS = {"1d": 86400.0, "7d": WEEK_SECONDS}
# Each amount's series, and its factor: Prometheus has times in seconds.
_GAUGES = {
    "gpus": ("gpu_seconds", 3600, "GPU time held in the window, by what became of it."),
    "cores": ("core_seconds", 3600, "Core time held in the window, by what became of it."),
    "used_gpus": ("used_gpu_seconds", 3600, "The part of that GPU time that was kept busy."),
    "used_cores": ("used_core_seconds", 3600, "The part of that core time that was kept busy."),
    "cost": ("cost", 1, "What the time held in the window cost."),
}
# A scrape is answered from the one before for this long for each account, up to a minute.
_GAUGE_SECONDS_FOR_EACH = 0.001


class FleetApi(api.FleetBase):
    def __init__(
        self, bookkeeper: Bookkeeper, suspects: Suspects, prices: Prices, currency: str
    ) -> None:
        self._bookkeeper, self._ledger = bookkeeper, bookkeeper.ledger
        self._suspects = suspects
        self._prices, self._currency = prices, currency
        self._updates: GroupCommit[None, None] = GroupCommit(self._update)
        self._gauges: tuple[float, list[GaugeMetricFamily]] = 0.0, []

    @allow(Access.VIEWER, scoped=True)
    async def get_fleet(self, message: api.GetFleetRequest) -> native.FleetReport:  # type: ignore[override]
        by, limit, who = message.by or GROUPINGS[0], message.limit or _MOST_ROWS, caller()
        _check(message, by, limit)
        if message.namespace:
            who.require(f"{message.namespace}/", "namespace")
        gpu, core = (
            Price.parse(getattr(message, name), name) for name in ("gpu_price", "core_price")
        )
        prices = Prices(
            gpu if gpu.rules else self._prices.gpu, core if core.rules else self._prices.core
        )

        def may_see(namespace: str) -> bool:
            return message.namespace in ("", namespace) and who.reaches(f"{namespace}/")

        report = native.FleetReport(by=by, currency=self._currency if prices.are_set else "")
        if not await self._bring_up_to_date():
            report.notes.append("Earlier runs are still being counted, so some hours are missing.")
        until = time.time()
        since = max(0.0, until - (message.since_seconds or WEEK_SECONDS))
        report.since.FromDatetime(datetime.fromtimestamp(since, UTC))
        report.until.FromDatetime(datetime.fromtimestamp(until, UTC))
        accounts = await self._ledger.since(since)

        def add_up() -> list[Waste]:
            visible = {job for job in {a.job for a in accounts} if may_see(job.partition("/")[0])}
            totals = Totals([each for each in accounts if each.job in visible], since, prices)
            report.rows.extend(totals.rows(by, limit))
            report.total.CopyFrom(totals.total())
            return totals.largest_wastes(_MENDS, DELETED)

        report.mends.extend(await self._in_words(await asyncio.to_thread(add_up)))
        for host in await self._suspects.present(may_see):
            report.suspect_hosts.add().MergeFromString(bytes(host))
        return report

    async def gauges(self) -> list[GaugeMetricFamily]:
        """Gauges over a window, and not counters, since a failure turns useful hours into waste."""
        if time.monotonic() >= self._gauges[0]:
            accounts = await self._ledger.since(time.time() - WEEK_SECONDS)
            hours = await asyncio.to_thread(_gauges_of, accounts, self._prices)
            self._gauges = (
                time.monotonic() + min(60, len(accounts) * _GAUGE_SECONDS_FOR_EACH),
                hours,
            )
        suspect = GaugeMetricFamily(
            "trimtab_node_suspect", "1 for a suspect host.", labels=["node"]
        )
        for host in await self._suspects.present(lambda _: True):
            suspect.add_metric([host.host], 1)
        return [*self._gauges[1], suspect]

    async def _bring_up_to_date(self) -> bool:
        """False if there is too much to count now. The counting then goes on without the caller."""
        try:
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._updates.submit(None)
        except TimeoutError:
            return False
        return True

    async def _update(self, askers: list[None]) -> list[None]:
        """Serves every team's askers at once, and so must not run with the rights of the first."""
        await asyncio.create_task(self._bookkeeper.write_latest(), context=Context())
        return askers

    async def _in_words(self, wastes: Sequence[Waste]) -> list[native.Mend]:
        stored = await self._ledger.find([each.worst for each in wastes], "words", "run_id")
        for mend, worst in wastes:
            account = stored.get(worst, {})
            mend.summary, mend.advice = account.get("words", {}).get(mend.cause, ("", ""))
            mend.run_id = account.get("run_id", "")
        return [each.mend for each in wastes]


def _check(request: api.GetFleetRequest, by: str, limit: int) -> None:
    if by not in GROUPINGS:
        raise InvalidInputError(f"by: {by[:60]!r} must be one of {', '.join(GROUPINGS)}")
    if not 0 <= request.since_seconds < math.inf:
        raise InvalidInputError(
            f"since_seconds: {request.since_seconds} must be a time, not below 0"
        )
    if not 0 < limit <= _MOST_ROWS:
        raise InvalidInputError(f"limit: {limit} must be from 1 to {_MOST_ROWS}")
    if request.namespace and "/" in check_identifier(request.namespace, "namespace"):
        raise InvalidInputError(f"namespace: {request.namespace!r} must have no slash in it")


def _gauges_of(accounts: Sequence[Account], prices: Prices) -> list[GaugeMetricFamily]:
    labels = ["namespace", "cause", "window"]
    gauges = {
        amount: GaugeMetricFamily(f"trimtab_fleet_{name}", description, labels=labels)
        for amount, (name, _, description) in _GAUGES.items()
    }
    for window, seconds in _WINDOWS.items():
        totals = Totals(accounts, time.time() - seconds, prices)
        for amount, namespace, cause, value in totals.by_namespace(list(gauges)):
            _, factor, _ = _GAUGES[amount]
            gauges[amount].add_metric([namespace, cause.label, window], factor * value)
    return list(gauges.values())
