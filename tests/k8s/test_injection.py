"""Pods that get the launcher from the annotation alone, in images that hold nothing of ours."""

import json
import os

import pytest

import trimtab
from tests.support.cluster import SYSTEM
from trimtab.errors import AccessDeniedError, NotFoundError, UnauthenticatedError, UnavailableError
from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as api

PYTHON_IMAGE = "python:3.11-slim-bookworm"
# It has /bin/busybox, and neither Python nor glibc.
BARE_IMAGE = os.environ.get("K8S_BARE_IMAGE", "busybox:musl")
INJECT = {"trimtab/inject": "true"}
# The image has no framework, so the script marks its steps, with the launcher's copy of the SDK.
TRAIN = """
import itertools, time, trimtab, helper

def read_batches():
    for number in itertools.count():
        time.sleep(0.05)
        yield number

job = trimtab.init()
for number in job.iterate(itertools.islice(read_batches(), 150)):
    with job.step():
        time.sleep(0.005)
print("finished with", helper.NAME)
"""


@pytest.fixture
def restricted(kubectl):
    """A namespace at the strictest Pod Security level, with a quota, and the job's files."""
    kubectl(
        "label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    kubectl("create", "quota", "all", "--hard=requests.cpu=1,limits.memory=8Gi")
    files = [f"--from-literal=train.py={TRAIN}", "--from-literal=helper.py=NAME = 'its own path'"]
    kubectl("create", "configmap", "files", *files)
    kubectl("create", "configmap", "variables", "--from-literal=PYTHONPATH=/library")
    kubectl.wait_for(lambda: kubectl.get("quota", "all").get("status", {}).get("used"))
    return kubectl


def pod_spec(image=PYTHON_IMAGE, memory="300Mi", **fields):
    container = {
        "name": "train",
        "image": image,
        "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": memory}},
        "envFrom": [{"configMapRef": {"name": "variables"}}],
        "volumeMounts": [
            {"name": "files", "mountPath": "/job/train.py", "subPath": "train.py"},
            {"name": "files", "mountPath": "/library/helper.py", "subPath": "helper.py"},
        ],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 4321,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container | fields],
        "volumes": [{"name": "files", "configMap": {"name": "files"}}],
    }


def pod(name, spec):
    metadata = {"name": name, "annotations": INJECT}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def outcome(kubectl, name):
    """The pod once it has ended, its container's exit status and its output."""

    def ended():
        found = kubectl.get("pod", name)
        return found if found["status"]["phase"] in ("Succeeded", "Failed") else None

    found = kubectl.wait_for(ended)
    (status,) = found["status"]["containerStatuses"]
    return found, status["state"]["terminated"]["exitCode"], kubectl("logs", name, "-c", "train")


def admitted(kubectl, document):
    """The pod as the API server would store it, once the webhook answers."""

    def injected():
        words = ["create", "--dry-run=server", "--output=json", "--filename=-"]
        found = json.loads(kubectl(*words, stdin=json.dumps(document)))
        return found if "initContainers" in found["spec"] else None

    return kubectl.wait_for(injected)


