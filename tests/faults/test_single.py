"""One of each process: every kind of fault for every role, and proof that the audit can fail."""

import asyncio
import re
import subprocess
from datetime import UTC, datetime

import nats
import pymongo
import pytest

from tests.faults.campaign import Campaign
from tests.faults.installation import Installation
from tests.faults.schedule import each_cut, seeded_rounds
from tests.faults.workloads.experiments import SCRIPT, Experiments
from tests.faults.workloads.incidents import Incidents
from tests.faults.workloads.tokens import Tokens
from tests.support.waiting import wait_for

pytestmark = pytest.mark.server
_DROPPED = ("job.ended", "switch.changed", "metrics.persisted", "trial.finished")


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("single"), replicated=False) as installation:
        done = Campaign(installation)
        done.run([*each_cut(), *seeded_rounds(1, 19, replicated=False, long_share=0)])
        yield done


def test_nothing_is_lost_or_repeated(campaign):
    assert campaign.lasting_problems() == []


def test_the_audit_finds_each_kind_of_damage(campaign):
    """Last, because it spoils the installation."""
    installation = campaign.installation
    with pymongo.MongoClient(installation.mongo_url) as server:
        _damage_the_store(server.trimtab)
        _damage_the_tokens(server.trimtab, campaign.workloads[Tokens])
    _damage_the_messages(campaign.workloads[Incidents])
    asyncio.run(_drop_events(installation.nats_url))
    with installation.client() as client:
        client.trace_on("faults/switched-0", "FP", wait_seconds=0)
    evidence = campaign.workloads[Experiments].evidence
    subprocess.run(["sh", "-c", SCRIPT, evidence, "faults/search-0", "1"], check=True)

    def once_every_service_has_heard():
        found = "\n".join(campaign.problems())
        return len(re.findall(r"tokens that work at .*: 1 unknown", found)) == 4 and found

    problems = wait_for(once_every_service_has_heard)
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
        r"^tokens that work at .*: 1 missing",
        r"^records of CreateToken: 1 missing",
        r"^records of RevokeToken: 1 missing",
        r"^the fleet's jobs: 1 missing",
        r"^core-hours of counted/job-0: 16\.",
        r"^core-hours of the total by host",
        r"^delivered incidents: 1 missing",
        r"^ids of an incident: 1 repeated",
        r"^incidents of an id: 1 repeated",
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
    accounts, now = database.collector_accounts, datetime.now(UTC)
    twice = accounts.find_one({"job": "counted/job-0"})
    accounts.insert_one({**twice, "_id": "a copy", "changed_at": now})
    accounts.update_many({"job": "counted/job-1"}, {"$set": {"job": "a/b", "changed_at": now}})


def _damage_the_tokens(database, ledger):
    live, revoked = min(ledger.secrets.keys() - ledger.revoked), min(ledger.revoked)
    now = datetime.now(UTC)
    for name, revoked_at in ((live, now), (revoked, None)):
        change = {"$set": {"revoked_at": revoked_at, "changed_at": now}, "$inc": {"revision": 1}}
        database.shared_tokens.update_one({"_id": name}, change)
    database.shared_changes.delete_many({"subject": {"$regex": f"^{revoked}( |$)"}})


def _damage_the_messages(ledger):
    """One message is lost, and another comes again under the first one's id."""
    taken = ledger.receiver.taken
    lost = taken[0]
    taken[:] = [each for each in taken if each["id"] != lost["id"]]
    ledger.arrived.append({**taken[0], "id": lost["id"]})


async def _drop_events(url):
    connection = await nats.connect(url)
    for event_type in _DROPPED:
        await connection.jetstream().purge_stream("TRIMTAB", subject=f"trimtab.{event_type}.>")
    await connection.close()
