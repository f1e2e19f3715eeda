"""Waiting until the services have no event left to save, publish or handle."""

import json

import nats
import pymongo

from tests.support.waiting import PATIENCE_SECONDS, eventually


async def is_handled(bus):
    """Whether the services have acknowledged all that is in the stream."""
    # Not `consumers_info`, which fails on the null that NATS 2.9 lists for one being deleted.
    listed = json.loads((await bus.request("$JS.API.CONSUMER.LIST.TRIMTAB", timeout=30)).data)
    ours = [each for each in listed["consumers"] if each and each["name"].startswith("trimtab-")]
    return bool(ours) and not any(each["num_pending"] or each["num_ack_pending"] for each in ours)


async def worked_off(stack, seconds=PATIENCE_SECONDS):
    """It asks only what an index answers, so that waiting does not load the store."""
    with pymongo.MongoClient(stack.mongo_url, appname="test") as mongo:
        database = mongo.trimtab
        collections = [database[name] for name in database.list_collection_names()]
        outboxes = [each for each in collections if "outbox.id_1" in each.index_information()]
        # In the order in which an event passes them, so that it cannot slip by.
        stages = [
            (database.brain_records, {"unannounced_at": {"$exists": True}}),
            *((each, {"outbox.id": {"$gt": ""}}) for each in outboxes),
            *((each, {"stream": None}) for each in collections if each.name.endswith("_events")),
        ]

        async def is_done():
            if any(each.find_one(query) for each, query in stages):
                return False
            return await is_handled(bus)

        async with await nats.connect(stack.nats_url) as bus:
            await eventually(is_done, seconds=seconds)
