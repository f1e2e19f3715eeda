import asyncio
from datetime import UTC, datetime

import pytest

from trimtab.errors import InvalidInputError, WrongStateError
from trimtab_runtime.store import Edit, Index
from trimtab_runtime.store.group_commit import GroupCommit


async def test_writes_that_arrive_during_a_commit_share_the_next():
    groups, first_begun, release = [], asyncio.Event(), asyncio.Event()

    async def commit(writes):
        groups.append(writes)
        first_begun.set()
        await release.wait()
        return [ValueError(write) if write == 2 else -write for write in writes]

    commits = GroupCommit(commit)
    calls = [asyncio.create_task(commits.submit(0))]
    await first_begun.wait()
    calls += [asyncio.create_task(commits.submit(write)) for write in (1, 2, 3)]
    release.set()
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert groups == [[0], [1, 2, 3]]
    assert list(map(repr, outcomes)) == ["0", "-1", "ValueError(2)", "-3"]


async def test_a_bad_write_or_a_duplicate_affects_only_its_own_caller(open_store):
    things = open_store().collection("things")
    documents = [{"_id": 1}, {"_id": 1}, {"_id": 2, "size": 2**64}, {"_id": 3}]
    outcomes = await asyncio.gather(*map(things.insert, documents), return_exceptions=True)
    assert isinstance(outcomes.pop(2), InvalidInputError)
    assert outcomes == [True, False, True]
    assert await things.find({}) == [{"_id": 1, "format": 1}, {"_id": 3, "format": 1}]


async def test_readers_that_share_a_query_each_get_a_document_of_their_own(open_store):
    things = open_store().collection("things")
    await asyncio.gather(*(things.insert({"_id": key, "parts": [key]}) for key in "abé"))
    found = await asyncio.gather(*(things.find_one({"_id": key}) for key in "abxéa"))
    found[0]["parts"].clear()
    assert [each and each["parts"] for each in found] == [[], ["b"], None, ["é"], ["a"]]


async def test_concurrent_edits_from_two_replicas_lose_nothing(open_store):
    replicas = [open_store().collection("things") for _ in range(2)]

    async def count_up(stored):
        return Edit({"count": stored["count"] + 1 if stored else 1})

    await asyncio.gather(*(things.edit("one", count_up) for things in replicas for _ in range(20)))
    assert (await replicas[0].find_one({"_id": "one"}))["count"] == 40


async def test_an_edit_does_not_bring_back_a_document_that_was_deleted_meanwhile(open_store):
    things, seen = open_store().collection("things"), []
    await things.insert({"_id": "one", "count": 1})

    async def count_up(stored):
        seen.append(stored and stored["count"])
        await things.delete({"_id": "one"})
        return Edit({"count": 2}) if stored else None

    assert await things.edit("one", count_up) is None
    assert (seen, await things.count({})) == ([1, None], 0)


async def test_an_edit_returns_the_document_as_a_read_does(open_store):
    things = open_store().collection("things")

    async def stamp(stored):
        return Edit({"at": datetime.now(UTC), "pair": (1, 2)})

    for _ in range(2):
        assert await things.edit("one", stamp) == await things.find_one({"_id": "one"})


async def test_migrations_run_at_start_and_an_older_version_refuses_the_result(open_store):
    old = open_store()
    things = old.collection("things", indexes=[Index([("at", 1)], expire_seconds=100)])
    await old.prepare()
    await things.insert({"_id": 1, "mib": 2})

    def to_bytes(document):
        return {"_id": document["_id"], "bytes": document["mib"] * 2**20}

    for _ in range(2):
        new = open_store()
        shorter = Index([("at", 1)], expire_seconds=50)
        things = new.collection("things", indexes=[shorter], migrations=[to_bytes])
        await new.prepare()
        assert await things.find({}) == [{"_id": 1, "bytes": 2**21, "format": 2}]
    with pytest.raises(WrongStateError, match="upgrade Trimtab"):
        await old.prepare()
