"""Reading a cluster's objects and the kubelet's figures. tests/k8s has the real thing."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from trimtab.errors import InvalidInputError
from trimtab_collector.jobs.summary import outcome_of, usage_of
from trimtab_collector.kubernetes.inventory import Inventory, Ownership
from trimtab_collector.kubernetes.kubelet import PodMeter, PodReading, read_summary
from trimtab_collector.kubernetes.objects import read_controller, read_node, read_pod
from trimtab_protos.native import collector as native
from trimtab_protos.trimtab.collector import v1 as api

AT = "2030-01-01T00:00:00Z"


def controller(uid="j", kind="batch/v1 Job", *, spec=None, status=None, **metadata):
    api_version, name = kind.split()
    metadata = {"namespace": "ns", "name": uid, "uid": uid, "creationTimestamp": AT, **metadata}
    return read_controller(
        {
            "apiVersion": api_version,
            "kind": name,
            "metadata": metadata,
            "spec": spec,
            "status": status,
        }
    )


def pod(uid="p", *, spec=None, status=None, **metadata):
    spec = spec or {"containers": [{"name": "main"}]}
    metadata = {"name": uid, "uid": uid, **metadata}
    return read_pod({"metadata": metadata, "spec": spec, "status": status or {}})


def owned_by(uid, kind="batch/v1 Job"):
    api_version, name = kind.split()
    return {"ownerReferences": [{"apiVersion": api_version, "kind": name, "name": uid, "uid": uid}]}


@pytest.mark.parametrize(
    ("status", "state"),
    [
        (None, "running"),
        ({"conditions": [{"type": "Failed", "status": "False"}]}, "running"),
        ({"conditions": [{"type": "FailureTarget", "status": "True"}]}, "running"),
        ({"conditions": [{"type": "Complete", "status": "True"}]}, "succeeded"),
        ({"conditions": [{"type": "Failed", "status": "True"}]}, "failed"),
        ({"state": {"phase": "Restarting"}, "conditions": [{"status": "Pending"}]}, "running"),
        ({"state": {"phase": "Completed", "lastTransitionTime": AT}}, "succeeded"),
        ({"state": {"phase": "Aborted"}}, "suspended"),
        ({"phase": "Failed"}, "failed"),
    ],
)
def test_each_operator_says_in_its_own_way_that_a_job_has_ended(status, state):
    assert controller(status=status).status.state == state


def test_a_job_may_name_itself_within_its_namespace():
    spec = {"tasks": [{"containers": [{"env": [{"name": "TRIMTAB_JOB", "value": "theirs/env"}]}]}]}
    found = [
        controller(generateName="made-"),
        controller(**owned_by("nightly", "batch/v1 CronJob")),
        controller(spec=spec),
        controller(spec=spec, annotations={"trimtab/job": "noted"}),
    ]
    assert [each.job for each in found] == ["ns/made", "ns/nightly", "ns/env", "ns/noted"]


def test_a_pod_belongs_to_its_topmost_job_unless_it_is_a_trials_or_ignored():
    inventory, mpi = Inventory(None), "kubeflow.org/v2beta1 MPIJob"
    jobs = [
        controller("mpi", mpi),
        controller("launcher", **owned_by("mpi", mpi)),
        controller("early", **owned_by("unseen", mpi)),
        controller("tried", annotations={"trimtab/trial": "ns/t"}),
        controller("private", annotations={"trimtab/ignore": "true"}),
    ]
    inventory.controllers.views = {each.uid: each for each in jobs}
    inventory.pods.views = {"master": pod("master", **owned_by("mpi", mpi))}
    parents = [
        *map(owned_by, ("launcher", "early", "tried", "private")),
        owned_by("master", "v1 Pod"),
        owned_by("web", "apps/v1 ReplicaSet"),
    ]
    assert [inventory.ownership(pod(**parent)) for parent in parents] == [
        *(Ownership(jobs[0]), Ownership(is_pending=True), Ownership(trial="ns/t"), Ownership()),
        *(Ownership(jobs[0]), Ownership()),
    ]


def test_a_pods_request_its_role_and_a_kill_that_it_outlived():
    def container(name, **requests):
        return {"name": name, "resources": {"requests": requests, "limits": {"memory": "1Gi"}}}

    spec = {
        "initContainers": [
            container("fetch", cpu="8"),
            {**container("proxy", cpu="100m"), "restartPolicy": "Always"},
        ],
        "containers": [container("main", cpu="2", memory="1e9", **{"nvidia.com/gpu": "4"})],
    }
    restarted = {
        "name": "main",
        "containerID": "containerd://abc",
        "restartCount": 1,
        "state": {"running": {}},
        "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}},
    }
    status = {"phase": "Running", "startTime": AT, "containerStatuses": [restarted]}
    found = pod(spec=spec, status=status, annotations={"volcano.sh/task-spec": "PS"})
    assert (found.requested, found.role) == (api.Resources(2.1, 10**9, 4), "ps")
    assert (found.state, found.killed_at_bytes, found.runtime_ids) == ("running", 2**30, ["abc"])
    assert pod(status={"phase": "Pending", "startTime": AT}).started_at is None


def test_a_node_gives_its_internal_addresses_and_its_own_ports():
    def node(resource, **annotations):
        addresses = [{"type": "InternalIP", "address": "::1"}, {"type": "Hostname", "address": "n"}]
        status = {"addresses": addresses, "allocatable": {"cpu": "3500m", resource: "8"}}
        return read_node({"metadata": {"name": "n", "annotations": annotations}, "status": status})

    capacity = api.Capacity(3.5, 0, 8)
    own = node("nvidia.com/gpu", **{"trimtab/cadvisor-port": "4194"})
    assert own == api.Node("n", ["::1"], capacity=capacity, cadvisor_port=4194)
    assert node("amd.com/gpu") == api.Node("n", ["::1"], capacity=capacity, dcgm_port=0)
    with pytest.raises(InvalidInputError, match="trimtab/dcgm-port"):
        node("nvidia.com/gpu", **{"trimtab/dcgm-port": "high"})


def usage_in(meter):
    meter.fill(report := native.ReportRequest())
    return api.Usage.parse(report.usage.SerializeToString()) if report.HasField("usage") else None


def test_a_meter_passes_over_a_repeated_reading_and_a_new_leader_carries_on():
    assert (
        read_summary(json.dumps({"pods": [{"podRef": {"uid": "new"}, "cpu": {}}]}).encode()) == {}
    )
    meter = PodMeter()
    assert usage_in(meter) is None
    readings = [
        PodReading(100, 110, 20, 7),
        PodReading(100, 110, 20, 7),
        PodReading(100, 120, 30, 5),
    ]
    assert [meter.add(reading) for reading in readings] == [True, False, True]
    successor = PodMeter(usage_in(meter))
    assert successor.add(PodReading(100, 130, 35, 6))
    assert (successor.cpu_cores, usage_in(successor)) == (0.5, api.Usage(30, 35, 2, 2, 7))


def test_a_pod_that_was_replaced_neither_fails_its_job_nor_counts_as_a_second_worker():
    def member(kind, state, start, end, **fields):
        times = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=s) for s in (start, end)]
        return api.Member(kind=kind, state=state, joined_at=times[0], seen_at=times[1], **fields)

    used = {"owner": True, "usage": api.Usage(seconds=1)}
    members = [
        member("pod", "oom_killed", 0, 5, oom_killed=True, **used),
        member("pod", "succeeded", 5, 9, **used),
        member("", "succeeded", 6, 9, usage=api.Usage(gpu_memory_peak_bytes=3)),
    ]
    (usage,) = usage_of(members)
    assert (usage.count, usage.oom_killed, usage.gpu_memory_peak_bytes) == (1, True, 3)
    for decided, state in (("succeeded", "succeeded"), ("failed", "oom_killed")):
        assert (
            outcome_of([*members, member("controller", decided, 0, 9, owner=True)]).state == state
        )


def test_a_pod_that_the_cluster_took_away_was_preempted():
    mark = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    assert pod(status={"conditions": [mark]}).stop.notice == "PreemptionByScheduler"
    assert pod(status={"reason": "Evicted", "message": "low"}).stop.notice == "Evicted: low"
    assert pod(status={"phase": "Failed", "conditions": [mark | {"status": "False"}]}).stop is None
