"""The optimizer's running trials, from its events and from the pods that bear their names."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta

from trimtab_collector.jobs.heartbeat import is_busy
from trimtab_collector.jobs.ordering import microseconds
from trimtab_collector.jobs.validation import check_gpus, check_range
from trimtab_collector.usage.workloads import Part, Workload
from trimtab_core.errors import InvalidInputError
from trimtab_core.names import full_name
from trimtab_protos.trimtab.collector.v1 import GpuUse, Resources
from trimtab_protos.trimtab.optimizer.v1 import TrialContainer, TrialRequest, TrialUsage
from trimtab_runtime.events import Event
from trimtab_runtime.store import Document, Index, Store

# A trial that is not heard of for this long was paused or deleted, or its optimizer has died.
_HEARD_FOR = timedelta(seconds=45)
# Any event that is older than this is too old to bring its trial back.
_REMEMBERED = 10 * _HEARD_FOR


class Trials:
    def __init__(self, store: Store) -> None:
        expiring = Index([("heard_at", 1)], expire_seconds=_REMEMBERED.total_seconds())
        running = Index([("running", 1), ("heard_at", 1)], where={"running": True})
        self._trials = store.collection(
            "trials", indexes=[expiring, running, Index([("experiment", 1)])], journaled=False
        )
        self._pods = store.collection("trial_pods", indexes=[expiring], journaled=False)

    async def on_trial(self, event: Event) -> None:
        # The other events' data names its trial as a TrialUsage does.
        usage = event.data_as(TrialUsage)
        if event.type != "trial.usage":
            usage.running = event.type == "trial.started"
        _check(usage)
        at = microseconds(event.time)
        fields = {
            "experiment": usage.experiment,
            "number": usage.number,
            "running": usage.running,
            "data": bytes(usage),
            "heard_at": event.time,
            "at": at,
        }
        change = _with_activity(fields, usage.containers, event.time)
        if event.type == "trial.started":
            # The name may have been a deleted experiment's a moment ago.
            change = {"$set": {**fields, "started_at": event.time}}
        await self._trials.update({"_id": usage.name, "at": {"$lt": at}}, change, upsert=True)

    async def on_experiment_finished(self, event: Event) -> None:
        name, at = event.subject, microseconds(event.time)
        await self._trials.update_many(
            {"experiment": name, "at": {"$lt": at}}, {"$set": {"running": False, "at": at}}
        )

    async def note_pod(
        self, trial: str, uid: str, pod: TrialContainer, runtime_ids: list[str]
    ) -> None:
        now = datetime.now(UTC)
        fields = {"trial": trial, "heard_at": now, "data": bytes(pod), "runtime_ids": runtime_ids}
        await self._pods.update({"_id": uid}, _with_activity(fields, [pod], now), upsert=True)

    async def forget_pod(self, uid: str) -> None:
        await self._pods.delete({"_id": uid})

    async def running(self, now: datetime) -> list[Workload]:
        heard = {"heard_at": {"$gt": now - _HEARD_FOR}}
        trials = await self._trials.find({**heard, "running": True})
        parts: defaultdict[str, list[Part]] = defaultdict(list)
        for stored in await self._pods.find(heard) if trials else ():
            pod = TrialContainer.parse(stored["data"])
            parts[stored["trial"]].append(_part(stored["_id"], pod, stored))
        for stored in trials:
            for each in TrialUsage.parse(stored["data"]).containers:
                parts[stored["_id"]].append(_part(f"{stored['_id']}/{each.name}", each, stored))
        return [
            Workload(
                stored["_id"],
                stored["started_at"],
                parts[stored["_id"]],
                experiment=stored["experiment"],
                number=stored["number"],
            )
            for stored in trials
        ]


def _with_activity(fields: Document, containers: list[TrialContainer], time: datetime) -> Document:
    if any(is_busy(c.cpu_cores or 0, (gpu.busy for gpu in c.gpus)) for c in containers):
        fields = {**fields, "busy_at": time}
    return {"$set": fields, "$setOnInsert": {"started_at": time}}


def _part(container_id: str, container: TrialContainer, stored: Document) -> Part:
    asked = container.requested or TrialRequest()
    return Part(
        container_id,
        container.host,
        seen_at=None,
        busy_at=max(stored["started_at"], stored.get("busy_at") or stored["started_at"]),
        runtime_ids=stored.get("runtime_ids") or list(filter(None, [container.runtime_id])),
        requested=Resources(asked.cpu_cores, asked.memory_bytes, asked.gpus),
        cpu_cores=container.cpu_cores,
        memory_bytes=container.memory_bytes,
        gpus=[GpuUse(gpu.uuid, gpu.memory_bytes, gpu.busy) for gpu in container.gpus],
    )


def _check(usage: TrialUsage) -> None:
    usage.experiment = full_name(usage.experiment, "data.experiment")
    if not usage.name:
        raise InvalidInputError("data.name: must not be empty")
    for container in usage.containers:
        check_range(container.cpu_cores or 0, "data.containers.cpu_cores")
        check_range(container.memory_bytes or 0, "data.containers.memory_bytes")
        check_gpus(container.gpus, "data.containers.gpus")
