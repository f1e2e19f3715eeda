"""Adds accounts up. Every grouping sums the same entries, so all of them give the same totals."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab_collector.fleet.decisions.account import AMOUNTS, ENTRY, Account
from trimtab_collector.fleet.decisions.hours import WASTE, Cause
from trimtab_collector.fleet.decisions.prices import Prices
from trimtab_protos.native import collector as native

GROUPINGS = ("namespace", "job", "host", "cause")

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# Where no price says otherwise, this is how a GPU weighs against a core.
_CORES_FOR_A_GPU = 50
# Less than this share of the largest waste is not worth anybody's first look.
_WORTH_MENDING = 0.01


class Waste(NamedTuple):
    """One job's waste from one cause, without its words."""

    mend: native.Mend
    # The key of the account that wasted most.
    worst: str


class Totals:
    """The hours of some accounts from `since` on. An entry that straddles that time is cut."""

    def __init__(self, accounts: Sequence[Account], since: float, prices: Prices) -> None:
        self._accounts, self._prices = accounts, prices
        entries = np.frombuffer(b"".join(each.entries for each in accounts), ENTRY)
        counts = _integers(len(each.entries) // ENTRY.itemsize for each in accounts)
        account = np.repeat(np.arange(len(accounts)), counts)
        recent = entries["end"] > since
        entries, self._account = entries[recent], account[recent]
        start, end = entries["start"], entries["end"]
        in_hours = (end - np.maximum(start, since)) / (end - start) / 3600
        self._hours: dict[str, _Floats] = {name: entries[name] * in_hours for name in AMOUNTS}
        self._cause = entries["cause"].astype(np.intp)

        self._jobs, jobs = _numbered(each.job for each in accounts)
        self._job = jobs[self._account]
        self._hosts, hosts = _numbered(host for each in accounts for host in each.hosts)
        host_counts = _integers(len(each.hosts) for each in accounts)
        first_hosts = np.cumsum(host_counts) - host_counts
        self._host = hosts[first_hosts[self._account] + entries["host"]]

        gpus, cores = self._hours["gpus"], self._hours["cores"]
        has_gpus = _integers(each.has_gpus for each in accounts)[self._account]
        self._hours["main"] = np.where(has_gpus, gpus, cores)
        gpu_price, core_price = (
            np.array([price.on(host) for host in self._hosts])[self._host]
            for price in (prices.gpu, prices.core)
        )
        self._hours["cost"] = gpus * gpu_price + cores * core_price
        gpu_weight = np.where(gpu_price, gpu_price, core_price * _CORES_FOR_A_GPU)
        gpu_weight = gpu_weight if prices.are_set else np.ones_like(gpus)
        core_weight = np.where(core_price, core_price, gpu_weight / _CORES_FOR_A_GPU)
        self._hours["weight"] = gpus * gpu_weight + cores * core_weight

    def total(self) -> native.FleetRow:
        return self._rows(["total"], self._by_cause(np.zeros_like(self._cause), 1))[0]

    def rows(self, by: str, limit: int) -> list[native.FleetRow]:
        """Most wasteful first. If there are more than `limit`, the last adds up the rest."""
        names, group = self._grouped(by)
        sums = self._by_cause(group, len(names))
        wasted = {name: sums[name][:, WASTE].sum(axis=1) for name in ("cost", "main", "cores")}
        order = np.lexsort(
            (-sums["main"].sum(axis=1), -wasted["cores"], -wasted["main"], -wasted["cost"])
        )
        order = order[np.bincount(group, minlength=len(names))[order] > 0]
        kept, rest = (order, order[:0]) if len(order) <= limit else np.split(order, [limit - 1])
        rows = self._rows([names[i] for i in kept], {k: each[kept] for k, each in sums.items()})
        if len(rest):
            folded = {name: each[rest].sum(axis=0, keepdims=True) for name, each in sums.items()}
            rows += self._rows([f"({len(rest):,} more)"], folded)
        return rows

    def by_namespace(self, amounts: Sequence[str]) -> Iterator[tuple[str, str, Cause, float]]:
        """Each of these `AMOUNTS`, or "cost", by cause in each namespace that has any of it."""
        names, group = self._grouped("namespace")
        sums = self._by_cause(group, len(names))
        for amount in amounts:
            for name, of_name in zip(names, sums[amount], strict=True):
                for cause in Cause if of_name.any() else ():
                    yield amount, name, cause, float(of_name[cause])

    def largest_wastes(self, count: int, leaving_out: str) -> list[Waste]:
        """`leaving_out` is how the names end of the jobs that can no longer be mended."""
        hours, is_priced = self._hours, self._prices.are_set
        can_mend = _integers(not job.endswith(leaving_out) for job in self._jobs)
        weight = hours["weight"] * np.isin(self._cause, WASTE) * can_mend[self._job]
        pair = self._job * len(Cause) + self._cause
        sums = np.bincount(pair, weight)
        wastes = []
        for index in np.argsort(-sums, kind="stable")[:count]:
            if sums[index] <= _WORTH_MENDING * sums.max():
                break
            own = np.flatnonzero(pair == index)
            by_account = np.bincount(self._account[own], weight[own])
            mend = native.Mend(
                job=self._jobs[index // len(Cause)],
                cause=Cause(index % len(Cause)).label,
                wasted_gpu_hours=hours["gpus"][own].sum(),
                wasted_core_hours=hours["cores"][own].sum(),
                wasted_cost=hours["cost"][own].sum() if is_priced else None,
                runs=len(np.unique(self._account[own])),
            )
            wastes.append(Waste(mend, self._accounts[int(by_account.argmax())].key))
        return wastes

    def _grouped(self, by: str) -> tuple[list[str], _Indices]:
        """The groups' names, and the group of each entry."""
        if by == "namespace":
            names, of_job = _numbered(job.partition("/")[0] for job in self._jobs)
            return names, of_job[self._job]
        return {
            "job": (self._jobs, self._job),
            "host": ([host or "(unknown)" for host in self._hosts], self._host),
            "cause": ([cause.label for cause in Cause], self._cause),
        }[by]

    def _by_cause(self, group: _Indices, count: int) -> dict[str, _Floats]:
        """For each amount, a table with a row for each group and a column for each cause."""
        cell, shape = group * len(Cause) + self._cause, (count, len(Cause))
        return {
            name: np.bincount(cell, amounts, count * len(Cause)).astype(float).reshape(shape)
            for name, amounts in self._hours.items()
        }

    def _rows(self, names: Sequence[str], sums: dict[str, _Floats]) -> list[native.FleetRow]:
        columns = {
            f"{each.label}_hours": sums["main"][:, each] for each in (*WASTE, Cause.UNMEASURED)
        }
        amounts = {"hours": "main", "gpu_hours": "gpus", "core_hours": "cores"}
        priced = {"cost": "cost"} if self._prices.are_set else {}
        for field, amount in (amounts | priced).items():
            columns[field] = sums[amount].sum(axis=1)
            columns[f"wasted_{field}"] = sums[amount][:, WASTE].sum(axis=1)
        columns["used_gpu_hours"] = sums["used_gpus"].sum(axis=1)
        columns["used_core_hours"] = sums["used_cores"].sum(axis=1)
        table = np.column_stack(list(columns.values())).tolist()
        return [
            native.FleetRow(
                name=name,
                waste_shares={each.label: held[each] / sum(held) for each in WASTE if held[each]},
                **dict(zip(columns, row, strict=True)),
            )
            for name, row, held in zip(names, table, sums["weight"].tolist(), strict=True)
        ]


def _integers(values: Iterable[int]) -> _Indices:
    return np.fromiter(values, np.intp)


def _numbered(names: Iterable[str]) -> tuple[list[str], _Indices]:
    """The distinct names, and each name's place among them."""
    places: dict[str, int] = {}
    indices = _integers(places.setdefault(name, len(places)) for name in names)
    return list(places), indices
