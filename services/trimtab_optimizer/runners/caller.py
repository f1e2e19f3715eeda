"""Runs trials at the caller: it posts an order for each run, and the caller claims and reports it.

Orders are kept in the store, so any replica can attend to the caller, and a run outlives the
service that ordered it.
"""

import asyncio
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from trimtab_core.errors import InvalidInputError
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Workload
from trimtab_optimizer.engine.context import patiently
from trimtab_optimizer.engine.runner import LeaseLostError, Observer, TrialFailedError, Usage
from trimtab_protos.trimtab.optimizer.v1 import RunOrder, RunOutcome
from trimtab_runtime.store import Index, Store
from trimtab_runtime.tasks import wait_for_signal

_POLL_SECONDS = 1.0
# Silence is counted in polls, so that an outage of the store is not held against the caller.
_SILENT_POLLS = 20


class CallerRunner:
    def __init__(self, store: Store) -> None:
        self._orders = store.collection("orders", indexes=[Index([("experiment_uid", 1)])])
        # By the id of its order, what wakes a run that this replica is waiting for.
        self._wakers: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    def check(self, workload: Workload) -> None:
        if workload.order is None:
            raise InvalidInputError("spec: only a command can be run at the caller")

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        outcome = await self._outcome_of(await patiently(self._post, workload), observer)
        observer.output("", outcome.output, from_main=True)
        if outcome.reason:
            raise TrialFailedError(outcome.reason, outcome.message)
        return Usage(
            outcome.seconds,
            outcome.cpu_seconds,
            outcome.memory_peak_bytes,
            metrics=outcome.metrics,
            observations=outcome.observations,
        )

    async def release(self, experiment_uid: str, trial: str) -> None:
        """The caller kills the run when it next calls and finds the order gone."""
        await self._orders.delete({"experiment_uid": experiment_uid, "trial": trial})

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        ours = {"experiment_uid": experiment_uid}
        await self._orders.delete({**ours, "trial": {"$nin": list(trials)}})
        held = await self._orders.find(ours, fields={"trial": 1, "run_number": 1})
        return {each["trial"]: each["run_number"] for each in held}

    async def forget(self, experiment_uid: str) -> None:
        await self._orders.delete({"experiment_uid": experiment_uid})

    async def claim(self, experiment_uid: str, caller_id: str) -> RunOrder | None:
        """The order that this caller holds or may take. It also counts as a heartbeat."""
        open_to_it = {"outcome": None, "caller": {"$in": ["", caller_id]}}
        stored = await self._orders.modify(
            {"experiment_uid": experiment_uid, **open_to_it},
            {"$set": {"caller": caller_id}, "$inc": {"heartbeats": 1}},
        )
        if stored and stored["heartbeats"] == 1:
            self._wake(stored["_id"])
        return RunOrder.parse(stored["order"]) if stored else None

    async def finish(self, order_id: str, caller_id: str, outcome: RunOutcome) -> None:
        held = {"_id": order_id, "caller": caller_id, "outcome": None}
        await self._orders.update(held, {"$set": {"outcome": bytes(outcome)}})
        self._wake(order_id)

    async def _post(self, workload: Workload) -> str:
        """Returns the order's id. An order that an earlier service posted for this run stands."""
        assert workload.order is not None
        trial = {"experiment_uid": workload.experiment_uid, "trial": workload.trial}
        run = {**trial, "run_number": workload.run_number}
        if stored := await self._orders.find_one(run, fields={"_id": 1}):
            return str(stored["_id"])
        await self._orders.delete(trial)
        order = replace(workload.order, id=secrets.token_hex(12))
        unclaimed = {"caller": "", "heartbeats": 0, "outcome": None}
        await self._orders.insert({"_id": order.id, "order": bytes(order), **run, **unclaimed})
        return order.id

    async def _outcome_of(self, order_id: str, observer: Observer) -> RunOutcome:
        waker = self._wakers[order_id] = asyncio.Event()
        heartbeats = silent_polls = 0
        while silent_polls < _SILENT_POLLS:
            stored = await patiently(self._orders.find_one, {"_id": order_id})
            if stored is None:
                raise LeaseLostError
            if stored["heartbeats"] and not heartbeats:
                observer.placed()
                await observer.running()
            if stored["outcome"] is not None:
                return RunOutcome.parse(stored["outcome"])
            silent_polls = silent_polls + 1 if stored["heartbeats"] == heartbeats else 0
            heartbeats = stored["heartbeats"]
            await wait_for_signal(waker, _POLL_SECONDS)
        raise TrialFailedError(Reason.CALLER_LOST, "the command that ran its trials has gone")

    def _wake(self, order_id: str) -> None:
        if waker := self._wakers.get(order_id):
            waker.set()
