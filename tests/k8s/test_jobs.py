"""Jobs that the collector finds in the cluster, and their usage from the kubelet."""

import json
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.attribution import DISCOVERY, STATE, read_mappings, read_targets
from tests.support.deployed import IMAGE
from trimtab.errors import NotFoundError, UnavailableError

NOT_YET = (NotFoundError, UnavailableError)
MIB = 2**20
SUCCEEDED = {"conditions": [{"type": "Succeeded", "status": "True"}]}
TRAINER = Path(__file__).parents[1] / "support/trainer.py"
HOLD = f"""
import os, time
held = b"x" * {48 * MIB}
while not os.path.exists("/tmp/done"):
    time.sleep(0.2)
"""
_FETCH = """
import sys
from urllib.request import Request, urlopen
print(urlopen(Request(sys.argv[1], headers={"Authorization": "Bearer " + input()})).read().decode())
"""


def pod_spec(*command, memory="200Mi", **fields):
    resources = {"requests": {"cpu": "10m"}, "limits": {"memory": memory}}
    container = {"name": "main", "image": IMAGE, "command": [*command], "resources": resources}
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [{**container, **fields}],
    }


def job(name, pod, **annotations):
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"backoffLimit": 0, "template": {"spec": pod}},
    }


@pytest.fixture
def fetch(system, stack):
    def from_any_replica(path):
        command = ("python", "-c", _FETCH, f"http://127.0.0.1:8901{path}")
        pod = "deployment/metrics-collector"
        return system("exec", "-i", pod, "--", *command, stdin=stack.token("reader"))

    return from_any_replica


@pytest.fixture
def ended(kubectl, client):
    def run_of(name):
        def over():
            run = client.job(f"{kubectl.namespace}/{name}").run
            return run if run.state != "running" else None

        return kubectl.wait_for(over, ignoring=NOT_YET)

    return run_of


def test_a_plain_job_is_attributed_and_advised_across_a_change_of_leader(
    system, stack, client, kubectl, fetch, ended
):
    name = f"{kubectl.namespace}/plain"
    kubectl.apply(job("plain", pod_spec("python", "-c", HOLD), **{"trimtab/labels": "vision"}))

    def live():
        return next((j for j in client.use().jobs if j.name == name and j.memory_bytes), None)

    kubectl.wait_for(lambda: (found := live()) and found.memory_bytes > 48 * MIB, ignoring=NOT_YET)
    (pod,), uid = kubectl.find("pods"), kubectl.get("job", "plain")["metadata"]["uid"]
    container, node = pod["metadata"]["uid"], pod["spec"]["nodeName"]
    runtime_id = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    state = fetch(STATE)
    assert read_mappings(state, container) == [
        ("CA", f"{uid}.1", container),
        ("CR", container, runtime_id),
    ]
    assert read_mappings(state, name) == [
        ("AT", f"{uid}.1", name, name, uid),
        ("EL", name, "vision"),
        ("JE", name, name),
    ]
    # What the shipped configuration joins on.
    assert runtime_id in kubectl("get", f"--raw=/api/v1/nodes/{quote(node)}/proxy/metrics/cadvisor")
    address = pod["status"]["hostIP"]
    assert read_targets(fetch(DISCOVERY))[node] == ([f"{address}:8080"], "")
    (there,) = [each for each in client.use().nodes if name in each.jobs]
    assert (there.name, there.capacity.cpu_cores > 0) == (node, True)

    def measured_seconds():
        return client.job(name).run.usage[0].seconds

    system("delete", "pod", system.leader_of("metrics-collector", "cluster"))
    before = kubectl.wait_for(measured_seconds, ignoring=NOT_YET)
    kubectl.wait_for(lambda: measured_seconds() > before, ignoring=NOT_YET)
    kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/done")
    run = ended("plain")
    assert (run.id, run.state, run.attempt, run.owner.kind) == (uid, "succeeded", 1, "Job")
    (usage,) = run.usage
    assert (usage.count, usage.requested.memory_bytes) == (1, 200 * MIB)
    advice = stack.json("advise", name)
    assert 48 * MIB < usage.memory_peak_bytes <= advice["memory_bytes"]
    assert advice["cpu_cores"] > 0
    system.wait_until_ready()
    kubectl.wait_for(lambda: container not in (found := fetch(STATE)) and name not in found)


def test_a_kill_for_memory_is_seen_and_raises_the_advice(client, kubectl, ended):
    kubectl.apply(job("greedy", pod_spec("python", "-c", f"b'x' * {400 * MIB}", memory="32Mi")))
    run = ended("greedy")
    assert (run.state, run.exit_code, run.usage[0].oom_killed) == ("oom_killed", 137, True)
    assert client.advise(run.job).memory_bytes > 32 * MIB


