"""Leadership among real processes, which are stopped, killed and frozen."""

import os
import signal
import sys
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.stack import free_port
from tests.support.waiting import wait_for
from trimtab_runtime.store import leases

# Far longer than a test may take, so a handover proves that nobody waited for the lease's end.
FOREVER = 3600


@pytest.fixture
def start(stack, tmp_path):
    """Starts replicas, which write to one journal when they begin and end leading."""
    database = f"test_{uuid.uuid4().hex}"
    servers = {"TRIMTAB_MONGO_URL": stack.mongo_url, "TRIMTAB_NATS_URL": stack.nats_url}
    (tmp_path / "journal").touch()

    def start_one(lease_seconds):
        command = [sys.executable, Path(__file__).with_name("leading_service.py")]
        command += ["--grpc-port", free_port(), "--http-port", free_port()]
        command += ["--mongo-database", database, "--lease-seconds", lease_seconds]
        process = running.enter_context(stack.spawn(*command, env=servers, cwd=tmp_path))
        wait_for(lambda: f"{process.pid} serves" in journal(tmp_path))
        return process

    with ExitStack() as running:
        yield start_one


def journal(folder):
    return (folder / "journal").read_text().splitlines()


def turns(folder):
    return [line for line in journal(folder) if not line.endswith("serves")]


def test_the_lead_passes_at_once_when_the_leader_stops_or_is_killed(start, tmp_path):
    first = start(FOREVER)
    wait_for(lambda: turns(tmp_path))
    second = start(FOREVER)
    first.terminate()
    wait_for(lambda: f"{second.pid} begins" in turns(tmp_path))
    third = start(FOREVER)
    second.kill()
    wait_for(lambda: f"{third.pid} begins" in turns(tmp_path))
    assert turns(tmp_path) == [
        f"{first.pid} begins",
        f"{first.pid} ends",
        f"{second.pid} begins",
        f"{third.pid} begins",
    ]


def test_a_frozen_leader_is_replaced_and_gives_way_as_it_thaws(start, tmp_path):
    first = start(3)
    wait_for(lambda: turns(tmp_path))
    os.kill(first.pid, signal.SIGSTOP)
    second = start(15)
    wait_for(lambda: f"{second.pid} begins" in turns(tmp_path))
    os.kill(first.pid, signal.SIGCONT)
    wait_for(lambda: turns(tmp_path)[-2:] == [f"{second.pid} begins", f"{first.pid} ends"])
    second.terminate()
    wait_for(lambda: turns(tmp_path)[-2:] == [f"{second.pid} ends", f"{first.pid} begins"])


def test_a_lease_that_ran_out_during_a_stall_is_left_to_its_holder_for_a_while(monkeypatch):
    claimant = leases.Claimant(timedelta(seconds=15))

    def takes_at(second):
        monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=lambda: second))
        return claimant.may_take("elsewhere/1/1", datetime.now(UTC))

    assert [second for second in (*range(8), *range(20, 28)) if takes_at(second)] == [6, 7, 26, 27]
