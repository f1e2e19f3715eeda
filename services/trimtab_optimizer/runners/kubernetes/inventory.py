"""Records a run's objects before they are made, so that they can be removed after any crash."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from trimtab_core.errors import AccessDeniedError, InvalidInputError
from trimtab_experiments.workload import Workload
from trimtab_manifests.cpe import adaptors
from trimtab_optimizer.runners.kubernetes.objects import run_of
from trimtab_runtime.kubernetes import DEPLOYMENT, JOB, POD, Kind, Kubernetes, Object
from trimtab_runtime.store import Document, Index, Store

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5
# A pod on a node that has died never ends.
_MOST_REMOVAL_SECONDS = 90
_POLL_SECONDS = 0.5


class Inventory:
    """One placement for each trial lists its objects. `restore` undoes an experiment's tuning."""

    def __init__(
        self, store: Store, kubernetes: Kubernetes, restore: Callable[[str], Awaitable[None]]
    ) -> None:
        self._collection = store.collection("placements", indexes=[Index([("experiment_uid", 1)])])
        self._kubernetes = kubernetes
        self._restore = restore

    async def open(self, workload: Workload, kinds: Sequence[Kind]) -> str:
        """Record a run. Returns the mark for its objects, which is the same after a restart."""
        placement = {
            "_id": workload.trial,
            "experiment_uid": workload.experiment_uid,
            "number": workload.run_number,
            "run": secrets.token_hex(8),
            "adaptor": workload.adaptor,
            "objects": [
                {"kind": asdict(kind), "name": each["metadata"]["name"]}
                for kind, each in zip(kinds, workload.objects, strict=True)
            ],
        }
        # The first to write wins: a driver that has just lost its lease may be here too.
        while not await self._collection.insert(placement):
            if held := await self._collection.find_one({"_id": workload.trial}):
                if all(held[key] == placement[key] for key in ("experiment_uid", "number")):
                    return str(held["run"])
                await self._release(held)
        return str(placement["run"])

    async def keep_only(self, experiment_uid: str, trials: Collection[str]) -> Mapping[str, int]:
        held = await self._collection.find({"experiment_uid": experiment_uid})
        for placement in held:
            if placement["_id"] not in trials:
                await self._release(placement)
        kept = {each["_id"]: each["number"] for each in held if each["_id"] in trials}
        if not kept:
            await self._restore(experiment_uid)
        return kept

    async def release(self, experiment_uid: str, trial: str) -> None:
        if held := await self._collection.find_one({"_id": trial}):
            await self._release(held)
        await self._restore(experiment_uid)

    async def remove(self, kind: Kind, found: Object, adaptor: str, *, keep: bool = False) -> None:
        """Delete an object, or with `keep` only its pods, and wait until those have gone."""
        namespace, name, uid = (found["metadata"][key] for key in ("namespace", "name", "uid"))
        if not keep:
            # In the foreground, the object outlasts whatever could still make a pod for it.
            in_order = kind in (DEPLOYMENT, JOB)
            await self._kubernetes.delete(kind, namespace, name, uid=uid, foreground=in_order)
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOST_REMOVAL_SECONDS):
                while True:
                    left = None if keep else await self._kubernetes.get(kind, namespace, name)
                    is_gone = left is None or left["metadata"]["uid"] != uid
                    if not await self._end_pods(kind, found, adaptor) and is_gone:
                        return
                    await asyncio.sleep(_POLL_SECONDS)
        log.warning("%s %s/%s or a pod of it does not end; going on", kind.name, namespace, name)

    async def _release(self, placement: Document) -> None:
        await asyncio.gather(*(self._release_one(placement, each) for each in placement["objects"]))
        await self._collection.delete({"_id": placement["_id"], "run": placement["run"]})

    async def _release_one(self, placement: Document, entry: Document) -> None:
        kind, adaptor = Kind(**entry["kind"]), placement["adaptor"]
        try:
            found = await self._kubernetes.get(
                kind, placement["_id"].partition("/")[0], entry["name"]
            )
            if found and run_of(found) == placement["run"]:
                # As with CPE, a benchmark's job stays in sight once it has succeeded.
                outcome = adaptors.outcome_of(adaptor, found) if adaptor else None
                await self.remove(kind, found, adaptor, keep=bool(outcome and outcome.succeeded))
        except (AccessDeniedError, InvalidInputError) as error:
            log.warning("%s of trial %s is left as it is: %s", kind.name, placement["_id"], error)

    async def _end_pods(self, kind: Kind, found: Object, adaptor: str) -> bool:
        """Delete the object's pods, with a short grace period. False if it has none left."""
        namespace, labels = found["metadata"]["namespace"], pod_selector(kind, found)
        if not (labels or adaptor):
            return False
        pods = await self._kubernetes.find(POD, namespace, labels=labels)
        pods = [pod for pod in pods if labels or adaptors.is_pod_of(adaptor, found, pod)]
        for metadata in (pod["metadata"] for pod in pods):
            if metadata.get("deletionGracePeriodSeconds", _GRACE_SECONDS + 1) > _GRACE_SECONDS:
                await self._kubernetes.delete(
                    POD,
                    namespace,
                    metadata["name"],
                    uid=metadata["uid"],
                    grace_seconds=_GRACE_SECONDS,
                )
        return bool(pods)


def pod_selector(kind: Kind, found: Object) -> str:
    """Selects the pods of a Deployment or a Job. Empty for any other kind."""
    if kind == JOB:
        return f"job-name={found['metadata']['name']}"
    return f"deployment={found['metadata']['name']}" if kind == DEPLOYMENT else ""
