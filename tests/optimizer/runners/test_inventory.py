"""The record of what runs have put in a cluster."""

import asyncio
import uuid

from trimtab_experiments.workload import Pod, Workload
from trimtab_optimizer.runners.kubernetes.inventory import Inventory
from trimtab_runtime.store import Store


async def test_two_drivers_that_start_one_run_give_its_objects_the_same_mark(stack):
    database = f"test_{uuid.uuid4().hex}"
    stores = [Store(stack.mongo_url, database, prefix="test", service_name="test") for _ in "ab"]
    stale, current = (Inventory(store, kubernetes=None, restore=None) for store in stores)
    try:
        for number in range(20):
            workload = Workload("team/trial", "uid", Pod([]), run_number=number)
            marks = await asyncio.gather(stale.open(workload, []), current.open(workload, []))
            assert marks == [await current.open(workload, [])] * 2
        assert await current.keep_only("uid", ["team/trial"]) == {"team/trial": 19}
    finally:
        for store in stores:
            store.close()
