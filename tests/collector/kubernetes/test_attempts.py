"""Runs and attempts of each kind, with the test making the objects as that kind's operator does."""

import uuid

import pytest

from tests.support.reports import linked
from tests.support.scripted_cluster import scripted_cluster, timestamp
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError
from trimtab_protos.trimtab.collector import v1 as api

JOB, JOBSET = "batch/v1 Job", "jobset.x-k8s.io/v1alpha2 JobSet"
TRAIN_JOB, PYTORCH_JOB = "trainer.kubeflow.org/v1alpha1 TrainJob", "kubeflow.org/v1 PyTorchJob"
RAY_JOB, RAY_CLUSTER = "ray.io/v1 RayJob", "ray.io/v1 RayCluster"


@pytest.fixture(scope="module")
def watched(stack, tmp_path_factory):
    config = tmp_path_factory.mktemp("cluster") / "config"
    variables = {"KUBECONFIG": str(config), "TRIMTAB_KUBERNETES": "true"}
    with (
        scripted_cluster(config) as cluster,
        stack.replica("metrics-collector", env=variables) as (_, address),
    ):
        yield cluster, address


@pytest.fixture
def team(watched, client):
    return Team(watched[0], client)


def condition(kind, **fields):
    return {
        "conditions": [
            {"type": kind, "status": "True", "lastTransitionTime": timestamp(), **fields}
        ]
    }


def of_jobset(role, restarts=0):
    prefix = "jobset.sigs.k8s.io"
    return {f"{prefix}/replicatedjob-name": role, f"{prefix}/restart-attempt": str(restarts)}


class Team:
    """A namespace, with one job whose name is `train`."""

    def __init__(self, cluster, client):
        self.cluster, self.client, self.namespace = cluster, client, f"t{uuid.uuid4().hex[:8]}"
        self.job = f"{self.namespace}/train"

    def make(self, kind, owner=None, **fields):
        name = f"train-{uuid.uuid4().hex[:5]}" if owner else "train"
        return self.cluster.make(kind, self.namespace, name, owner, **fields)

    def start_pod(self, owner, labels=None):
        spec = {"nodeName": "n", "containers": [{"name": "main", "command": ["first"]}]}
        status = self._status("Running", {"running": {}})
        return self.make(
            "v1 Pod", owner, metadata={"labels": labels or {}}, spec=spec, status=status
        )

    def end_pod(self, pod, code, **status):
        ended = {"terminated": {"exitCode": code, "finishedAt": timestamp()}}
        phase = "Failed" if code else "Succeeded"
        self.cluster.change(pod, status=self._status(phase, ended) | status)

    def delete_pod(self, pod, **status):
        pod["metadata"] |= {"deletionTimestamp": timestamp(30), "deletionGracePeriodSeconds": 30}
        self.cluster.change(pod)
        self.end_pod(pod, 143, **status)
        self.cluster.delete(pod)

    def run_when(self, state, attempt=1, pods=None):
        """The run, once it is in this state and its attempt has pods of these roles."""

        def reached():
            run = self.client.job(self.job).run
            members = self.client.members(run.id)
            roles = sorted(m.role for m in members if m.kind == "pod" and m.attempt == attempt)
            return (run.state, run.attempt) == (state, attempt) and pods in (None, roles) and run

        return wait_for(reached, ignoring=NotFoundError)

    def jobs(self):
        return [each.name for each in self.client.jobs() if each.name.startswith(self.namespace)]

    @staticmethod
    def _status(phase, state):
        containers = [{"name": "main", "restartCount": 0, "state": state}]
        return {"phase": phase, "startTime": timestamp(), "containerStatuses": containers}


async def join_from(stack, address, job, pod, rank):
    site = api.Site(pod_uid=pod["metadata"]["uid"])
    member = api.Member(id=str(uuid.uuid4()), rank=rank, owner=True, site=site)
    with linked(stack, api.ReportsStub, address=address) as reports:
        return await reports.join(api.JoinRequest(job=job, run_id=member.id, member=member))


async def test_a_train_job_is_one_run_with_its_jobs_roles_and_ranks(stack, watched, team):
    train = team.make(TRAIN_JOB, spec={"trainer": {"command": ["torchrun", "train.py"]}})
    jobset = team.make(JOBSET, train)
    fetch = team.start_pod(team.make(JOB, jobset), of_jobset("dataset-initializer"))
    team.end_pod(fetch, 0)
    nodes = team.make(JOB, jobset)
    pods = [team.start_pod(nodes, of_jobset("node")) for _ in range(2)]
    run = team.run_when("running", pods=["dataset-initializer", "node", "node"])
    assert (run.id, run.command) == (train["metadata"]["uid"], ["torchrun", "train.py"])
    for rank, pod in enumerate(pods):
        joined = await join_from(stack, watched[1], f"{team.namespace}/script", pod, rank)
        assert (joined.job, joined.run_id, joined.attempt) == (team.job, run.id, 1)
        team.end_pod(pod, 0)
    team.cluster.change(train, status=condition("Complete"))
    run = team.run_when("succeeded")
    assert (run.owner.kind, run.progress.ranks, team.jobs()) == ("TrainJob", 2, [team.job])


