"""Installs the shipped manifests in the cluster that KUBECONFIG gives, and leaves them there.

Its nodes must have the image trimtab:dev. With K8S_APPLY=no, what is installed is used as it is.
"""

import os
import uuid

import pytest

from tests.support.cluster import SYSTEM, Kubectl, minimal_crd
from tests.support.deployed import START_SECONDS, connected


def pytest_collection_modifyitems(items):
    # Whichever test is first also waits for the installation.
    for item in items:
        item.add_marker(pytest.mark.timeout(START_SECONDS + 300))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for kubectl in filter(None, [item.funcargs.get("kubectl"), Kubectl(SYSTEM)]):
            report.sections.append((f"namespace {kubectl.namespace}", kubectl.describe()))
    return report


@pytest.fixture(scope="session")
def system():
    """kubectl in Trimtab's namespace. A test that deletes a pod there waits for its successor."""
    kubectl = Kubectl(SYSTEM)
    if os.environ.get("K8S_APPLY") != "no":
        kubectl("apply", "--kustomize=k8s")
    kubectl.wait_until_ready()
    return kubectl


@pytest.fixture(scope="session")
def stack(system, tmp_path_factory):
    """The CLI, and the source of `client`. A call may fail just after its pod was deleted."""
    with connected(tmp_path_factory.mktemp("home"), "kubernetes") as connection:
        yield connection


@pytest.fixture
def kubectl(system):
    """kubectl in a new namespace, which is deleted after the test."""
    own = Kubectl(f"test-{uuid.uuid4().hex[:8]}")
    own("create", "namespace", own.namespace)
    own.wait_for(lambda: own.get("serviceaccount", "default"))
    yield own
    own("delete", "namespace", own.namespace, "--wait=false")


@pytest.fixture
def stand_ins(kubectl):
    """Installs minimal CRDs for one test. Each kind is an API version and a name."""
    installed = []

    def install(*kinds):
        crds = [minimal_crd(*kind) for kind in kinds]
        names = [f"crd/{crd['metadata']['name']}" for crd in crds]
        if there := kubectl("get", *names, "--ignore-not-found", "--output=name"):
            pytest.skip(f"the cluster has {there.split()[0]}, which a stand-in must not replace")
        installed.extend(names)
        kubectl.apply(*crds)
        kubectl("wait", "--for=condition=Established", *names)

    yield install
    if installed:
        kubectl("delete", *installed, "--ignore-not-found")
