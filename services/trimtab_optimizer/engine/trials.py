"""Stored trials, and the results that their clients save."""

from collections.abc import Callable, Sequence

from trimtab_core.errors import NotFoundError, WrongStateError
from trimtab_optimizer.engine.records import Lease
from trimtab_optimizer.engine.runner import LeaseLostError
from trimtab_protos.trimtab.optimizer.v1 import Trial
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Store

Pairs = Sequence[tuple[str, str]]


class TrialRecords:
    def __init__(self, store: Store) -> None:
        self._collection = store.collection(
            "trials", indexes=[Index([("experiment_uid", 1), ("number", 1)])], has_outbox=True
        )

    async def save(
        self, lease: Lease, trial: Trial, *, accepting: bool = False, events: Sequence[Event] = ()
    ) -> None:
        """Store a trial. With `accepting` a run begins, whose client may then save a result."""
        fields = {"number": trial.number, "epoch": lease.epoch, "data": bytes(trial)}
        fields |= {"accepting": True, "saved": []} if accepting else {"accepting": False}
        ours = _under(lease, trial.name)
        if not await self._collection.update(ours, {"$set": fields}, upsert=True, events=events):
            raise LeaseLostError

    async def announce(self, lease: Lease, name: str, event: Event) -> None:
        """Publish an event that changes nothing, unless the lease has gone."""
        await self._collection.update(_under(lease, name), {}, events=[event])

    async def take_over(self, lease: Lease) -> list[Trial]:
        """Shut out whoever held the lease before, and return the trials.

        Results are still accepted, since a client may have outlived that holder.
        """
        await self._collection.update_many(
            {"experiment_uid": lease.uid, "epoch": {"$lt": lease.epoch}},
            {"$set": {"epoch": lease.epoch}},
        )
        return await self.of(lease.uid)

    async def of(self, experiment_uid: str, *, after: int = 0, limit: int = 0) -> list[Trial]:
        numbers = {"$gt": after, "$lte": after + limit} if limit else {"$gt": after}
        query = {"experiment_uid": experiment_uid, "number": numbers}
        # A batch at a time, so that decoding a long experiment does not hold up the service.
        found = self._collection.scan(query, fields={"data": 1}, sort=[("number", 1)])
        return [Trial.parse(stored["data"]) async for stored in found]

    async def find(self, name: str) -> Trial | None:
        stored = await self._collection.find_one({"_id": name}, fields={"data": 1})
        return Trial.parse(stored["data"]) if stored else None

    async def get(self, name: str) -> Trial:
        if trial := await self.find(name):
            return trial
        raise NotFoundError(f"no such trial: {name}; `trimtab get trials` lists them")

    async def revise(self, name: str, mutate: Callable[[Trial], Sequence[Event]]) -> None:
        """Change a trial of an experiment that has ended, for which nobody holds a lease."""
        if stored := await self._collection.find_one({"_id": name}, fields={"data": 1}):
            events = mutate(trial := Trial.parse(stored["data"]))
            change = {"$set": {"data": bytes(trial)}}
            if await self._collection.modify(stored, change, events=events):
                return
        raise WrongStateError(f"trial {name} has just changed; try again")

    async def save_result(self, name: str, pairs: Pairs) -> None:
        change = {"$set": {"saved": [list(pair) for pair in pairs]}}
        if not await self._collection.modify({"_id": name, "accepting": True}, change):
            trial = await self.get(name)
            raise WrongStateError(
                f"trial {name} is {trial.state}, and a result is taken only while it runs"
            )

    async def saved_result(self, name: str) -> Pairs:
        stored = await self._collection.find_one({"_id": name}, fields={"saved": 1})
        return [(key, value) for key, value in (stored or {}).get("saved", ())]

    async def replace(self, experiment_uid: str, former: str, trial: Trial) -> None:
        """Store a trial in place of the one called `former`, while nothing else writes to it."""
        old, data = {"_id": former, "experiment_uid": experiment_uid}, {"data": bytes(trial)}
        if trial.name == former:
            await self._collection.update(old, {"$set": data})
        elif stored := await self._collection.find_one(old, fields={"outbox": 0}):
            await self._collection.insert({**stored, **data, "_id": trial.name})
            await self._collection.delete(old)

    async def delete(self, experiment_uid: str) -> None:
        await self._collection.delete({"experiment_uid": experiment_uid})


def _under(lease: Lease, name: str) -> Document:
    """Matches the trial unless a later lease has taken it over."""
    return {"_id": name, "experiment_uid": lease.uid, "epoch": {"$lte": lease.epoch}}
