"""Runs a workload as the Kubernetes objects that its manifest describes."""

import asyncio
import time
from collections.abc import Collection, Mapping
from contextlib import aclosing, suppress

from trimtab_core.errors import AlreadyExistsError, InvalidInputError, NotFoundError, TrimtabError
from trimtab_experiments.states import Reason
from trimtab_experiments.workload import Workload
from trimtab_manifests.reading.owners import controller_of, reference_to
from trimtab_optimizer.engine.context import patiently
from trimtab_optimizer.engine.runner import Observer, TrialFailedError, Usage
from trimtab_optimizer.runners.kubernetes.inventory import Inventory
from trimtab_optimizer.runners.kubernetes.objects import check_workload, objects_for, run_of
from trimtab_optimizer.runners.kubernetes.settings import ClusterSettings
from trimtab_optimizer.runners.kubernetes.watch import Watch
from trimtab_optimizer.submissions.kinds import is_live, kind_of
from trimtab_runtime.kubernetes import DEPLOYMENT, JOB, NAMESPACE, SERVICE, Kind, Kubernetes, Object

_BUILT_IN = {(kind.api_version, kind.name): kind for kind in (DEPLOYMENT, JOB, SERVICE)}
_RETRY_SECONDS = 1.0
# How long the leader may take to notice that a resource has gone.
_NOTICE_SECONDS = 120


class KubernetesRunner:
    def __init__(
        self, kubernetes: Kubernetes, inventory: Inventory, settings: ClusterSettings
    ) -> None:
        self._kubernetes = kubernetes
        self._inventory = inventory
        self._settings = settings
        # Tell Morphling's clients where to save their results.
        self._result_variables = {
            "DBNamespace": settings.results_namespace,
            "DBPort": str(settings.results_port),
        }
        self._watches: set[Watch] = set()

    def check(self, workload: Workload) -> None:
        check_workload(workload, self._settings.job_kinds)

    async def run(self, workload: Workload, observer: Observer) -> Usage:
        def has_company() -> bool:
            holders = (other.workload for other in self._watches - {watch} if other.holds_room)
            return any(other.experiment_uid == workload.experiment_uid for other in holders)

        self.check(workload)
        patience = self._settings.pending_seconds
        watch = Watch(self._kubernetes, workload, observer, patience, has_company)
        self._watches.add(watch)
        try:
            async with aclosing(watch):
                return await self._run(workload, observer, watch)
        except (TrialFailedError, TrimtabError) as error:
            if await patiently(self._is_being_deleted, dict(workload.owner)):
                # The configuration is not at fault, and later searches must not learn that it
                # was. The experiment is about to be stopped, which interrupts this wait.
                await asyncio.sleep(_NOTICE_SECONDS)
            if isinstance(error, TrialFailedError):
                raise
            raise TrialFailedError(Reason.START_ERROR, str(error)) from error
        finally:
            self._watches.remove(watch)

    async def release(self, experiment_uid: str, trial: str) -> None:
        await self._inventory.release(experiment_uid, trial)

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        return await self._inventory.keep_only(experiment_uid, trials)

    async def forget(self, experiment_uid: str) -> None:
        await self._inventory.keep_only(experiment_uid, ())

    async def _run(self, workload: Workload, observer: Observer, watch: Watch) -> Usage:
        kinds = [await patiently(self._kind_of, dict(each)) for each in workload.objects]
        run = await patiently(self._inventory.open, workload, kinds)
        owner = await patiently(self._owner, dict(workload.owner))
        *serving, job = objects_for(workload, owner, run, self._result_variables)
        started = await patiently(self._ours, kinds[-1], job, workload.adaptor)
        if serving:
            service, deployment = [
                await patiently(self._make, kind, each)
                for kind, each in zip(kinds, serving, strict=False)
            ]
            await watch.until_ready(service, deployment, adopted=started is not None)
        if started is None:
            await observer.running()
            started = await patiently(self._make, kinds[-1], job, workload.adaptor)
        else:
            observer.read_from("")
        return await watch.until_done(kinds[-1], started)

    async def _is_being_deleted(self, owner: Object) -> bool:
        """Whether the experiment's resource or its namespace is going, and the pods with it."""
        namespace = owner["metadata"]["namespace"]
        root = reference_to(owner) if "uid" in owner["metadata"] else controller_of(owner)
        resource = await self._kubernetes.get(kind_of(root), namespace, root["name"])
        if resource is None or resource["metadata"]["uid"] != root["uid"] or not is_live(resource):
            return True
        found = await self._kubernetes.get(NAMESPACE, "", namespace)
        return found is None or not is_live(found)

    async def _kind_of(self, wanted: Object) -> Kind:
        """Look an object's kind up, and wait a while in case its CRD is being installed."""
        key = wanted["apiVersion"], wanted["kind"]
        give_up = time.monotonic() + self._settings.pending_seconds
        while True:
            try:
                kind = _BUILT_IN.get(key) or await self._kubernetes.kind(*key)
            except NotFoundError:
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if not kind.namespaced:
                    raise InvalidInputError(f"{kind.name} has no namespace, so it cannot be a job")
                return kind

    async def _owner(self, wanted: Object) -> Object:
        metadata, kind = wanted["metadata"], kind_of(wanted)
        if "uid" in metadata:
            return wanted
        with suppress(AlreadyExistsError):
            return await self._kubernetes.create(kind, wanted)
        found = await self._kubernetes.get(kind, metadata["namespace"], metadata["name"])
        if found is None or controller_of(found).get("uid") != controller_of(wanted)["uid"]:
            raise AlreadyExistsError(f"there is another {kind.name} called {metadata['name']}")
        return found

    async def _make(self, kind: Kind, wanted: Object, adaptor: str = "") -> Object:
        found = await self._ours(kind, wanted, adaptor)
        return found or await self._kubernetes.create(kind, wanted)

    async def _ours(self, kind: Kind, wanted: Object, adaptor: str) -> Object | None:
        """This run's object of that name. One that is going, or an earlier run's, is removed."""
        metadata = wanted["metadata"]
        found = await self._kubernetes.get(kind, metadata["namespace"], metadata["name"])
        if found is None or (run_of(found) == run_of(wanted) and is_live(found)):
            return found
        if not run_of(found):
            raise AlreadyExistsError(
                f"there is another {kind.name} called {metadata['name']}; delete it"
            )
        await self._inventory.remove(kind, found, adaptor)
        return None
