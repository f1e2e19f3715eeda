"""What each launcher and first rank said that it runs with, when it joined."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta

from trimtab_core.masking import Masker, mask_text
from trimtab_core.setup import check_setup
from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member, Run
from trimtab_runtime.store import Index, Store

_MOST_MEMBERS = 256
_MOST_VALUES = 4


class Setups:
    def __init__(self, store: Store, retention: timedelta) -> None:
        self._setups = store.collection(
            "setups",
            indexes=[
                Index([("job", 1), ("run_id", 1), ("joined_at", -1)]),
                Index([("joined_at", 1)], expire_seconds=retention.total_seconds()),
            ],
        )

    async def record(self, request: JoinRequest, member: Member) -> None:
        if not request.setup:
            return
        check_setup(request.setup, "setup")
        # Any program may call, and not each masks what it sends. Names may hold dots, so no keys.
        facts = [[name, _masked(name, value)] for name, value in request.setup.items()]
        fields = {"job": request.job, "run_id": request.run_id, "joined_at": datetime.now(UTC)}
        change = {"$set": {**fields, "facts": facts}}
        await self._setups.update({"_id": member.id}, change, upsert=True)

    async def of_members(self, run: Run, members: list[Member]) -> dict[str, str]:
        """Where the members differ, as in their CPUs, the value lists what each has."""
        ids = [each.id for each in members if each.owner or not each.rank][:_MOST_MEMBERS]
        values: defaultdict[str, set[str]] = defaultdict(set)
        query = {"_id": {"$in": ids}, "job": run.job, "run_id": run.id}
        async for stored in self._setups.scan(query):
            for name, value in stored["facts"]:
                values[name].add(value)
        return {name: "; ".join(sorted(each)[:_MOST_VALUES]) for name, each in values.items()}

    async def delete(self, job: str) -> None:
        await self._setups.delete({"job": job})


def _masked(name: str, value: str) -> str:
    """A package's version is no secret, even if the package is named for tokens or keys."""
    kind, _, variable = name.partition(" ")
    return Masker().named(variable, value) if kind == Fact.VARIABLE else mask_text(value)
