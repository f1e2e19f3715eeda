"""The overlay for TLS, applied over the running installation and then taken off again."""

import os

import pytest

import trimtab
from tests.support.certificates import Authority
from tests.support.deployed import connected
from tests.support.ranks import finish, ranks
from tests.support.secured import get
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError
from trimtab_core import tls

pytestmark = pytest.mark.skipif(
    os.environ.get("K8S_APPLY") == "no", reason="it would change what is installed"
)
SECRET = "trimtab-tls"


@pytest.fixture(scope="module")
def stack(system, tmp_path_factory):
    root = tmp_path_factory.mktemp("tls")
    authority = Authority(root / "authority")
    folder = authority.issue_to_folder(root / "tls", "trimtab", "trimtab.trimtab-system")
    system("create", "secret", "generic", SECRET, f"--from-file={folder}")
    try:
        roll_out(system, "k8s/overlays/tls")
        with connected(root / "home", "kubernetes", **{tls.CA_FILE: str(authority.file)}) as tunnel:
            yield tunnel
    finally:
        roll_out(system, "k8s")
        system("delete", "secret", SECRET)


def roll_out(system, folder):
    system("apply", f"--kustomize={folder}")
    system.wait_until_ready()
    system.wait_for(
        lambda: all("deletionTimestamp" not in p["metadata"] for p in system.find("po"))
    )


def test_a_caller_needs_tls(stack):
    addresses = {"collector": stack.address("metrics-collector")}
    with (
        trimtab.Client(addresses=addresses, token=stack.token()) as client,
        pytest.raises(UnavailableError, match=tls.CA_FILE),
    ):
        client.jobs()


def test_a_job_is_switched_and_shown(stack, client, name):
    # switch-service and the console each call the collector for this, by its name in the cluster.
    with ranks(stack, client, name) as (rank,):
        assert stack.json("trace", "on", name, "step")["applied_ranks"] == [0]
        wait_for(lambda: list(client.spans(name)))
        finish(rank)
    address = stack.environment["TRIMTAB_CONSOLE_URL"].removeprefix("https://")
    files = tls.from_variables(stack.environment)
    status, page, _ = get(address, "/jobs", files, Authorization=f"Bearer {stack.token()}")
    assert (status, name in page) == (200, True)
