"""The chart and the kustomizations give the same objects. These tests need no cluster."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support import ROOT
from tests.support.cluster import SYSTEM
from tests.support.deployed import output_of

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="it needs helm")
EXISTING = {server: {"existingSecret": "trimtab-servers"} for server in ("mongodb", "nats")}


def by_name(text):
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def rendered(values, namespace=SYSTEM):
    words = [
        "template",
        "trimtab",
        "k8s",
        f"--namespace={namespace}",
        "--include-crds",
        "--values=-",
    ]
    return by_name(output_of("helm", *words, stdin=json.dumps(values)))


def in_order(value):
    """The two tools put merged variables, volumes and mounts in different orders."""
    if isinstance(value, dict):
        return {key: in_order(item) for key, item in value.items()}
    if isinstance(value, list) and all(isinstance(each, dict) and "name" in each for each in value):
        return sorted(map(in_order, value), key=lambda each: each["name"])
    return list(map(in_order, value)) if isinstance(value, list) else value


def main_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("folder", "values"),
    [
        ("k8s", {}),
        ("k8s/overlays/tls", {"tls": {"secret": "trimtab-tls"}}),
        ("k8s/overlays/existing-servers", EXISTING),
    ],
)
def test_the_chart_gives_what_kustomize_does(folder, values):
    chart, kustomized = rendered(values), by_name(output_of("kubectl", "kustomize", folder))
    # These are all the ways in which they are meant to differ.
    del kustomized["Namespace", SYSTEM]
    del kustomized["Job", "trimtab-setup"]["spec"]["ttlSecondsAfterFinished"]
    job = chart["Job", "trimtab-setup"] = chart.pop(next(key for key in chart if key[0] == "Job"))
    job["metadata"]["name"] = "trimtab-setup"
    for (kind, name), each in chart.items():
        if kind == "Secret" or name.endswith("tuning.kubedl.io"):
            assert each["metadata"].pop("annotations") == {"helm.sh/resource-policy": "keep"}
        if kind == "CustomResourceDefinition":
            del kustomized[kind, name]["metadata"]["labels"]
    assert chart.keys() == kustomized.keys()
    for key in chart:
        assert in_order(chart[key]) == in_order(kustomized[key]), key


def test_the_chart_has_the_projects_version():
    chart = yaml.safe_load((ROOT / "k8s/Chart.yaml").read_text())
    assert f'\nversion = "{chart["appVersion"]}"\n' in (ROOT / "pyproject.toml").read_text()


def test_the_values_reach_the_objects():
    from_secret = {"secretKeyRef": {"name": "proxy", "key": "secret"}}
    objects = rendered(
        {
            "image": {"repository": "example.test/trimtab", "tag": "1", "pullSecrets": ["pull"]},
            "replicas": 3,
            "settings": {"TRIMTAB_MAX_MESSAGE_BYTES": 8388608, "TRIMTAB_LOG_FORMAT": "json"},
            "processes": {
                "optimizer-service": {
                    "replicas": 0,
                    "settings": {"TRIMTAB_KUBERNETES": False, "TRIMTAB_LOG_FORMAT": "text"},
                    "resources": {"limits": {"memory": "9Gi"}},
                },
                "trimtab-console": {"settings": {"TRIMTAB_CONSOLE_PROXY_SECRET": from_secret}},
            },
            "mongodb": {"storage": "1Ti", "storageClass": "fast"},
            "nats": {"existingSecret": "bus"},
            "tls": {"secret": "ours", "mutual": True},
            "networkPolicies": False,
        },
        namespace="007",
    )
    text = yaml.safe_dump(list(objects.values()))
    assert SYSTEM not in text
    assert "trimtab:dev" not in text
    assert not [key for key in objects if key[0] == "NetworkPolicy" or key[1] == "nats"]
    optimizer = objects["Deployment", "optimizer-service"]
    variables = {v["name"]: v.get("value") or v["valueFrom"] for v in main_of(optimizer)["env"]}
    assert (
        variables.items()
        >= {
            "TRIMTAB_MAX_MESSAGE_BYTES": "8388608",
            "TRIMTAB_LOG_FORMAT": "text",
            "TRIMTAB_KUBERNETES": "false",
            "TRIMTAB_TLS_CLIENT_CA_FILE": "/run/tls/ca.crt",
            "TRIMTAB_NATS_URL": {"secretKeyRef": {"name": "bus", "key": "nats-url"}},
            "TRIMTAB_MONGO_URL": {"secretKeyRef": {"name": "trimtab-secrets", "key": "mongo-url"}},
        }.items()
    )
    resources = main_of(optimizer)["resources"]
    assert (resources["limits"], resources["requests"]["cpu"]) == ({"memory": "9Gi"}, "50m")
    pod = optimizer["spec"]["template"]["spec"]
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    assert {"name": "tls", "secret": {"secretName": "ours"}} in pod["volumes"]
    console = objects["Deployment", "trimtab-console"]
    assert (optimizer["spec"]["replicas"], console["spec"]["replicas"]) == (0, 3)
    assert from_secret in [each.get("valueFrom") for each in main_of(console)["env"]]
    claim = objects["StatefulSet", "mongodb"]["spec"]["volumeClaimTemplates"][0]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("fast", "1Ti")
    binding = objects["ClusterRoleBinding", "trimtab-setup-007"]
    assert binding["subjects"][0]["namespace"] == console["metadata"]["namespace"] == "007"
    role = objects["ClusterRole", binding["roleRef"]["name"]]
    assert ("MutatingWebhookConfiguration", *role["rules"][0]["resourceNames"]) in objects


def test_injection_can_be_left_out():
    assert "trimtab-inject" not in json.dumps(
        list(rendered({"injection": {"enabled": False}}).values())
    )


@pytest.mark.parametrize("wrong", ["mongodb.storge=1Ti", "tls.mutual=true", "replicas=many"])
def test_a_wrong_value_is_refused_by_its_name(wrong):
    command = ["helm", "template", ROOT / "k8s", f"--set={wrong}"]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    assert refused.returncode
    assert wrong.partition("=")[0].rpartition(".")[2] in refused.stderr
