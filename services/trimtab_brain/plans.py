"""The record of plans: each change of resources that a run was given, with its reasons."""

from collections.abc import Sequence
from datetime import timedelta

from trimtab_protos.trimtab.brain.v1 import Plan
from trimtab_runtime.events import Event
from trimtab_runtime.store import Index, Store


class Plans:
    def __init__(self, store: Store, retention: timedelta) -> None:
        self._plans = store.collection(
            "plans",
            indexes=[
                Index([("run_id", 1), ("issued_at", -1)]),
                Index([("issued_at", 1)], expire_seconds=retention.total_seconds()),
            ],
            has_outbox=True,
        )

    async def issue(self, plan: Plan) -> Plan:
        """Record and publish a plan. If its id is taken, the earlier plan is returned instead."""
        stored = {
            "_id": plan.id,
            "run_id": plan.run_id,
            "issued_at": plan.issued_at,
            "plan": bytes(plan),
        }
        if await self._plans.insert(stored, events=[Event.new("plan.issued", plan.job, plan)]):
            return plan
        earlier = await self._plans.find_one({"_id": plan.id})
        return Plan.parse(earlier["plan"]) if earlier else plan

    async def latest(self, run_id: str, limit: int) -> list[Plan]:
        page = await self._plans.find({"run_id": run_id}, sort=[("issued_at", -1)], limit=limit)
        return [Plan.parse(stored["plan"]) for stored in page]

    async def delete(self, run_ids: Sequence[str]) -> None:
        await self._plans.delete({"run_id": {"$in": list(run_ids)}})
