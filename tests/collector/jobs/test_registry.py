"""The collector's API with awkward sequences: repeats, restarts, silence and bad reports."""

import asyncio
import itertools
import uuid
from datetime import UTC, datetime, timedelta

import pymongo
import pytest

from tests.support.waiting import eventually
from trimtab import AsyncClient
from trimtab.errors import InvalidInputError, NotFoundError
from trimtab_collector.jobs.summary import outcome_of, usage_of
from trimtab_core.rpc.discovery import COLLECTOR, split_address
from trimtab_core.rpc.link import Link
from trimtab_protos.trimtab.collector import v1 as api


class Run:
    """Plays the members of one run."""

    def __init__(self, stack, job):
        self.job, self.id = job, str(uuid.uuid4())
        address = split_address(stack.address("metrics-collector"), "address")
        self.link = Link(COLLECTOR, stack.token, address=address)
        self.client = stack.client(client_type=AsyncClient)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        self.link.close()
        await self.client.close()

    async def call(self, method, request):
        with self.link.call(api.ReportsStub) as collector:
            return await getattr(collector, method)(request)

    async def join(self, *, restarts=0, age_seconds=0, **fields):
        member = api.Member(**{"id": str(uuid.uuid4()), "owner": True, **fields})
        await self.call(
            "join", api.JoinRequest(self.job, self.id, member, [], restarts, age_seconds)
        )
        return member.id

    async def report(self, member, sequence=1, **fields):
        await self.call("report", api.ReportRequest(member, sequence, **fields))

    async def leave(self, member, exit_code=0, oom_killed=False):
        await self.call("leave", api.LeaveRequest(member, exit_code, oom_killed))

    async def stored(self):
        return (await self.client.job(self.job)).run

    async def events(self):
        found = self.client.events(
            since_seconds=600, follow=False, event_type="job", subject=self.job
        )
        return [event["type"] async for event in found]


@pytest.fixture
async def run(stack, name):
    async with Run(stack, name) as playing:
        yield playing


async def test_many_members_at_once_make_one_run_that_starts_and_ends_once(run):
    members = await asyncio.gather(*(run.join(rank=rank) for rank in range(40)))
    await run.join(id=members[0], rank=0)
    await asyncio.gather(*map(run.leave, members[1:]))
    assert (await run.stored()).state == "running"
    await asyncio.gather(run.leave(members[0]), run.leave(members[0]))
    await run.join(id=members[0], rank=0)
    stored = await run.stored()
    assert (stored.state, stored.attempt, stored.progress.ranks) == ("succeeded", 1, 40)

    async def are_announced(*types):
        return await run.events() == [*types]

    await eventually(lambda: are_announced("job.started", "job.ended"))
    await run.client.delete_job(run.job)
    await eventually(lambda: are_announced("job.deleted"))
    with pytest.raises(NotFoundError):
        await run.report(members[0])


async def test_a_repeated_or_late_report_changes_nothing(run):
    member = await run.join(rank=0)
    for sequence in (1, 2, 2, 1):
        batch = api.Batch(steps=api.Steps([sequence], [0], [5]))
        await run.report(member, sequence, batch=batch, counters=api.Counters(steps=sequence))
    assert [step.number async for step in run.client.steps(run.job)] == [1, 2]
    assert (await run.stored()).progress.steps == 2


async def test_usage_goes_by_role_and_the_outcome_shows_the_cause(run):
    keep_open = await run.join()
    for role, peak in (("worker", 5), ("worker", 7), ("ps", 9)):
        member = await run.join(role=role)
        await run.report(member, usage=api.Usage(seconds=2, cpu_seconds=1, memory_peak_bytes=peak))
        await run.leave(member, 137 if role == "ps" else 1, oom_killed=role == "ps")
    await run.leave(keep_open)
    stored = await run.stored()
    assert (stored.state, stored.exit_code) == ("oom_killed", 137)
    assert [(u.role, u.count, u.memory_peak_bytes, u.oom_killed) for u in stored.usage] == [
        ("ps", 1, 9, True),
        ("worker", 2, 7, False),
    ]


async def test_ranks_that_torchrun_restarts_begin_an_attempt_that_their_launcher_ends(run):
    launcher = await run.join()
    for restarts in (0, 1):
        await asyncio.gather(*(run.join(rank=n, owner=False, restarts=restarts) for n in range(3)))
    await run.leave(launcher)
    stored = await run.stored()
    assert (stored.attempt, stored.state) == (2, "succeeded")
    assert [member.state for member in await run.client.members(run.id)] == ["succeeded"] * 4


