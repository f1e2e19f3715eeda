"""The optimizer's tests share one change of its settings, since each costs a rollout."""

import pytest

from tests.k8s.optimizer.manifests import ALLOWED_SOURCE, TRUSTED
from tests.support.cluster import Kubectl
from trimtab.errors import UnavailableError

SETTINGS = {
    "TRIMTAB_PENDING_SECONDS": "15",
    "TRIMTAB_TRUSTED_NAMESPACES": TRUSTED,
    "TRIMTAB_OPERATOR_SOURCES": ALLOWED_SOURCE,
}


@pytest.fixture(scope="session")
def configured(system):
    settings = (f"{name}={value}" for name, value in SETTINGS.items())
    system("set", "env", "deployment/optimizer-service", *settings)
    system.wait_until_ready()
    yield
    system("set", "env", "deployment/optimizer-service", *(f"{name}-" for name in SETTINGS))


@pytest.fixture(autouse=True)
def _reachable(configured, system, client):
    system.wait_for(lambda: client.experiments() is not None, ignoring=UnavailableError)


@pytest.fixture(scope="session")
def trusted(system):
    """kubectl in the namespace that may tune nodes and install operators."""
    own = Kubectl(TRUSTED)
    own("create", "namespace", TRUSTED)
    own.wait_for(lambda: own.get("serviceaccount", "default"))
    yield own
    own("delete", "namespace", TRUSTED, "--wait=false")
