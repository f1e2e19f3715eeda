"""The nodes that a scheduler or a cluster has told us of."""

from datetime import UTC, datetime, timedelta

from trimtab_collector.attribution.discovery import check_node
from trimtab_collector.jobs.ordering import microseconds
from trimtab_core.names import check_identifier
from trimtab_protos.trimtab.collector.v1 import Node
from trimtab_runtime.store import Document, Index, Store

_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class Nodes:
    """Without a `time` a change is the latest. With one, a later change outranks it."""

    def __init__(self, store: Store, event_retention: timedelta) -> None:
        # A node that has gone is remembered for as long as an earlier event could still come.
        self._nodes = store.collection(
            "nodes",
            indexes=[Index([("gone_at", 1)], expire_seconds=2 * event_retention.total_seconds())],
        )

    async def add(self, node: Node, time: datetime | None = None, *, source: str = "") -> None:
        check_node(node)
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
