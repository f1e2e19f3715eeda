"""Stored BenchmarkOperators, masked. An install reads their secrets from the resource."""

from trimtab_core.errors import NotFoundError
from trimtab_optimizer.secrets.marks import masked_operator
from trimtab_protos.trimtab.optimizer.v1 import Operator
from trimtab_runtime.store import Document, Store


class OperatorRecords:
    def __init__(self, store: Store) -> None:
        self._collection = store.collection("operators", migrations=[_mask])

    async def put(self, operator: Operator) -> None:
        change = {"$set": {"data": bytes(masked_operator(operator))}}
        await self._collection.update({"_id": operator.name}, change, upsert=True)

    async def find(self, name: str) -> Operator | None:
        stored = await self._collection.find_one({"_id": name})
        return Operator.parse(stored["data"]) if stored else None

    async def get(self, name: str) -> Operator:
        if operator := await self.find(name):
            return operator
        raise NotFoundError(
            f"no such BenchmarkOperator: {name}; `trimtab get benchmarkoperators` lists them"
        )

    async def page(self, after: str, limit: int, within: Document) -> list[Operator]:
        found = await self._collection.find(
            {"_id": {"$gt": after}, **within}, sort=[("_id", 1)], limit=limit
        )
        return [Operator.parse(stored["data"]) for stored in found]

    async def names(self) -> list[str]:
        return [stored["_id"] for stored in await self._collection.find({}, fields={"_id": 1})]

    async def delete(self, name: str) -> None:
        await self._collection.delete({"_id": name})


def _mask(stored: Document) -> Document:
    """Format 1 stored operators unmasked."""
    return stored | {"data": bytes(masked_operator(Operator.parse(stored["data"])))}
