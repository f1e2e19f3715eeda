"""The shipped manifests."""

import base64
import json
import urllib.request

import pytest
import yaml

from tests.support.cluster import SYSTEM
from tests.support.deployed import IMAGE, PROCESSES
from tests.support.stack import Shell

# Prints what a pod without any secret gets from each address.
OUTSIDER = """
import asyncio, json, sys, urllib.request
from grpclib.client import Channel
from grpclib.health.v1.health_grpc import HealthStub
from grpclib.health.v1.health_pb2 import HealthCheckRequest

async def is_serving(host, port):
    async with Channel(f"{host}.trimtab-system", int(port)) as channel:
        return (await HealthStub(channel).Check(HealthCheckRequest())).status == 1

seen = {address: asyncio.run(is_serving(*address.split(":"))) for address in sys.argv[1:]}
seen["cpe-parser"] = urllib.request.urlopen("http://cpe-parser.trimtab-system/livez").status == 200
print(json.dumps(seen))
"""


def test_every_process_has_two_ready_replicas(system, stack):
    ready = {
        d["metadata"]["name"]: d["status"]["readyReplicas"] for d in system.find("deployments")
    }
    assert ready == dict.fromkeys(PROCESSES, 2)
    health = {name: p["healthy"] for name, p in stack.json("status")["processes"].items()}
    assert health.items() >= dict.fromkeys(PROCESSES[:4], True).items()
    console = urllib.request.urlopen(f"{stack.environment['TRIMTAB_CONSOLE_URL']}/readyz")
    assert console.status == 200


def test_the_names_that_upstream_dials_tell_any_pod_their_health(kubectl):
    addresses = [
        "morphling-db-manager:6799",
        "morphling-algorithm-server:9996",
        "dlrover-brain:50001",
        "clusterd-grpc-svc:8899",
        "optimizer-service:6789",
        *(f"trimtab:{port}" for port in (8900, 8899, 50001, 9996)),
    ]
    command = ["python", "-c", OUTSIDER, *addresses]
    kubectl("run", "outsider", f"--image={IMAGE}", "--restart=Never", "--command", "--", *command)
    kubectl.wait_for(
        lambda: kubectl.get("pod", "outsider")["status"]["phase"] in ("Succeeded", "Failed")
    )
    assert json.loads(kubectl("logs", "outsider")) == dict.fromkeys(
        [*addresses, "cpe-parser"], True
    )


@pytest.mark.parametrize(
    "account",
    ["switch-service", "metrics-collector", "brain-service", "kubelet-reader", "trimtab-setup"],
)
def test_an_account_cannot_read_others_secrets_or_start_pods(system, account):
    def may(*action):
        user = f"--as=system:serviceaccount:{SYSTEM}:{account}"
        return system("auth", "can-i", *action, user, check=False).strip()

    assert may("get", "secret/trimtab-secrets") == ("yes" if account == "trimtab-setup" else "no")
    assert may("get", "secret/another") == "no"
    assert may("create", "secrets") == "no"
    assert may("create", "pods") == "no"
    assert may("get", "nodes", "--subresource=proxy") == "no"
    reads_usage = "yes" if account == "kubelet-reader" else "no"
    assert may("get", "nodes", "--subresource=stats") == reads_usage
    assert may("create", "serviceaccounts/optimizer-service", "--subresource=token") == "no"


def test_applying_again_keeps_the_secrets(system):
    before = system.get("secret", "trimtab-secrets")["data"]
    assert len({before[f"{role}-token"] for role in ("admin", "trainer", "reader")}) == 3
    assert b"trimtab:" in base64.b64decode(before["mongo-url"])
    system.wait_for(lambda: system.get("job", "trimtab-setup") is None)
    shipped = yaml.safe_load_all(system("kustomize", "k8s"))
    system.apply(*(each for each in shipped if each["kind"] in ("Secret", "Job")))
    # It is deleted when it has finished.
    system.wait_for(lambda: system.get("job", "trimtab-setup") is None)
    assert system.get("secret", "trimtab-secrets")["data"] == before


def test_the_overlay_runs_no_servers_and_names_the_given_ones(system):
    text = system("kustomize", "k8s/overlays/existing-servers")
    system("apply", "--dry-run=server", "--filename=-", stdin=text)
    objects = list(yaml.safe_load_all(text))
    assert not [each for each in objects if each["kind"] == "StatefulSet"]
    sources = [
        variable["valueFrom"]["secretKeyRef"]["name"]
        for each in objects
        if each["kind"] == "Deployment"
        for variable in each["spec"]["template"]["spec"]["containers"][0]["env"]
        if variable["name"] in ("TRIMTAB_MONGO_URL", "TRIMTAB_NATS_URL")
    ]
    assert sources == ["trimtab-servers"] * 8


def test_connect_says_when_nothing_is_installed(kubectl, tmp_path):
    words = ["connect", "kubernetes", "-n", kubectl.namespace, "--", "true"]
    refused = Shell(TRIMTAB_HOME=str(tmp_path)).cli(*words, status=1)
    assert "kubectl apply -k k8s" in refused.stderr
