"""Starting ranks, and asking what they have reported."""

import json
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError, UnavailableError

TRAINER = (sys.executable, "-P", str(Path(__file__).with_name("trainer.py")))


@contextmanager
def ranks(stack, client, job, count=1, *, world_size=None, env=None):
    """Running ranks of one run, all connected to switch-service."""
    shared = {
        "TRIMTAB_JOB": job,
        "TRIMTAB_RUN_ID": str(uuid.uuid4()),
        "WORLD_SIZE": str(world_size or count),
        **(env or {}),
    }
    with ExitStack() as running:
        processes = [
            running.enter_context(stack.spawn(*TRAINER, env={**shared, "RANK": str(rank)}))
            for rank in range(count)
        ]
        wait_until_connected(client, job, count)
        yield processes


def wait_until_connected(client, job, count):
    # A service that has just been rolled out may be slow to reach the collector.
    wait_for(
        lambda: len(client.trace_status(job).applied_ranks) == count,
        ignoring=(NotFoundError, UnavailableError),
    )


def finish(process):
    """End a trainer, and return what it says of itself."""
    output, _ = process.communicate("")
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


def last_steps(client, job):
    members = client.members(client.job(job).id)
    return {m.rank: m.counters.last_step for m in members if m.counters and m.rank is not None}


def wait_for_steps(client, job, more=5):
    """Return each rank's last step, from a report that was made wholly after this call."""
    for _ in range(2):
        before = wait_for(lambda: last_steps(client, job))
        wait_for(
            lambda before=before: all(
                step >= before.get(rank, 0) + more for rank, step in last_steps(client, job).items()
            )
        )
    return last_steps(client, job)
