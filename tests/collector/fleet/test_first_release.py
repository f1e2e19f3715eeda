"""Runs that the first release stored are counted, though it kept no ledger."""

import pytest

from tests.support import ROOT
from tests.support.stack import Stack
from tests.support.waiting import wait_for

pytestmark = pytest.mark.server
CENTURY = 100 * 365 * 86400


def test_every_stored_job_has_its_hours(tmp_path):
    stack = Stack(tmp_path / "home")
    stack.cli("restore", ROOT / "tests/cli/backup/stored/0.1.0.zip")
    with stack, stack.client() as client:
        wait_for(lambda: not client.fleet().notes)
        rows = {row.name: row for row in client.fleet(since_seconds=CENTURY, by="job").rows}
        runs = {job.name: client.runs(job.name) for job in client.jobs()}
    assert rows.keys() == runs.keys() != set()
    for job, own in runs.items():
        seconds = sum(role.seconds * role.count for run in own for role in run.usage)
        assert rows[job].core_hours * 3600 >= 0.99 * seconds > 0
        if all(run.state in ("failed", "oom_killed") for run in own):
            assert rows[job].wasted_hours > 0
