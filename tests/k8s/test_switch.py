"""A trainer pod's switches, and its `data-trace-JOB` ConfigMap."""

import json
from pathlib import Path

import pytest

from tests.support.deployed import IMAGE
from trimtab.errors import NotFoundError, UnavailableError

TRAINER = Path(__file__).parents[1] / "support/trainer.py"
CONFIG_MAP = "data-trace-train"
ALL_OFF = dict.fromkeys(
    ("CommunicationOperator", "Step", "SaveCheckpoint", "FP", "DataLoader"), "off"
)
NOT_YET = (NotFoundError, UnavailableError)


@pytest.fixture
def job(stack, client, kubectl):
    """A Job whose one rank is connected, set up as docs/deployment.md says."""
    token = {"secretKeyRef": {"name": "trimtab", "key": "token"}}
    container = {
        "name": "train",
        "image": IMAGE,
        "command": ["python", "-c", TRAINER.read_text().replace("= 0.01", "= 0.1")],
        # The trainer steps for as long as this is open.
        "stdin": True,
        "resources": {"requests": {"cpu": "100m"}},
        "env": [
            {"name": "TRIMTAB_HOST", "value": "trimtab.trimtab-system"},
            {"name": "TRIMTAB_TOKEN", "valueFrom": token},
            # On a busy node it slows down, and a diagnosis would change the switches too.
            {"name": "TRIMTAB_AUTO_TRACE", "value": "off"},
        ],
    }
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}
    kubectl.apply(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "trimtab"},
            "stringData": {"token": stack.token("trainer")},
        },
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "train"},
            "spec": {"template": {"spec": pod}},
        },
    )
    name = f"{kubectl.namespace}/train"
    kubectl.wait_for(lambda: client.trace_status(name).applied_ranks == [0], ignoring=NOT_YET)
    return name


def values(kubectl):
    found = kubectl.get("configmap", CONFIG_MAP)
    return found and json.loads(found["data"]["profilingSwitch"])


def edit(kubectl, text):
    change = json.dumps({"data": {"profilingSwitch": text}})
    kubectl("patch", "configmap", CONFIG_MAP, "--type=merge", f"--patch={change}")


def test_a_pod_is_switched_by_the_cli_and_by_hand_until_its_job_goes(stack, client, kubectl, job):
    def spans():
        return {span.name for span in client.spans(job)}

    client.trace_on(job, "step")
    kubectl.wait_for(lambda: spans() == {"step"})
    kubectl.wait_for(lambda: values(kubectl) == {**ALL_OFF, "Step": "on"})
    metadata = kubectl.get("configmap", CONFIG_MAP)["metadata"]
    assert metadata["labels"] == {"reset": "true"}
    (owner,) = metadata["ownerReferences"]
    assert (owner["kind"], owner["uid"]) == ("Job", kubectl.get("job", "train")["metadata"]["uid"])

    edit(kubectl, json.dumps({**ALL_OFF, "FP": "on"}))
    kubectl.wait_for(lambda: "forward" in spans())
    state = client.trace_status(job).state
    assert [switch.name for switch in state.switches if switch.on] == ["FP"]
    assert (state.revision, state.changed_by) == (2, "an edit of the ConfigMap")

    edit(kubectl, '{"FP": "maybe"}')
    kubectl.wait_for(lambda: values(kubectl) == {**ALL_OFF, "FP": "on"})
    refusal = kubectl.get("configmap", CONFIG_MAP)["metadata"]["annotations"]["trimtab/refused"]
    assert "FP: 'maybe' must be on or off" in refusal

    kubectl("delete", "job", "train")
    kubectl.wait_for(lambda: values(kubectl) is None)
    kubectl.wait_for(lambda: client.job(job).state != "running")
    client.trace_off(job)
    assert values(kubectl) is None


def test_edits_still_arrive_after_the_leader_is_deleted(system, client, kubectl, job):
    client.trace_on(job, "step")
    kubectl.wait_for(lambda: values(kubectl))
    system("delete", "pod", system.leader_of("switch-service", "ConfigMaps"))
    edit(kubectl, json.dumps({"DataLoader": "on"}))
    kubectl.wait_for(lambda: values(kubectl) == {**ALL_OFF, "Step": "on", "DataLoader": "on"})
    kubectl.wait_for(lambda: "dataloader" in {span.name for span in client.spans(job)})
    system.wait_until_ready()
    kubectl.wait_for(lambda: client.trace_status(job).state.revision == 2, ignoring=NOT_YET)