async def test_each_listed_run_has_the_live_figures_of_its_own_latest_attempt(stack, run):
    async with Run(stack, f"{run.job}-restarted") as restarted:
        for each, restarts, steps in ((run, 0, 3), (restarted, 0, 90), (restarted, 1, 7)):
            for rank in range(2):
                member = await each.join(rank=rank, restarts=restarts)
                await each.report(member, counters=api.Counters(steps=steps, spans=steps))
    listed = [job.run for job in await run.client.jobs() if job.name.startswith(run.job)]
    figures = [(each.attempt, each.progress.steps, each.progress.spans) for each in listed]
    assert figures == [(1, 3, 6), (2, 7, 14)]


async def test_a_run_that_reports_late_does_not_displace_a_later_one(stack, run):
    await run.join()
    async with Run(stack, run.job) as earlier:
        await earlier.join(age_seconds=600)
    assert [each.id for each in await run.client.runs(run.job)] == [run.id, earlier.id]
    assert (await run.stored()).id == run.id


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"usage": api.Usage(cpu_seconds=float("nan"))}, "usage.cpu_seconds"),
        ({"counters": api.Counters(spans=2**63 - 1)}, "counters.spans"),
        ({"batch": api.Batch(steps=api.Steps([1, 2], [1], [1]))}, "batch.steps"),
        ({"batch": api.Batch(spans=api.Spans([], [0], [1], [1], [1], [1]))}, "batch.spans.label"),
    ],
)
async def test_a_report_that_could_not_be_read_back_is_refused(run, fields, named):
    with pytest.raises(InvalidInputError, match=named):
        await run.report(await run.join(), **fields)


async def test_a_silent_run_is_lost_until_it_speaks_and_a_long_one_publishes_usage(stack, run):
    member, sequences = await run.join(), itertools.count(1)

    async def keeps_publishing_usage():
        await run.report(member, next(sequences), usage=api.Usage(seconds=1))
        return (await run.events()).count("job.usage") > 1

    async def is_lost():
        return (await run.stored()).state == "lost" and "job.ended" in await run.events()

    # Every replica's watchdog looks at every run, and this one's is impatient.
    with stack.replica("metrics-collector", "--lost-after-seconds=5", "--usage-event-seconds=1"):
        await eventually(keeps_publishing_usage)
        await eventually(is_lost)
    await run.report(member, next(sequences))
    stored = await run.stored()
    assert (stored.state, stored.attempt, stored.ended_at) == ("running", 1, None)


async def test_a_join_that_a_crash_cut_short_is_finished_by_its_repeat(stack, run):
    async def has_been_judged():
        return (await later.stored()).state == "failed"

    async with Run(stack, f"{run.job}-later") as later:
        member, other = await run.join(), await later.join()
        with pymongo.MongoClient(stack.mongo_url) as server:
            a_while_ago = {"changed_at": datetime.now(UTC) - timedelta(seconds=10)}
            server.trimtab.collector_runs.update_one({"_id": run.id}, {"$set": a_while_ago})
            server.trimtab.collector_members.delete_one({"_id": member})
            # Only the watchdog can notice this, and it looks at the earlier run first.
            ending = {"$set": {"state": "failed"}}
            server.trimtab.collector_members.update_one({"_id": other}, ending)
        await eventually(has_been_judged)
    await run.join(id=member)
    stored = await run.stored()
    assert (stored.state, stored.attempt) == ("running", 1)


async def test_a_launcher_that_follows_a_killed_one_begins_the_next_attempt(run):
    await run.join()
    (killed,) = await run.client.members(run.id)

    async def has_been_silent():
        return datetime.now(UTC) - killed.seen_at > timedelta(seconds=11)

    await eventually(has_been_silent)
    await run.leave(await run.join())
    stored = await run.stored()
    assert (stored.attempt, stored.state) == (2, "succeeded")


def test_a_lost_launcher_whose_place_was_taken_at_once_does_not_decide_the_outcome():
    then, later = datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 2, tzinfo=UTC)
    lost = api.Member(owner=True, host="a", state="lost", joined_at=then, seen_at=then)
    for host, expected in (("a", "succeeded"), ("b", "lost")):
        other = api.Member(owner=True, host=host, state="succeeded", joined_at=later, seen_at=later)
        assert outcome_of([lost, other]).state == expected


def test_a_launcher_that_has_used_nothing_yet_is_summed_as_zero():
    (role,) = usage_of([api.Member(owner=True, usage=api.Usage())])
    assert (role.count, role.gpu_memory_peak_bytes) == (1, 0)