def test_the_annotation_gives_steps_and_a_verdict_and_breaks_no_image(restricted, client):
    kubectl, script = restricted, ["python3", "/job/train.py"]
    admitted(kubectl, pod("any", pod_spec()))
    say = 'echo "$PYTHONPATH $LD_PRELOAD"; exit 7'
    preloading = [{"name": "LD_PRELOAD", "value": "/job/train.py"}]
    kubectl.apply(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "with-command", "annotations": INJECT},
            "spec": {"backoffLimit": 0, "template": {"spec": pod_spec(command=script)}},
        },
        pod("no-command", pod_spec(args=["sh", "-c", f"{' '.join(script)} && echo done"])),
        pod(
            "bare", pod_spec(BARE_IMAGE, command=["/bin/busybox", "sh", "-c", say], env=preloading)
        ),
        pod("bare-no-command", pod_spec(BARE_IMAGE, args=["/bin/busybox", "echo", "ran"])),
        pod("odd-name", pod_spec(command=["env"], env=[{"name": "app.mode", "value": "a b"}])),
        pod("tight", pod_spec(memory="32Mi", command=["echo", "ran"])),
    )
    (of_job,) = kubectl.wait_for(lambda: kubectl.find("pods", "job-name=with-command"))
    for name, job in ((of_job["metadata"]["name"], "with-command"), ("no-command", "no-command")):
        _, code, output = outcome(kubectl, name)
        assert (code, "finished with its own path" in output) == (0, True), output
        assert "read_batches" in output
        assert f"trimtab diagnose {kubectl.namespace}/{job}" in output

        def succeeded(job=f"{kubectl.namespace}/{job}"):
            return (run := client.job(job).run).state == "succeeded" and run

        run = kubectl.wait_for(succeeded, ignoring=(NotFoundError, UnavailableError))
        assert (run.progress.steps, run.command[-1]) == (150, script[-1])
        assert not run.command[0].startswith("/.trimtab")
        assert client.diagnose(run.job).findings[0].cause == "data_loader"
    _, code, output = outcome(kubectl, "bare")
    assert (code, "/library /job/train.py\n" in output) == (7, True), output
    assert client.job(f"{kubectl.namespace}/bare").run.exit_code == 7
    assert outcome(kubectl, "bare-no-command")[1:] == (0, "ran\n")
    assert "app.mode=a b\n" in outcome(kubectl, "odd-name")[2]
    tight, *ended = outcome(kubectl, "tight")
    assert ended == [0, "ran\n"]
    assert "256Mi" in tight["metadata"]["annotations"]["trimtab/not-injected"]


async def test_a_pods_token_reports_for_its_own_namespace_and_does_nothing_else(kubectl, stack):
    address = stack.address(COLLECTOR.name)

    async def join(token, namespace):
        link = Link(COLLECTOR, lambda: token, address=split_address(address, "address"))
        run_id = f"{kubectl.namespace}-{namespace}"
        request = api.JoinRequest(job=f"{namespace}/a", run_id=run_id, member=api.Member(id=run_id))
        try:
            with link.call(api.ReportsStub) as reports:
                return await reports.join(request)
        finally:
            link.close()

    token = kubectl("create", "token", "default", "--audience=trimtab").strip()
    assert (await join(token, kubectl.namespace)).attempt == 1
    with pytest.raises(AccessDeniedError):
        await join(token, "another")
    with pytest.raises(UnauthenticatedError):
        await join(kubectl("create", "token", "default").strip(), kubectl.namespace)
    async with trimtab.AsyncClient(addresses={"collector": address}, token=token) as own:
        with pytest.raises(AccessDeniedError):
            await own.jobs()


def test_pods_start_and_finish_while_the_collector_is_down(system, restricted, client):
    kubectl, spec = restricted, pod_spec(command=["python3", "/job/train.py"])
    earlier = admitted(kubectl, pod("earlier", spec))
    system("scale", "deployment/metrics-collector", "--replicas=0")
    try:
        system.wait_for(lambda: not system.find("pods", "app.kubernetes.io/name=metrics-collector"))
        kubectl.apply(pod("earlier", earlier["spec"]), pod("later", pod_spec(command=["true"])))
        later, code, _ = outcome(kubectl, "later")
        assert (code, "initContainers" in later["spec"]) == (0, False)
        _, code, output = outcome(kubectl, "earlier")
        assert (code, "finished" in output, f"trimtab.{SYSTEM}" in output) == (0, True, True)
    finally:
        system("scale", "deployment/metrics-collector", "--replicas=2")
        system.wait_until_ready()
        # The forward to the collector ended with its pod, and later tests need it.
        system.wait_for(lambda: client.jobs() is not None, ignoring=UnavailableError)
