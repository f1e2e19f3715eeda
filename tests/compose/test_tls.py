"""docker-compose.tls.yml with mutual TLS, set up as docs/security.md says."""

import asyncio

import pytest

import trimtab
from tests.compose.project import NAME
from tests.support.attribution import Scheduler
from tests.support.certificates import Authority
from tests.support.deployed import IMAGE, PROCESSES, connected, output_of
from tests.support.ranks import finish, ranks
from tests.support.secured import get
from tests.support.waiting import wait_for
from trimtab.errors import UnauthenticatedError, UnavailableError
from trimtab_core import tls
from trimtab_protos.trimtab.collector import v1 as api


@pytest.fixture(scope="module")
def stack(compose, tmp_path_factory):
    root = tmp_path_factory.mktemp("tls")
    authority = Authority(root / "authority")
    folder = authority.issue_to_folder(root / "tls", *PROCESSES)
    folder.chmod(0o755)
    (folder / "tls.key").chmod(0o640)
    # In place of sudo.
    as_root = ["docker", "run", "--rm", "--user=0", "--network=none", f"--volume={folder}:/tls"]
    output_of(*as_root, IMAGE, "chgrp", "10001", "/tls/tls.key")
    compose.up("docker-compose.tls.yml", TRIMTAB_TLS_DIR=str(folder), TRIMTAB_MUTUAL_TLS="1")
    own = tls.as_variables(authority.issue("client", hosts="DNS:someone", uses="clientAuth"))
    with connected(root / "home", "compose", f"--project={NAME}", **own) as connection:
        yield connection


def test_a_caller_needs_tls_and_a_certificate(stack):
    addresses = {"collector": stack.address("metrics-collector")}
    anonymous = trimtab.Tls(stack.environment[tls.CA_FILE])
    for files, error in [(None, UnavailableError), (anonymous, UnauthenticatedError)]:
        with (
            trimtab.Client(addresses=addresses, token=stack.token(), tls=files) as client,
            pytest.raises(error, match="TRIMTAB_TLS_"),
        ):
            client.jobs()


def test_a_job_is_switched_and_shown(stack, client, name):
    with ranks(stack, client, name) as (rank,):
        assert stack.json("trace", "on", name, "step")["applied_ranks"] == [0]
        wait_for(lambda: list(client.spans(name)))
        finish(rank)
    address = stack.environment["TRIMTAB_CONSOLE_URL"].removeprefix("https://")
    files = tls.from_variables(stack.environment)
    status, page, _ = get(address, "/jobs", files, Authorization=f"Bearer {stack.token()}")
    assert (status, name in page) == (200, True)


async def add_node(stack):
    with Scheduler(stack) as scheduler:
        # Its exporter is Prometheus itself, on the container's own loopback.
        await scheduler.add_node(api.Node("node", ["127.0.0.1"], cadvisor_port=9090))


def test_prometheus_scrapes_every_process_and_discovers_a_node(compose, stack, monkeypatch):
    for variable, file in tls.as_variables(tls.from_variables(stack.environment)).items():
        monkeypatch.setenv(variable, file)
    asyncio.run(add_node(stack))
    # Its store also has what it scraped before TLS was turned on.
    since = float(compose.query("time()")[1])

    def scraped():
        found = compose.query(f"up == 1 and timestamp(up) > {since}")
        return {(e["metric"]["job"], e["metric"]["instance"].partition(":")[0]) for e in found}

    wanted = {("trimtab", name) for name in PROCESSES}
    wanted |= {("trimtab-attribution", "metrics-collector")}
    wait_for(lambda: scraped() >= wanted, seconds=120, pause=1)

    def answers_of_nodes():
        targets = compose.ask_prometheus("targets")["activeTargets"]
        return [each["lastError"] for each in targets if each["scrapePool"] == "trimtab-nodes"]

    # Only a scrape in plain HTTP gets as far as being asked for the login.
    wait_for(lambda: any("401" in each for each in answers_of_nodes()), seconds=120, pause=1)
