"""Gives what clients submit a resource in the cluster, and reads the resources of others."""

import json
from collections.abc import Sequence
from contextlib import suppress

from trimtab_core.errors import AlreadyExistsError, NotFoundError, TrimtabError, WrongStateError
from trimtab_experiments.spec import spec_of
from trimtab_manifests.bundle import Bundle
from trimtab_manifests.cpe.status import benchmark_resource
from trimtab_manifests.morphling.status import experiment_resource
from trimtab_optimizer.submissions.kinds import OPERATOR_KIND, kind_of
from trimtab_protos.trimtab.optimizer.v1 import Experiment, Operator
from trimtab_runtime.kubernetes import Kubernetes, Object

# Marks a resource that a replica has made for a client, and is about to start itself.
SUBMITTED = "trimtab/submitted"
_NOT_THE_USERS = (SUBMITTED, "kubectl.kubernetes.io/last-applied-configuration")


class ClusterResources:
    """The cluster's copies of a client's manifests, which kubectl shows and which own pods."""

    def __init__(self, kubernetes: Kubernetes) -> None:
        self._kubernetes = kubernetes

    async def create(self, experiments: Sequence[Experiment]) -> None:
        """Create all the resources or none. Each experiment takes the uid of its resource."""
        for count, experiment in enumerate(experiments):
            try:
                await self._create(experiment)
            except TrimtabError:
                for made in experiments[:count]:
                    await self.delete(made)
                raise

    async def update(self, experiment: Experiment) -> None:
        await self._put(_manifest(experiment), only_uid=experiment.uid)

    async def delete(self, experiment: Experiment) -> None:
        if manifest := spec_of(experiment).manifest:
            namespace, name = experiment.name.split("/")
            kind = kind_of(json.loads(manifest))
            await self._kubernetes.delete(kind, namespace, name, uid=experiment.uid)

    async def put_operator(self, operator: Operator) -> None:
        await self._put(json.loads(operator.manifest))

    async def delete_operator(self, name: str) -> None:
        await self._kubernetes.delete(OPERATOR_KIND, *name.split("/"))

    async def _create(self, experiment: Experiment) -> None:
        document = _manifest(experiment)
        document["metadata"].setdefault("annotations", {})[SUBMITTED] = "true"
        try:
            made = await self._kubernetes.create(kind_of(document), document)
        except AlreadyExistsError:
            raise AlreadyExistsError(
                f"metadata.name: the cluster has a {experiment.kind} {experiment.name} that is "
                "not running here; see it with `kubectl describe`, and edit or delete it"
            ) from None
        except NotFoundError as error:
            raise NotFoundError(f"{error}; its namespace and its CRD must exist") from None
        experiment.uid = made["metadata"]["uid"]

    async def _put(self, document: Object, only_uid: str = "") -> None:
        kind, wanted = kind_of(document), document["metadata"]
        while True:
            found = await self._kubernetes.get(kind, wanted["namespace"], wanted["name"])
            if only_uid and (found is None or found["metadata"]["uid"] != only_uid):
                return
            with suppress(AlreadyExistsError, WrongStateError):
                if found is None:
                    await self._kubernetes.create(kind, document)
                    return
                for part in ("labels", "annotations"):
                    found["metadata"].setdefault(part, {}).update(wanted.get(part, {}))
                await self._kubernetes.replace(kind, {**found, "spec": document["spec"]})
                return


def bundle_of(resource: Object) -> Bundle:
    """Read a resource as the manifest that it was made from."""
    metadata = resource["metadata"]
    annotations = metadata.get("annotations", {})
    own = {
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "labels": metadata.get("labels"),
        "annotations": {k: v for k, v in annotations.items() if k not in _NOT_THE_USERS},
    }
    document = {key: resource.get(key) for key in ("apiVersion", "kind", "spec")}
    document["metadata"] = {key: value for key, value in own.items() if value}
    return Bundle.read(json.dumps([document]).encode())


def _manifest(experiment: Experiment) -> Object:
    document = (benchmark_resource if experiment.benchmark else experiment_resource)(experiment, ())
    del document["status"]
    for key in ("uid", "creationTimestamp"):
        document["metadata"].pop(key, None)
    return document