def test_a_job_sets_restart_is_the_next_attempt(team):
    jobset = team.make(JOBSET)
    first = team.make(JOB, jobset)
    crashed, peer = (team.start_pod(first, of_jobset("workers")) for _ in range(2))
    team.run_when("running", pods=["workers", "workers"])
    team.end_pod(crashed, 3)
    team.cluster.change(first, status=condition("Failed"))
    team.delete_pod(peer)
    team.cluster.delete(first)
    second = team.make(JOB, jobset)
    crashed, peer = (team.start_pod(second, of_jobset("workers", 1)) for _ in range(2))
    team.run_when("running", 2, ["workers", "workers"])
    team.end_pod(crashed, 4)
    team.delete_pod(peer)
    team.cluster.change(jobset, status=condition("Failed", reason="ReachedMaxRestarts"))
    assert team.run_when("failed", 2).failure.cause == "crash"
    (finding,) = team.client.diagnose(team.job).findings
    assert f"{crashed['metadata']['name']} exited with status 4" in finding.summary
    assert (len(team.client.runs(team.job)), team.jobs()) == (1, [team.job])


def test_a_ray_job_is_tried_again_and_ends_while_its_cluster_stays(team):
    def start_cluster():
        cluster = team.make(RAY_CLUSTER, ray)
        return [
            team.start_pod(cluster, {"ray.io/node-type": "head", "ray.io/group": "headgroup"}),
            team.start_pod(cluster, {"ray.io/node-type": "worker", "ray.io/group": "gpu"}),
            team.start_pod(team.make(JOB, ray)),
        ]

    team.start_pod(team.cluster.make(RAY_CLUSTER, team.namespace, "shared"))
    ray = team.make(RAY_JOB, spec={"entrypoint": "python train.py"})
    pods = start_cluster()
    team.run_when("running", pods=["gpu", "head", "submitter"])
    retrying = {"jobStatus": "FAILED", "jobDeploymentStatus": "Retrying", "failed": 1}
    team.cluster.change(ray, status=retrying)
    for pod in pods:
        team.delete_pod(pod)
    team.cluster.change(ray, status={"jobDeploymentStatus": "Running", "failed": 1})
    start_cluster()
    team.run_when("running", 2, ["gpu", "head", "submitter"])
    ended = {"jobStatus": "SUCCEEDED", "jobDeploymentStatus": "Complete", "failed": 1}
    team.cluster.change(ray, status=ended)
    assert team.run_when("succeeded", 2).command == ["python", "train.py"]
    assert team.jobs() == [team.job]


@pytest.mark.parametrize(
    ("kind", "suspended"),
    [
        (JOB, {"suspend": True}),
        (JOBSET, {"suspend": True}),
        (TRAIN_JOB, {"suspend": True}),
        (RAY_JOB, {"suspend": True}),
        (PYTORCH_JOB, {"runPolicy": {"suspend": True}}),
    ],
)
def test_a_suspended_job_neither_runs_nor_fails_and_resumes_as_its_next_attempt(
    team, kind, suspended
):
    job = team.make(kind, spec=suspended)
    for attempt in (1, 2):
        team.cluster.change(job, spec={})
        pod = team.start_pod(job, {"replica-type": "worker"})
        team.run_when("running", attempt, ["worker"])
        team.cluster.change(job, spec=suspended)
        team.delete_pod(pod)
        run = team.run_when("suspended", attempt)
        assert (run.failure, run.exit_code, run.ended_at is None) == (None, None, False)
    assert not team.client.diagnose(team.job).findings
    assert len(team.client.runs(team.job)) == 1


def test_a_job_that_was_resumed_may_end_without_another_pod(team):
    job = team.make(JOB)
    pod = team.start_pod(job)
    team.run_when("running", pods=[""])
    team.cluster.change(job, spec={"suspend": True})
    team.delete_pod(pod)
    team.run_when("suspended")
    team.cluster.change(job, spec={}, status=condition("Failed", reason="DeadlineExceeded"))
    assert team.run_when("failed").failure.cause == "timed_out"


@pytest.mark.parametrize(
    ("kind", "status", "cause"),
    [
        (JOB, condition("Failed", reason="DeadlineExceeded"), "timed_out"),
        (
            PYTORCH_JOB,
            condition("Failed", message="active longer than specified deadline"),
            "timed_out",
        ),
        (RAY_JOB, {"jobDeploymentStatus": "Failed", "reason": "DeadlineExceeded"}, "timed_out"),
        (RAY_JOB, {"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED"}, "cancelled"),
        (JOB, None, "cancelled"),
    ],
)
def test_a_deadline_and_a_deletion_are_no_crashes(team, kind, status, cause):
    job = team.make(kind)
    pod = team.start_pod(job, {"replica-type": "worker"})
    team.run_when("running", pods=["worker"])
    team.delete_pod(pod)
    team.cluster.change(job, "MODIFIED" if status else "DELETED", status=status)
    assert team.run_when("failed").failure.cause == cause


def test_a_deadline_of_a_job_sets_job_is_the_job_sets(team):
    jobset = team.make(JOBSET)
    job = team.make(JOB, jobset)
    pod = team.start_pod(job, of_jobset("workers"))
    team.run_when("running", pods=["workers"])
    team.cluster.change(job, status=condition("Failed", reason="DeadlineExceeded"))
    team.delete_pod(pod)
    wait_for(lambda: team.client.members(jobset["metadata"]["uid"])[-1].state == "failed")
    team.cluster.change(jobset, status=condition("Failed", reason="FailedJobs"))
    assert team.run_when("failed").failure.cause == "timed_out"


def test_a_preempted_pod_is_named_before_the_peers_that_it_took_with_it(team):
    job = team.make(PYTORCH_JOB)
    taken, peer = team.start_pod(job), team.start_pod(job)
    team.run_when("running", pods=["", ""])
    team.delete_pod(taken, **condition("DisruptionTarget", reason="PreemptionByScheduler"))
    team.end_pod(peer, 1)
    team.cluster.change(job, status=condition("Failed"))
    assert team.run_when("failed").failure.cause == "preempted"
