"""The chart, installed beside the installation that the other tests use."""

import json
import shutil

import pytest

from tests.support.deployed import output_of

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="it needs helm")
SMALL = {"resources": {"requests": {"cpu": "1m"}}}
VALUES = {
    "replicas": 1,
    # A second optimizer would take the first one's experiments.
    "processes": {"optimizer-service": {"replicas": 0}, "metrics-collector": SMALL},
    "mongodb": {"storage": "1Gi", **SMALL},
    # The first installation has made these CRDs.
    "formerMorphlingGroup": False,
}


@pytest.fixture
def helm(kubectl):
    def call(*words, **values):
        flags = [f"--namespace={kubectl.namespace}", *["--values=-"] * ("k8s" in words)]
        output_of("helm", *words, *flags, stdin=json.dumps(VALUES | values))
        kubectl.wait_until_ready()

    kubectl(
        "label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    yield call
    call("uninstall", "trimtab", "--ignore-not-found")


def test_an_upgrade_and_a_new_install_keep_the_secrets_and_the_data(helm, kubectl):
    def jobs():
        token = "TRIMTAB_TOKEN_FILE=/run/secrets/trimtab/admin-token"
        # A Service may lead to a pod a moment after that is ready.
        listed = kubectl.wait_for(
            lambda: in_pod(token, "trimtab", "jobs", "--json"), ignoring=AssertionError
        )
        return [each["name"] for each in json.loads(listed)]

    def in_pod(*words):
        return kubectl("exec", "deployment/brain-service", "--", "env", *words)

    def webhook():
        found = kubectl.get("mutatingwebhookconfiguration", f"trimtab-inject-{kubectl.namespace}")
        return found and found["webhooks"][0]["clientConfig"].get("caBundle")

    def setup_has_run():
        (job,) = kubectl.find("jobs")
        return job["status"].get("succeeded")

    helm("install", "trimtab", "k8s")
    kubectl.wait_for(setup_has_run)
    secrets = kubectl.get("secret", "trimtab-secrets")["data"]
    assert webhook() == secrets["webhook.crt"]
    assert "team/before" not in jobs()
    token = "TRIMTAB_TOKEN_FILE=/run/secrets/trimtab/trainer-token"
    in_pod(token, "trimtab", "run", "--name=team/before", "--", "true")
    assert "team/before" in jobs()

    helm("upgrade", "trimtab", "k8s", settings={"TRIMTAB_LOG_FORMAT": "json"})
    kubectl.wait_for(setup_has_run)
    kubectl.wait_for(lambda: len(kubectl.find("pods", "app.kubernetes.io/component=service")) == 3)
    assert json.loads(kubectl("logs", "deployment/metrics-collector").splitlines()[0])
    assert kubectl.get("secret", "trimtab-secrets")["data"] == secrets
    assert (webhook(), "team/before" in jobs()) == (secrets["webhook.crt"], True)

    helm("uninstall", "trimtab")
    kubectl.wait_for(lambda: not kubectl.find("pods"))
    assert kubectl.namespace not in kubectl(
        "get", "clusterroles,clusterrolebindings", "--output=name"
    )
    assert (webhook(), kubectl.find("deployments,statefulsets,services,jobs")) == (None, [])

    helm("install", "trimtab", "k8s")
    assert kubectl.get("secret", "trimtab-secrets")["data"] == secrets
    assert "team/before" in jobs()