def test_the_runs_of_a_cron_job_are_one_job_and_an_ignored_job_is_none(client, kubectl):
    template = {"spec": job("", pod_spec("true"))["spec"]}
    kubectl.apply(
        job("private", pod_spec("true"), **{"trimtab/ignore": "true"}),
        {
            "apiVersion": "batch/v1",
            "kind": "CronJob",
            "metadata": {"name": "nightly"},
            "spec": {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": template},
        },
    )
    kubectl("wait", "job/private", "--for=condition=Complete", "--timeout=180s")
    for run in ("monday", "tuesday"):
        kubectl("create", "job", run, "--from=cronjob/nightly")
    name = f"{kubectl.namespace}/nightly"
    kubectl.wait_for(
        lambda: [run.state for run in client.runs(name)] == ["succeeded"] * 2, ignoring=NOT_YET
    )
    assert {run.owner.name for run in client.runs(name)} == {"monday", "tuesday"}
    assert [each.name for each in client.jobs() if kubectl.namespace in each.name] == [name]


class Operated:
    """A custom resource, for which the test plays the operator."""

    def __init__(self, kubectl, api_version, kind, name, owner=None, **fields):
        self._kubectl, self._kind = kubectl, {"apiVersion": api_version, "kind": kind}
        self._words = f"{kind.lower()}s.{api_version.partition('/')[0]}", name
        metadata = {"name": name, **(owner.as_owner() if owner else {})}
        kubectl.apply({**self._kind, "metadata": metadata, **fields})
        self.name, self.uid = name, kubectl.get(*self._words)["metadata"]["uid"]

    def as_owner(self):
        return {"ownerReferences": [{**self._kind, "name": self.name, "uid": self.uid}]}

    def pod(self, role, spec):
        metadata = {
            "name": f"{self.name}-{role}-0",
            "labels": {"training.kubeflow.org/replica-type": role},
            **self.as_owner(),
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def set_status(self, status):
        change = json.dumps({"status": status})
        self._kubectl("patch", *self._words, "--type=merge", f"--patch={change}")


def test_each_operators_kind_is_a_job(kubectl, stand_ins, ended):
    failed = {"conditions": [{"type": "Failed", "status": "True"}]}
    kinds = {
        "mpi": (("kubeflow.org/v2beta1", "MPIJob"), SUCCEEDED, "succeeded"),
        "volcano": (("batch.volcano.sh/v1alpha1", "Job"), {"state": {"phase": "Failed"}}, "failed"),
        "elastic": (
            ("elastic.iml.github.io/v1alpha1", "ElasticJob"),
            {"phase": "Succeeded"},
            "succeeded",
        ),
        "ascend": (("mindxdl.gitee.com/v1", "AscendJob"), failed, "failed"),
    }
    stand_ins(*(kind for kind, _, _ in kinds.values()))
    for name, (kind, status, _) in kinds.items():
        operated = Operated(kubectl, *kind, name)
        kubectl.apply(operated.pod("worker", pod_spec("true")))
        operated.set_status(status)
    for name, (kind, _, state) in kinds.items():
        run = ended(name)
        assert ((run.owner.api_version, run.owner.kind), run.state) == (kind, state)


def test_a_job_and_the_sdk_in_its_pod_are_one_run(stack, client, kubectl, stand_ins, ended):
    stand_ins(kind := ("kubeflow.org/v1", "PyTorchJob"))
    gpt = Operated(kubectl, *kind, "gpt")
    variables = {"TRIMTAB_HOST": "trimtab.trimtab-system", "TRIMTAB_TOKEN": stack.token("trainer")}
    trainer = pod_spec(
        *("python", "-c", TRAINER.read_text().replace("= 0.01", "= 0.2")),
        stdin=True,
        env=[{"name": name, "value": value} for name, value in variables.items()],
    )
    kubectl.apply(gpt.pod("master", trainer), gpt.pod("worker", pod_spec("false")))
    name = f"{kubectl.namespace}/gpt"

    def measured():
        (live,) = [each for each in client.use().jobs if each.name == name] or [None]
        return live if live and live.steps and live.memory_bytes else None

    live = kubectl.wait_for(measured, ignoring=NOT_YET)
    assert (live.run_id, live.ranks, live.requested.memory_bytes) == (gpt.uid, 1, 200 * MIB)
    assert sorted((m.kind, m.role, m.owner, m.state) for m in client.members(gpt.uid)) == [
        ("", "master", False, "running"),
        ("controller", "controller", True, "running"),
        ("pod", "master", True, "running"),
        ("pod", "worker", True, "failed"),
    ]
    gpt.set_status(SUCCEEDED)
    run = ended("gpt")
    assert (run.state, run.owner.kind) == ("succeeded", "PyTorchJob")
    assert [(usage.role, usage.count) for usage in run.usage] == [("master", 1)]


def test_the_jobs_and_clusters_beneath_a_train_job_or_a_ray_job_are_part_of_it(
    client, kubectl, stand_ins, ended
):
    kinds = [
        ("trainer.kubeflow.org/v1alpha1", "TrainJob"),
        ("jobset.x-k8s.io/v1alpha2", "JobSet"),
        ("ray.io/v1", "RayJob"),
        ("ray.io/v1", "RayCluster"),
    ]
    stand_ins(*kinds)
    train, ray = Operated(kubectl, *kinds[0], "train"), Operated(kubectl, *kinds[2], "ray")
    nodes = job("train-node-0", pod_spec("true"))
    nodes["metadata"] |= Operated(kubectl, *kinds[1], "train", train).as_owner()
    kubectl.apply(nodes, Operated(kubectl, *kinds[3], "rc", ray).pod("head", pod_spec("true")))
    train.set_status({"conditions": [{"type": "Complete", "status": "True"}]})
    ray.set_status({"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "failed": 1})
    assert (ended("train").state, ended("ray").state) == ("succeeded", "failed")
    assert len([each for each in client.jobs() if kubectl.namespace in each.name]) == 2


def test_a_suspension_a_deadline_and_an_eviction_are_told_as_such(client, kubectl, ended):
    def is_running(name, attempt=1):
        run = client.job(f"{kubectl.namespace}/{name}").run
        return (run.state, run.attempt) == ("running", attempt)

    def set_spec(name, **fields):
        kubectl("patch", "job", name, f"--patch={json.dumps({'spec': fields})}")

    names = ("queued", "late", "evicted")
    kubectl.apply(*(job(name, pod_spec("sleep", "600")) for name in names))
    kubectl.wait_for(lambda: all(map(is_running, names)), ignoring=NOT_YET)
    set_spec("queued", suspend=True)
    set_spec("late", activeDeadlineSeconds=1)
    name = kubectl.find("pods", "job-name=evicted")[0]["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{name}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))
    assert [(run.state, run.failure and run.failure.cause) for run in map(ended, names)] == [
        ("suspended", None),
        ("failed", "timed_out"),
        ("failed", "preempted"),
    ]
    set_spec("queued", suspend=False)
    kubectl.wait_for(lambda: is_running("queued", attempt=2))
    kubectl("delete", "job", "queued")
    assert ended("queued").failure.cause == "cancelled"


def test_kubectl_takes_the_patch_and_changes_only_what_is_advised(
    stack, client, kubectl, stand_ins, ended
):
    stand_ins(kind := ("kubeflow.org/v1", "PyTorchJob"))
    running = pod_spec("python", "-c", HOLD)
    limits = {"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "1"}
    proxy = {"name": "proxy", "image": IMAGE, "resources": {"limits": {"memory": "64Mi"}}}
    trainer = {"name": "pytorch", "image": IMAGE, "args": ["x"]}
    templates = [
        {"spec": {"restartPolicy": "Never", "containers": [proxy, trainer | resources]}}
        for resources in ({"resources": {"limits": limits}}, {})
    ]
    replicas = {"Master": {"template": templates[0]}, "Worker": {"template": templates[1]}}
    gpt = Operated(kubectl, *kind, "gpt", spec={"pytorchReplicaSpecs": replicas})
    schedule = {"schedule": "0 0 1 1 *", "suspend": True}
    cron_job = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}}
    cron_job["spec"] = {**schedule, "jobTemplate": {"spec": {"template": {"spec": running}}}}
    kubectl.apply(gpt.pod("master", running), gpt.pod("worker", running), cron_job)
    kubectl("create", "job", "monday", "--from=cronjob/nightly")

    def is_measured(name, roles):
        return len(client.job(f"{kubectl.namespace}/{name}").run.usage) == roles

    kubectl.wait_for(lambda: is_measured("gpt", 2) and is_measured("nightly", 1), ignoring=NOT_YET)
    for pod in kubectl.find("pods"):
        kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/done")
    gpt.set_status(SUCCEEDED)
    # The node has no GPU, so the CronJob gets one only after its run.
    running["containers"] = [proxy, running["containers"][0] | {"resources": {"limits": limits}}]
    kubectl("replace", "--filename=-", stdin=json.dumps(cron_job))

    def apply_advice(kind, name):
        """Follows the command that `advise` prints. Returns the spec before and after."""
        run = ended(name)
        kubectl.wait_for(lambda: client.advise(run.job).memory_bytes, ignoring=NOT_YET)
        before, advised = kubectl.get(kind, name)["spec"], stack.cli("advise", run.job, "--patch")
        words = advised.stderr.partition("apply it with: kubectl ")[2].split()
        kubectl(*words[:-1], "/dev/stdin", stdin=advised.stdout)
        return before, kubectl.get(kind, name)["spec"], client.advise(run.job).roles

    def size(template, role):
        resources = template["spec"]["containers"][1].setdefault("resources", {})
        memory = f"{role.memory_bytes // MIB}Mi"
        resources["limits"] = resources.get("limits", {}) | {"memory": memory}
        resources["requests"] = {"cpu": f"{round(role.cpu_cores * 1000)}m", "memory": memory}

    expected, patched, roles = apply_advice("pytorchjob", "gpt")
    for role in roles:
        size(expected["pytorchReplicaSpecs"][role.role.title()]["template"], role)
    assert patched == expected
    expected, patched, (role,) = apply_advice("cronjob", "nightly")
    size(expected["jobTemplate"]["spec"]["template"], role)
    assert patched == expected
