"""The nodes that a scheduler or a cluster has told us of, and the exporters on each."""

import ipaddress
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.ordering import microseconds
from trimtab_collector.jobs.validation import check_capacity, check_range
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import check_identifier, check_labels
from trimtab_protos.trimtab.collector.v1 import Node
from trimtab_runtime.store import Document, Index, Store

_HOST_NAME = re.compile(r"(?=.{1,253}$)\w([\w-]*\w)?(\.\w([\w-]*\w)?)*\.?", re.ASCII)
_MAX_ADDRESSES = 16
_MAX_KEEP_SECONDS = 366 * 86400
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class Nodes:
    """Without a `time` a change is the latest. With one, a later change outranks it."""

    def __init__(self, store: Store, event_retention: timedelta) -> None:
        # A node that has gone is remembered for as long as an earlier event could still come.
        forget = Index([("gone_at", 1)], expire_seconds=2 * event_retention.total_seconds())
        self._nodes = store.collection("nodes", indexes=[forget])

    async def add(self, node: Node, time: datetime | None = None, *, source: str = "") -> None:
        _check_node(node)
        kept = timedelta(seconds=node.keep_seconds)
        gone_at = (time or datetime.now(UTC)) + kept if kept else _NEVER
        fields = {"data": bytes(node), "gone_at": gone_at, "source": source}
        await self._write(node.id, fields, time, "$lt")

    async def remove(self, node: Node, time: datetime | None = None) -> None:
        gone = {"gone_at": datetime.now(UTC), "data": None}
        await self._write(check_identifier(node.id, "id"), gone, time, "$lte")

    async def present(self, *, source: str | None = None) -> list[Node]:
        query: Document = {"gone_at": {"$gt": datetime.now(UTC)}, "data": {"$ne": None}}
        if source is not None:
            query["source"] = source
        nodes = [Node.parse(stored["data"]) for stored in await self._nodes.find(query)]
        return sorted(nodes, key=lambda node: node.id)

    async def _write(self, key: str, fields: Document, time: datetime | None, wins: str) -> None:
        at = microseconds(time or datetime.now(UTC))
        query = {"_id": key, "at": {wins: at}} if time else {"_id": key}
        await self._nodes.update(query, {"$set": fields, "$max": {"at": at}}, upsert=True)


def _check_node(node: Node) -> None:
    check_identifier(node.id, "id")
    check_labels(node.pools, "pools")
    if len(node.addresses) > _MAX_ADDRESSES:
        raise InvalidInputError(f"addresses: send at most {_MAX_ADDRESSES}")
    for address in node.addresses:
        if not is_address(address):
            raise InvalidInputError(
                f"addresses: {address[:80]!r} must be a host name or an IP address, with no port"
            )
    check_capacity(node.capacity, "capacity")
    check_range(node.dcgm_port or 0, "dcgm_port", 65535)
    check_range(node.cadvisor_port or 0, "cadvisor_port", 65535)
    check_range(node.keep_seconds, "keep_seconds", _MAX_KEEP_SECONDS)


def is_address(text: str) -> bool:
    try:
        return "%" not in str(ipaddress.ip_address(text))
    except ValueError:
        return _HOST_NAME.fullmatch(text) is not None


def target_groups(nodes: Iterable[Node], dcgm_port: int, cadvisor_port: int) -> list[Document]:
    """An answer to Prometheus's HTTP service discovery. The ports are defaults, and 0 is none."""
    return [
        {
            "targets": _targets(node, dcgm_port, cadvisor_port),
            "labels": {"det_agent_id": node.id, "det_resource_pool": ",".join(node.pools)},
        }
        for node in nodes
    ]


def _targets(node: Node, dcgm: int, cadvisor: int) -> list[str]:
    if node.dcgm_port is not None:
        dcgm = node.dcgm_port
    elif not (node.capacity and node.capacity.gpus):
        dcgm = 0
    if node.cadvisor_port is not None:
        cadvisor = node.cadvisor_port
    hosts = [f"[{each}]" if ":" in each else each for each in dict.fromkeys(node.addresses)]
    return [f"{host}:{port}" for host in hosts for port in (dcgm, cadvisor) if port]
