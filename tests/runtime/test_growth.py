"""What one rank, job or trial causes does not read all the others. MongoDB's profiler counts."""

import asyncio
from datetime import UTC, datetime, timedelta

import pymongo
import pytest

from tests.optimizer.engine.scripts import grid, states
from tests.runtime import profiler
from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.waiting import eventually, wait_for
from trimtab_protos.trimtab.collector import v1 as api

RANKS = 80


@pytest.fixture
async def reports(stack):
    with linked(stack, api.ReportsStub) as stub:
        yield stub


@pytest.fixture
def database(stack):
    with pymongo.MongoClient(stack.mongo_url) as mongo:
        yield mongo.trimtab


def profiled(database, collection):
    return profiler.profiled(database, {"ns": f"trimtab.{collection}"})


async def at_once(stack, calls):
    """The calls reach the collector together, however slowly this process sends them."""
    with stack.frozen("metrics-collector"):
        sent = asyncio.gather(*calls)
        await asyncio.sleep(0)
    await sent


def returned(operations):
    return sum(each.get("nreturned", 0) for each in operations)


async def test_ranks_that_leave_together_share_their_looks_at_the_run(
    stack, client, database, reports, name
):
    ranks = await ranks_of(reports, name, RANKS)
    with profiled(database, "collector_members") as operations:
        await at_once(stack, (rank.leave() for rank in ranks))
    reads_of_all = {"command.filter.run_id": ranks[0].run_id, "nreturned": RANKS}
    assert 0 < len(operations(reads_of_all)) <= 10
    assert client.job(name).state == "succeeded"


async def test_so_do_the_ranks_that_follow_killed_ones(stack, client, database, reports, name):
    run_id = (await ranks_of(reports, name, RANKS))[0].run_id
    killed_at = datetime.now(UTC)

    async def have_been_silent():
        return datetime.now(UTC) - killed_at > timedelta(seconds=11)

    await eventually(have_been_silent)
    with profiled(database, "collector_members") as operations:
        await at_once(stack, (MadeUpRank(reports, name, run_id, n).join() for n in range(RANKS)))
    reads_of_all = {"command.filter.run_id": run_id, "nreturned": RANKS}
    assert 0 < len(operations(reads_of_all)) <= 10
    run = client.job(name).run
    assert (run.attempt, run.state, run.progress.ranks) == (2, "running", RANKS)
    client.delete_job(name)


async def test_ranks_that_their_launcher_restarts_do_not_each_look_at_the_old_ones(
    client, database, reports, name
):
    run_id = (await ranks_of(reports, name, RANKS))[0].run_id
    with profiled(database, "collector_members") as operations:
        for number in range(RANKS):
            await MadeUpRank(reports, name, run_id, number).join(restarts=1)
    updates = operations({"command.q.run_id": run_id})
    assert updates
    assert sum(each["docsExamined"] for each in updates) <= RANKS
    client.delete_job(name)


async def test_the_charts_of_a_new_attempt_do_not_read_its_launchers_past(
    stack, client, database, reports, name
):
    async def memory():
        charts = await views.get_charts(api.GetChartsRequest(launcher.run_id))
        return max(charts.roles[0].memory_bytes.peak)

    launcher = await MadeUpRank(reports, name).join(as_launcher=True)
    with linked(stack, api.JobViewsStub) as views:
        for _ in range(30):
            await launcher.report([], memory=900)
        assert await memory() == 900
        with profiled(database, "collector_batches") as operations:
            await MadeUpRank(reports, name, launcher.run_id).join(restarts=1)
            await launcher.report([], memory=5)
            assert await memory() == 5
    reads = [each for each in operations() if launcher.id in str(each)]
    assert 0 < returned(reads) < 10
    client.delete_job(name)


async def test_a_list_of_running_jobs_reads_their_members_together(client, database, reports, name):
    jobs = [await MadeUpRank(reports, f"{name}-{number}").join() for number in range(20)]
    with profiled(database, "collector_members") as operations:
        listed = [job for job in client.jobs() if job.name.startswith(name)]
    assert [job.run.progress.ranks for job in listed] == [1] * 20
    reads = [str(each["command"]) for each in operations()]
    assert 0 < sum(any(job.run_id in read for job in jobs) for read in reads) <= 2
    await asyncio.gather(*(job.leave() for job in jobs))


async def test_a_switch_that_waits_for_its_steps_costs_no_query_of_its_own(client, database, job):
    client.trace_on(job, steps=5, wait_seconds=0)
    uid = client.job(job).uid
    with profiled(database, "switch_ranks") as operations:
        wait_for(lambda: len(operations({"command.filter.job_uid.$in": uid})) > 2)
    assert not operations({"command.filter.job_uid": uid})
    client.delete_job(job)


def test_a_slow_first_trial_does_not_have_a_follower_read_the_later_ones_again(
    client, database, tmp_path
):
    count, gate = 60, tmp_path / "open"
    script = f"while [ {{x}} = 1 ] && [ ! -e {gate} ]; do sleep 0.05; done; echo y={{x}}"
    started = grid(client, ["sh", "-c", script], count, parallel=2, wait=False)
    ours = {"command.filter.experiment_uid": started.uid}
    with profiled(database, "optimizer_trials") as operations:
        for experiment in client.watch_experiment(started.name):
            if not gate.exists() and states(experiment)[1:] == ["succeeded"] * (count - 1):
                pages = operations(ours)
                gate.touch()
    assert states(experiment) == ["succeeded"] * count
    # A poll reads the first trial by itself once five lie after it, and else only what is new.
    assert count <= returned(pages) <= count + 6 * len(pages)
