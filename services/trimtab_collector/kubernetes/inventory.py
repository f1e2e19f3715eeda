"""Every replica's copy of the cluster's jobs, pods and nodes, and which pod is whose."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from trimtab_collector.kubernetes import objects
from trimtab_core.errors import InvalidInputError
from trimtab_runtime.kubernetes import JOB, NODE, POD, Kind, Kubernetes, Mirror, Object, key_of

log = logging.getLogger(__name__)
_View = TypeVar("_View")

# It is watched only to find the RayJob above its pods. By itself it is a service, and no job.
_RAY_CLUSTER = Kind("ray.io/v1", "RayCluster", "rayclusters")
_JOB_KINDS = (
    JOB,
    Kind("kubeflow.org/v1", "PyTorchJob", "pytorchjobs"),
    # The MPI operator's, and the training operator's.
    Kind("kubeflow.org/v2beta1", "MPIJob", "mpijobs"),
    Kind("kubeflow.org/v1", "MPIJob", "mpijobs"),
    Kind("batch.volcano.sh/v1alpha1", "Job", "jobs"),
    Kind("elastic.iml.github.io/v1alpha1", "ElasticJob", "elasticjobs"),
    Kind("mindxdl.gitee.com/v1", "AscendJob", "ascendjobs"),
    # A TrainJob owns a JobSet, which owns Jobs.
    Kind("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs"),
    Kind("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets"),
    # A RayJob owns a RayCluster, and the Job that submits its work.
    Kind("ray.io/v1", "RayJob", "rayjobs"),
    _RAY_CLUSTER,
)
# An MPIJob's launcher is a Job, and DLRover's master pod may own its workers.
_PARENT_KINDS = {(kind.api_version.rpartition("/")[0], kind.name) for kind in (*_JOB_KINDS, POD)}
_MAX_ANCESTORS = 8
# A deleted object stays this long, so that whoever leads can record its end.
_KEEP_DELETED_SECONDS = 60.0


class Ownership(NamedTuple):
    """Whose a pod is: a job's, a trial's, or with neither, nobody's that we track."""

    controller: objects.Controller | None = None
    trial: str = ""
    # It has an owner that we watch for and have not seen, so the answer may yet change.
    is_pending: bool = False


class ObjectCache(Generic[_View]):
    """What `read` makes of some kinds' objects, by uid."""

    def __init__(self, read: Callable[[Object], _View], changed: asyncio.Event) -> None:
        self.views: dict[str, _View] = {}
        # When each deleted object was deleted.
        self.deleted: dict[str, float] = {}
        self._read = read
        self._changed = changed

    def mirror(self, kubernetes: Kubernetes, kind: Kind) -> Mirror:
        return Mirror(kubernetes, kind, self._on_change, trim=self._trim)

    def sweep(self) -> None:
        for uid, at in list(self.deleted.items()):
            if time.monotonic() - at > _KEEP_DELETED_SECONDS:
                del self.deleted[uid]
                self.views.pop(uid, None)

    def _trim(self, found: Object) -> Object:
        namespace, name = key_of(found)
        kept = {"metadata": {"namespace": namespace, "name": name, "uid": found["metadata"]["uid"]}}
        try:
            return {**kept, "view": self._read(found)}
        except (InvalidInputError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A custom resource may hold anything, and one must not hide the others.
            return {**kept, "problem": f"{found.get('kind')} {namespace}/{name}: {error}"}

    async def _on_change(self, old: Object | None, new: Object | None) -> None:
        if new is None:
            assert old is not None
            self.deleted[old["metadata"]["uid"]] = time.monotonic()
        elif "view" in new:
            self.views[new["metadata"]["uid"]] = new["view"]
            self.deleted.pop(new["metadata"]["uid"], None)
        else:
            log.warning("cannot read %s", new["problem"])
        self._changed.set()


class Inventory:
    def __init__(self, kubernetes: Kubernetes) -> None:
        self.changed = asyncio.Event()
        self.controllers = ObjectCache(objects.read_controller, self.changed)
        self.pods = ObjectCache(objects.read_pod, self.changed)
        self.nodes = ObjectCache(
            lambda node: (objects.read_node(node), objects.read_kubelet(node)), self.changed
        )
        self.mirrors = [
            self.pods.mirror(kubernetes, POD),
            self.nodes.mirror(kubernetes, NODE),
            *(self.controllers.mirror(kubernetes, kind) for kind in _JOB_KINDS),
        ]

    @property
    def is_synced(self) -> bool:
        """Whether the watches of the kinds that every cluster has are up to date."""
        return all(m.synced.is_set() for m in self.mirrors if m.kind in (POD, NODE, JOB))

    async def sweep(self) -> None:
        for cache in (self.controllers, self.pods, self.nodes):
            cache.sweep()

    def ancestry(self, pod: objects.Owned) -> list[objects.Owned]:
        """The pod, and then each owner that we know."""
        line = [pod]
        while len(line) < _MAX_ANCESTORS and (parent := line[-1].parent):
            found = self.controllers.views.get(parent.uid) or self.pods.views.get(parent.uid)
            if found is None:
                break
            line.append(found)
        return line

    def ownership(self, pod: objects.Owned) -> Ownership:
        line = self.ancestry(pod)
        if any(each.ignored for each in line):
            return Ownership()
        if trial := next((each.trial for each in line if each.trial), ""):
            return Ownership(trial=trial)
        top = line[-1]
        if top.parent and (top.parent.group, top.parent.kind) in _PARENT_KINDS:
            return Ownership(is_pending=True)
        if isinstance(top, objects.Controller) and top.reference.kind != _RAY_CLUSTER.name:
            return Ownership(top)
        return Ownership()
