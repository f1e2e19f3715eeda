"""A trial of a job that has a history adds nothing to it, however the trial ends."""

from tests.settings.jobs import SUPERVISOR, killed_halfway, script
from tests.support.stack import TRIMTAB

NAMES_ITSELF = """
import os, sys, time, trimtab
job = trimtab.init(sys.argv[1])
for step in range(int(sys.argv[2])):
    with job.step():
        time.sleep(0.002)
    if step == 20:
        print("halfway", os.getpid(), flush=True)
"""


def test_a_trial_enters_no_history(stack, client, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = [*script(NAMES_ITSELF), name]
    launched = ["run", "--name", name, "--", *job]
    stack.cli(*launched, "10")
    # The first finishes by itself, and the second is stopped.
    for command in ([*job, "10"], [TRIMTAB, *launched, "1000000"]):
        with stack.spawn(*SUPERVISOR, "--steps=15", "--", *command) as supervisor:
            assert supervisor.wait() == 0
    for victim in ("supervisor", "job"):
        killed_halfway([*job, "1000000"], victim, spawn=stack.spawn)
    stack.cli(*launched, "10")
    assert [run.state for run in client.runs(name)] == ["succeeded"] * 2
    assert "default/trial" not in [each.name for each in client.jobs()]
