"""Old steps, spans and samples expire, and what was made of them stays."""

from datetime import UTC, datetime, timedelta

import pytest
from pymongo import MongoClient

from tests.support.reports import MadeUpRank, linked
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from trimtab_protos.trimtab.collector import v1 as api

GIB = 2**30


def grow_older(database, days):
    """Move back every time by which a document expires."""
    for name in database.list_collection_names():
        for index in database[name].index_information().values():
            if "expireAfterSeconds" in index:
                field = index["key"][0][0]
                earlier = {"$subtract": [f"${field}", days * 86_400_000]}
                query = {field: {"$lt": datetime.now(UTC) + timedelta(minutes=1)}}
                database[name].update_many(query, [{"$set": {field: earlier}}])


@pytest.mark.server
async def test_charts_and_advice_outlive_the_samples_until_their_own_time(tmp_path):
    days = {"TRIMTAB_SERIES_RETENTION_DAYS": "3", "TRIMTAB_HISTORY_RETENTION_DAYS": "30"}
    with (
        Stack(tmp_path, **days) as stack,
        MongoClient(stack.mongo_url) as mongo,
        stack.client() as client,
    ):
        mongo.admin.command("setParameter", ttlMonitorSleepSecs=1)
        database = mongo["trimtab"]
        with linked(stack, api.ReportsStub) as reports:
            rank = await MadeUpRank(reports, "old/job", age_seconds=100).join(memory=8 * GIB)
            await rank.report([1.0] * 100, memory=2 * GIB)
            await rank.leave()
        # Nobody has asked for the charts: the collector makes them by itself, crash or no crash.
        stack.kill("metrics-collector")
        wait_for(database["collector_rollups"].find_one)
        wait_for(database["brain_histories"].find_one)
        # Its last review would make its diagnosis state young again.
        wait_for(lambda: database["collector_cases"].find_one({"is_closed": True}))
        advised = client.advise("old/job").memory_bytes
        assert 2 * GIB < advised < 8 * GIB

        grow_older(database, days=4)
        wait_for(lambda: database["collector_batches"].find_one() is None, seconds=90)
        with linked(stack, api.JobViewsStub) as views:
            charts = await views.get_charts(api.GetChartsRequest(rank.run_id))
        assert charts.step_seconds.mean == [1.0] * 100
        assert charts.roles[0].memory_bytes.peak == [2 * GIB]
        assert client.advise("old/job").memory_bytes == advised

        grow_older(database, days=27)
        for name in ("collector_rollups", "collector_cases", "brain_histories"):
            wait_for(lambda name=name: database[name].find_one() is None)
        assert [job.state for job in client.jobs()] == ["succeeded"]
