"""What the tests under the real Slurm cannot bring about."""

import json
import os
import socket

import pytest

from tests.support.stack import Shell
from trimtab_cli.launch.post_mortem.stops import reason_in
from trimtab_cli.local.supervisor import take_lock
from trimtab_core import slurm
from trimtab_core.allocation import add_allocation
from trimtab_core.home import Home
from trimtab_protos.trimtab.collector.v1 import JoinRequest, Member, Resources

ON_A_NODE = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("fields", "now", "cause", "is_final"),
    [
        ({"JobState": "COMPLETING", "Reason": "NodeDown", "Restarts": "2"}, 100, None, True),
        ({"JobState": "COMPLETING", "Restarts": "1"}, 7190, "cancelled", True),
        ({"PreemptTime": "90"}, 100, "preempted", False),
        ({}, 7000, "timed_out", False),
        ({}, 100, "cancelled", False),
    ],
)
def test_the_reason_for_a_sigterm(fields, now, cause, is_final):
    job = {"JobState": "RUNNING", "StartTime": "1", "EndTime": "7200", "PreemptTime": "None"}
    reason = reason_in(job | fields, {"StartTime": "1", "TimeLimit": "UNLIMITED"}, 1, now)
    assert (reason.cause, reason.is_final) == (cause, is_final)


def test_a_later_slurm_gives_the_time_limit_and_the_users_request_stays():
    request = JoinRequest(member=Member(owner=True, requested=Resources(memory_bytes=5)))
    times = {"SLURM_JOB_START_TIME": "1800000000", "SLURM_JOB_END_TIME": "1800000600"}
    add_allocation(request, ON_A_NODE | times | {"SLURM_MEM_PER_NODE": "1"})
    assert request.allocation.time_limit_seconds == 600
    assert request.member.requested == Resources(8, 5)


def test_variables_that_were_copied_from_another_node_do_not_name_this_one():
    assert slurm.host_name(ON_A_NODE | {"SLURM_TASK_PID": str(os.getppid())}) == "n1"
    assert slurm.host_name(ON_A_NODE | {"SLURM_TASK_PID": str(2**23)}) == socket.gethostname()


def test_services_on_another_machine_of_the_home_are_used_only_if_shared(tmp_path):
    home, shell = Home(tmp_path), Shell(TRIMTAB_HOME=str(tmp_path))
    home.run.mkdir()
    state = {"host": "login-2", "machine": "another", "phase": "ready", "pid": 2**23}
    with take_lock(home.lock_file, 1):
        home.state_file.write_text(json.dumps(state))
        assert "run on login-2" in shell.cli("jobs", status=1).stderr
        assert "run on login-2" in shell.cli("run", "--", "true").stderr
        home.state_file.write_text(json.dumps(state | {"is_shared": True}))
        assert home.state()["phase"] == "ready"
        assert "run on login-2" in shell.cli("down", status=1).stderr


def test_services_are_not_shared_at_an_address_that_names_no_machine(tmp_path):
    shell = Shell(TRIMTAB_HOME=str(tmp_path), TRIMTAB_SHARE="0.0.0.0")
    assert "TRIMTAB_SHARE" in shell.cli("up", "--detach", status=2).stderr
