"""Patches for each kind. tests/k8s applies some of them to a real API server."""

import copy

import jsonpath
import pytest

from trimtab.errors import InvalidInputError, WrongStateError
from trimtab_cli.patches import patch_for
from trimtab_collector.kubernetes.objects import read_controller
from trimtab_protos.trimtab.brain.v1 import Advice, RoleAdvice

ASKED = {"requests": {"cpu": 1}, "limits": {"cpu": 2, "memory": "9Gi", "nvidia.com/gpu": 8}}
ADVISED = {
    "requests": {"cpu": "2000m", "memory": "512Mi"},
    "limits": {"cpu": 2, "memory": "512Mi", "nvidia.com/gpu": 8},
}


def template(resources=ASKED):
    trainer = {"name": "train", "resources": copy.deepcopy(resources)}
    return {"template": {"spec": {"containers": [{"name": "proxy"}, trainer]}}}


SPECS = {
    "kubeflow.org/v2beta1 MPIJob": lambda resources: {
        "mpiReplicaSpecs": {"Launcher": template(), "Node": template(resources)}
    },
    "jobset.x-k8s.io/v1alpha2 JobSet": lambda resources: {
        "replicatedJobs": [
            {"name": name, "groupName": "default", "template": {"spec": template(asked)}}
            for name, asked in (("fetch", ASKED), ("node", resources))
        ]
    },
    "ray.io/v1 RayJob": lambda resources: {
        "rayClusterSpec": {
            "headGroupSpec": template(),
            "workerGroupSpecs": [{"groupName": "node", **template(resources)}],
        }
    },
    "batch.volcano.sh/v1alpha1 Job": lambda resources: {
        "tasks": [{"name": "node", **template(resources)}]
    },
    "trainer.kubeflow.org/v1alpha1 TrainJob": lambda resources: {
        "trainer": {"resourcesPerNode": copy.deepcopy(resources)}
    },
}


def owner_of(kind, spec):
    api_version, name = kind.split()
    metadata = {"namespace": "a", "name": "b", "uid": "c", "creationTimestamp": "2030-01-01"}
    found = {"apiVersion": api_version, "kind": name, "metadata": metadata, "spec": spec}
    return read_controller(found).reference


def advice(*roles):
    return Advice("a/b", roles=[RoleAdvice(r, memory_bytes=2**29, cpu_cores=2.5) for r in roles])


@pytest.mark.parametrize("kind", SPECS)
def test_a_patch_changes_one_roles_container_and_stays_within_its_cpu_limit(kind):
    spec = SPECS[kind](ASKED)
    patch = patch_for(advice("node", "submitter"), owner_of(kind, spec), None, None)
    assert jsonpath.patch.apply(patch.content, {"spec": spec}) == {"spec": SPECS[kind](ADVISED)}
    notes = "\n".join(patch.notes)
    assert "CPU limit of 2" in notes
    assert "the role submitter is left as it is" in notes
    assert "--type=json" in patch.notes[-1]


def test_a_patch_fails_on_an_object_whose_lists_have_moved():
    spec = SPECS[kind := "jobset.x-k8s.io/v1alpha2 JobSet"](ASKED)
    patch = patch_for(advice("node"), owner_of(kind, spec), None, None)
    spec["replicatedJobs"].reverse()
    with pytest.raises(jsonpath.JSONPatchTestFailure):
        jsonpath.patch.apply(patch.content, {"spec": spec})


def test_what_cannot_be_patched_is_refused_with_the_cure():
    by_runtime = owner_of("trainer.kubeflow.org/v1alpha1 TrainJob", {"trainer": {"numNodes": 2}})
    with pytest.raises(WrongStateError, match="TrainingRuntime"):
        patch_for(advice("node"), by_runtime, None, None)
    with pytest.raises(InvalidInputError, match=r"--container.*train, proxy"):
        patch_for(advice(""), owner_of("batch/v1 Job", template()), None, "main")
