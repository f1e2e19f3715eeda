"""`docker compose up`, used from the host."""

import socket
import sys
import urllib.error
import urllib.request

import pytest

from tests.compose.project import NAME, PROMETHEUS
from tests.support.deployed import output_of
from tests.support.ranks import finish, ranks
from tests.support.stack import TRIMTAB, Shell
from tests.support.waiting import wait_for
from trimtab.errors import UnavailableError

SERVICES = ("metrics-collector", "switch-service", "brain-service", "optimizer-service")
SERVERS = ("mongodb", "nats", "prometheus")
ONE_OFFS = ("secrets", "mongodb-user")
WITHOUT_A_LOGIN = """
import pymongo
try:
    print(pymongo.MongoClient("mongodb").trimtab.list_collection_names())
except pymongo.errors.OperationFailure as error:
    print(error.details["codeName"])
"""


@pytest.fixture(scope="module", autouse=True)
def _as_shipped(compose, stack):
    compose.up()


def test_it_comes_up_healthy_and_confined(compose, stack):
    containers = compose.containers()
    health = {name: c["State"].get("Health", {}).get("Status") for name, c in containers.items()}
    assert health == {
        **dict.fromkeys((*SERVICES, *SERVERS, "trimtab-console"), "healthy"),
        **dict.fromkeys(ONE_OFFS),
    }
    assert all(stack.json("status")["processes"][name]["healthy"] for name in SERVICES)
    assert compose("exec", "-T", "optimizer-service", "id", "-u").strip() == "10001"
    bound = [
        b for c in containers.values() for b in (c["HostConfig"]["PortBindings"] or {}).values()
    ]
    assert {each["HostIp"] for bindings in bound for each in bindings} == {"127.0.0.1"}
    mounts = [mount["Destination"] for c in containers.values() for mount in c["Mounts"]]
    assert "/var/run/docker.sock" not in mounts
    assert "GLIBC_TUNABLES=glibc.pthread.rseq=1" in containers["mongodb"]["Config"]["Env"]


def test_mongodb_and_nats_admit_nobody_without_a_login(compose):
    said = compose("exec", "-T", "brain-service", "python", "-c", WITHOUT_A_LOGIN)
    assert said.strip() == "Unauthorized"
    with socket.create_connection(("127.0.0.1", 4222)) as nats, nats.makefile("rb") as lines:
        assert lines.readline().startswith(b"INFO")
        nats.sendall(b"CONNECT {}\r\nPING\r\n")
        assert b"Authorization Violation" in lines.readline()


def test_a_job_on_the_host_is_tracked_and_switched(stack, client, name):
    with ranks(stack, client, name, 2) as running:
        assert stack.json("trace", "on", name, "step")["applied_ranks"] == [0, 1]
        wait_for(lambda: {span.rank for span in client.spans(name)} == {0, 1})
        for rank in running:
            finish(rank)
    wait_for(lambda: {"name": name, "state": "succeeded"}.items() <= job_row(stack, name).items())


def job_row(stack, name):
    return next(job for job in stack.json("jobs") if job["name"] == name)


def test_exported_variables_serve_the_cli_and_the_sdk(job, tmp_path):
    script = f'eval "$("$0" connect compose --project {NAME} --export)"; "$0" jobs; "$1" -c "$2"'
    listing = "import trimtab; print(*(job.name for job in trimtab.Client().jobs()))"
    environment = Shell(TRIMTAB_HOME=str(tmp_path), TRIMTAB_TOKEN="stale").environment
    printed = output_of("sh", "-ec", script, TRIMTAB, sys.executable, listing, env=environment)
    assert printed.count(job) == 2


def test_connect_says_when_nothing_runs(tmp_path):
    words = ["connect", "compose", "--project", f"{NAME}-absent", "--", "true"]
    assert "docker compose up" in Shell(TRIMTAB_HOME=str(tmp_path)).cli(*words, status=1).stderr


def test_the_console_shows_the_job(stack, job):
    headers = {"Authorization": f"Bearer {stack.token()}"}
    request = urllib.request.Request(stack.environment["TRIMTAB_CONSOLE_URL"], headers=headers)
    with urllib.request.urlopen(request) as page:
        assert job.partition("/")[2] in page.read().decode()


@pytest.mark.parametrize("login", [{}, {"Authorization": "Basic dHJpbXRhYjo="}])
def test_prometheus_admits_nobody_without_its_password(login):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(urllib.request.Request(f"{PROMETHEUS}/api/v1/labels", headers=login))


def test_prometheus_has_our_series(compose, stack, client, name):
    def scraped():
        return {each["metric"]["instance"].partition(":")[0] for each in compose.query("up == 1")}

    with ranks(stack, client, name):
        wait_for(lambda: scraped() >= set(SERVICES), seconds=120, pause=1)
        wait_for(lambda: compose.query("trimtab_events_published_total > 0"), seconds=120, pause=1)


def test_the_data_survives_down_and_up(compose, stack, client, job):
    def ends():
        return list(client.events(since_seconds=3600, follow=False, subject=job))

    wait_for(lambda: any("job.ended" in event["type"] for event in ends()))
    before, events = job_row(stack, job), {event["id"] for event in ends()}
    compose("down")
    assert compose("ps", "--all", "--quiet").strip() == ""
    compose.up()
    # With the tokens from before.
    assert job_row(stack, job)["id"] == before["id"]
    wait_for(lambda: {event["id"] for event in ends()} >= events, ignoring=UnavailableError)
