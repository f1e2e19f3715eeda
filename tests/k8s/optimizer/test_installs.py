"""Operators, installed from a server that the test runs."""

import json

import pytest
import yaml

from tests.k8s.optimizer.manifests import (
    ALLOWED_SOURCE,
    CPE,
    in_state,
    last_condition,
    python,
    resource,
)
from tests.support.cluster import minimal_crd

OPERATORS = "benchmarkoperators"
CRD = minimal_crd("installs.trimtab.test/v1", "Widget")


def config_map(name, value):
    metadata = {"name": name}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"v": value}}


def operator(name, namespace, **deployment):
    spec = {"apiVersion": "batch/v1", "kind": "Job"}
    spec["deploySpec"] = {"namespace": namespace, **deployment}
    return resource(CPE, "BenchmarkOperator", name, spec)


def files(*paths):
    return {"host": ALLOWED_SOURCE, "paths": list(paths)}


@pytest.fixture(scope="module")
def file_server(trusted):
    served = {
        "/allowed/crd.yaml": yaml.safe_dump(CRD),
        "/allowed/one.yaml": yaml.safe_dump_all([config_map(n, "1") for n in ("a", "b", "theirs")]),
        "/allowed/two.yaml": yaml.safe_dump(config_map("a", "2")),
        "/allowed/moved.yaml": "/elsewhere.yaml",
        "/elsewhere.yaml": yaml.safe_dump(config_map("smuggled", "1")),
    }
    server = python(
        "files",
        env=[{"name": "FILES", "value": json.dumps(served)}],
        readinessProbe={"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    )
    pod = resource("v1", "Pod", "files", {"containers": [server]})
    pod["metadata"]["labels"] = labels = {"app": "files"}
    service = resource("v1", "Service", "files", {"selector": labels, "ports": [{"port": 8000}]})
    trusted.apply(service, pod)
    trusted("wait", "pod/files", "--for=condition=Ready", "--timeout=180s")
    trusted("apply", "--filename=k8s/optional/operator-installs.yaml")
    yield
    trusted("delete", "--filename=k8s/optional/operator-installs.yaml")
    trusted("delete", "crd", CRD["metadata"]["name"], "--ignore-not-found")
    trusted("delete", "pod", "files", "--now", "--wait=false")


pytestmark = pytest.mark.usefixtures("file_server")


def test_an_install_follows_edits_and_a_deletion_takes_only_what_it_made(kubectl, trusted):
    def installed():
        found = {each["metadata"]["name"]: each["data"] for each in kubectl.find("configmaps")}
        return {name: data["v"] for name, data in found.items() if "v" in data}

    kubectl.apply(config_map("theirs", "their own"))
    document = operator("widgets", kubectl.namespace, yaml=files("/one.yaml"))
    document["spec"]["crd"] = files("/crd.yaml")
    trusted.apply(document)
    in_state(trusted, OPERATORS, "widgets", "Ready")
    assert installed() == {"a": "1", "b": "1", "theirs": "their own"}

    document["spec"]["deploySpec"]["yaml"] = files("/two.yaml")
    trusted.apply(document)
    kubectl.wait_for(lambda: installed() == {"a": "2", "theirs": "their own"})

    trusted.apply(operator("heir", kubectl.namespace, yaml=files("/two.yaml")))
    in_state(trusted, OPERATORS, "heir", "Ready")
    trusted("delete", OPERATORS, "widgets")
    kubectl.wait_for(lambda: "/heir" in str(kubectl.get("configmap", "a")))
    trusted("delete", OPERATORS, "heir")
    kubectl.wait_for(lambda: installed() == {"theirs": "their own"})
    assert kubectl.get("crd", CRD["metadata"]["name"])


def test_nothing_is_installed_from_another_source_or_for_another_namespace(kubectl, trusted):
    refused = [
        (kubectl, "untrusted", "/two.yaml", "TRIMTAB_TRUSTED_NAMESPACES"),
        (trusted, "redirected", "/moved.yaml", "/elsewhere.yaml is not an allowed source"),
        (trusted, "climbing", "/../elsewhere.yaml", "with no login, query, % or .. in it"),
    ]
    for where, name, path, words in refused:
        where.apply(operator(name, kubectl.namespace, yaml=files(path)))
        condition = last_condition(in_state(where, OPERATORS, name, "NotInstalled"))
        assert (condition["reason"], words in condition["message"]) == ("NotAllowed", True)
    assert [each["metadata"]["name"] for each in kubectl.find("cm")] == ["kube-root-ca.crt"]


def test_the_image_has_no_helm_and_shows_no_password(kubectl, trusted, system, stack):
    chart = {"entity": "e", "repoName": "r", "url": ALLOWED_SOURCE}
    trusted.apply(operator("chart", kubectl.namespace, helm=chart | {"password": "hunter2"}))
    found = in_state(trusted, OPERATORS, "chart", "NotInstalled")
    assert "image has no helm" in last_condition(found)["message"]
    shown = stack.cli("get", "benchmarkoperator", f"{trusted.namespace}/chart", "--json").stdout
    logs = [system("logs", pod) for pod in system.pods_of("optimizer-service")]
    assert "(hidden)" in shown
    assert "hunter2" not in str([shown, found["status"], logs])
