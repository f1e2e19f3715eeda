"""One of each process: every kind of fault for every role, and proof that the audit can fail."""

import asyncio
import re
import subprocess

import nats
import pymongo
import pytest

from tests.faults.campaign import Campaign
from tests.faults.installation import Installation
from tests.faults.schedule import seeded_rounds
from tests.faults.workloads.experiments import SCRIPT, Experiments

pytestmark = pytest.mark.server
_DROPPED = ("job.ended", "switch.changed", "metrics.persisted", "trial.finished")


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("single"), replicated=False) as installation:
        done = Campaign(installation)
        done.run(seeded_rounds(1, 19, replicated=False, long_share=0))
        yield done


def test_nothing_is_lost_or_repeated(campaign):
    assert campaign.lasting_problems() == []


def test_the_audit_finds_each_kind_of_damage(campaign):
    """Last, because it spoils the installation."""
    installation = campaign.installation
    with pymongo.MongoClient(installation.mongo_url) as server:
        _damage_the_store(server.trimtab)
    asyncio.run(_drop_events(installation.nats_url))
    with installation.client() as client:
        client.trace_on("faults/switched-0", "FP", wait_seconds=0)
    evidence = campaign.workloads[Experiments].evidence
    subprocess.run(["sh", "-c", SCRIPT, evidence, "faults/search-0", "1"], check=True)
    problems = "\n".join(campaign.problems())
    for expected in (
        r"^steps: \d+ missing",
        r"^steps: \d+ repeated",
        r"^spans: \d+ missing",
        r"^the SDK's steps: \d+ missing",
        r"^Brain's samples: 1 missing",
        r"^attributions: 1 missing",
        r"^changes of faults/switched-0: 1 unknown",
        r"^runs that brain-service heard of: 1 missing",
        *(rf"^{event}.*: \d+ missing" for event in (*_DROPPED, "events that were heard")),
        r"^a subscriber of faults/switched-0 holds",
        r"^trial \('faults/search-0', 1\) ran 2 times",
    ):
        assert re.search(expected, problems, re.MULTILINE), f"{expected} is not in:\n{problems}"


def _damage_the_store(database):
    batches = database.collector_batches
    batches.delete_one({"job": "faults/run-0"})
    batches.insert_one({**batches.find_one({"job": "faults/run-1"}), "_id": "a copy"})
    batches.delete_many({"job": "faults/trainer"})
    database.brain_records.update_one({"_id": "dlrover-0-0"}, {"$pop": {"samples": -1}})
    database.brain_histories.delete_one({"_id": "faults/run-0"})
    database.collector_claims.delete_one({})


async def _drop_events(url):
    connection = await nats.connect(url)
    for event_type in _DROPPED:
        await connection.jetstream().purge_stream("TRIMTAB", subject=f"trimtab.{event_type}.>")
    await connection.close()
