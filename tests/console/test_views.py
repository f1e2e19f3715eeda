"""The read side: searching and paging, roll-ups, importance and the latest events."""

import asyncio
import json
import math
import random

import numpy as np
import pytest
from grpclib import GRPCError
from hypothesis import given
from hypothesis import strategies as st
from pymongo import MongoClient

from tests.support.reports import MadeUpRank, linked, ranks_of
from tests.support.waiting import eventually
from trimtab_collector.views.grid import Grid
from trimtab_core.rpc.discovery import OPTIMIZER
from trimtab_optimizer.tuning.decisions.importance import importance_of
from trimtab_protos.trimtab.collector import v1 as api
from trimtab_protos.trimtab.operations import v1 as operations
from trimtab_protos.trimtab.optimizer import v1 as optimizer


@pytest.fixture
async def reports(stack):
    with linked(stack, api.ReportsStub) as stub:
        yield stub


@pytest.fixture
async def views(stack):
    with linked(stack, api.JobViewsStub) as stub:
        yield stub


POSITIONS = st.integers(-50, 50) | st.integers(-(2**63), 2**63 - 1)
POINTS = st.lists(st.tuples(st.integers(0, 40), POSITIONS, st.integers(0, 1000)), min_size=1)


@given(st.lists(POINTS, min_size=1, max_size=5), st.booleans())
def test_a_grid_holds_the_means_and_peaks_of_what_was_added_in_any_pieces(pieces, sliding):
    grid = Grid(4, 8, sliding=sliding)
    for piece in pieces:
        rows, columns, values = (np.array(column) for column in zip(*piece, strict=True))
        grid.add(rows, columns, values.astype(float))
        dumped, grid = grid.dump(), Grid(4, 8, sliding=sliding)
        grid.load(dumped)
    cells = {}
    for row, column, value in (point for piece in pieces for point in piece):
        at = (column >> grid.columns.shift) - grid.columns.first
        if at >= 0 or not sliding:
            cells.setdefault(((row >> grid.rows.shift) - grid.rows.first, at), []).append(value)
    assert grid.rows.size <= 4
    assert grid.columns.size <= 8
    assert np.count_nonzero(~np.isnan(grid.means())) == len(cells)
    for at, values in cells.items():
        assert (grid.means()[at], grid.peaks()[at]) == (pytest.approx(np.mean(values)), max(values))


async def test_a_long_run_is_thinned_and_keeps_its_one_slow_step(reports, views, name):
    rank = await MadeUpRank(reports, name).join()
    for batch in range(12):
        await rank.report([3.0 if (batch, n) == (4, 0) else 0.1 for n in range(1000)])
        if batch % 5 == 0:
            await views.get_charts(api.GetChartsRequest(rank.run_id))
    await rank.leave()
    charts = await views.get_charts(api.GetChartsRequest(rank.run_id))
    whole, latest = charts.step_seconds, charts.latest_step_seconds
    assert (whole.start, whole.width, len(whole.mean)) == (0, 64, 188)
    assert [n for n, peak in enumerate(whole.peak) if peak > 1] == [4001 // 64]
    assert whole.mean[4001 // 64] == pytest.approx((3 + 63 * 0.1) / 64)
    assert (latest.start, latest.width, len(latest.mean)) == (12_000 - 255, 1, 256)


async def test_a_repeated_report_counts_once_on_any_replica(stack, reports, views, name):
    rank = await MadeUpRank(reports, name).join()
    request = api.GetChartsRequest(rank.run_id)
    first = rank.next_report([0.1] * 301, gap_seconds=0.05)
    await reports.report(first)
    await views.get_charts(request)
    await reports.report(first)
    rank.sequence += 10**12
    await rank.report([0.3] * 99, gap_seconds=0.05)
    await rank.leave()
    with (
        stack.replica("metrics-collector") as (_, address),
        linked(stack, api.JobViewsStub, address=address) as other,
    ):
        answers = await asyncio.gather(*(v.get_charts(request) for v in (views, other) * 3))
    assert len(set(map(bytes, answers))) == 1
    # The time between steps counts in the line, across reports too, and not in the heat map.
    assert answers[0].step_seconds.mean[150:152] == pytest.approx([0.15, 0.35])
    assert answers[0].ranks[0].seconds.mean[75] == pytest.approx(0.2)


async def test_one_slow_rank_among_many_stands_out(reports, views, name):
    ranks = await ranks_of(reports, name, 150)
    await asyncio.gather(*(r.report([0.5 if r.rank == 77 else 0.1] * 4) for r in ranks))
    charts = await views.get_charts(api.GetChartsRequest(ranks[0].run_id))
    slow = [(r.first_rank, r.last_rank) for r in charts.ranks if r.seconds.mean[0] > 0.49]
    assert (len(charts.ranks), charts.ranks[-1].last_rank, slow) == (19, 149, [(72, 79)])
    assert charts.roles[0].memory_bytes.peak[0] == 2**30
    await asyncio.gather(*(rank.leave() for rank in ranks))


async def test_a_restart_and_a_delete_begin_afresh(stack, client, reports, views, name):
    async def step_times(rank, seconds):
        await rank.report([seconds])
        await rank.leave(1)
        return (await views.get_charts(api.GetChartsRequest(rank.run_id))).step_seconds.mean

    first = await MadeUpRank(reports, name).join()
    assert await step_times(first, 1) == [1]
    assert await step_times(await MadeUpRank(reports, name, first.run_id).join(), 2) == [2]
    client.delete_job(name)
    assert await step_times(await MadeUpRank(reports, name, first.run_id).join(), 4) == [4]


async def test_jobs_are_found_by_the_beginnings_of_words_and_paged(client, reports, views, name):
    word = "".join(random.choices("abcdefgh", k=12))
    names = [f"Team-{word}/Llama{n}b.ünï" for n in (7, 13, 70, 405, 8)]
    for number, job in enumerate(names):
        await (await MadeUpRank(reports, job).join()).leave(number % 2)

    async def found(text, **more):
        request, pages = api.SearchJobsRequest(text, page_size=2, **more), []
        while not pages or request.page_token:
            reply = await views.search_jobs(request)
            pages.append([row.job for row in reply.rows])
            request.page_token = reply.next_page_token
        return pages

    assert await found(word[:9].upper()) == [names[:2:-1], names[2:0:-1], names[:1]]
    assert await found(f"{word} LLAMA7 Ü") == [[names[2], names[0]]]
    assert await found(word, only="troubled") == [[names[3], names[1]]]
    assert await found(word[1:]) == await found(".*") == await found(word, only="running") == [[]]
    client.delete_job(names[2])
    assert await found(f"{word} 7") == [[names[0]]]
    with pytest.raises(GRPCError, match="page_token"):
        await found("", page_token="[1]")


async def test_a_search_reads_little_more_than_its_page(stack, reports, views, name):
    ranks = [MadeUpRank(reports, f"{name}-{n}") for n in range(120)]
    await asyncio.gather(*(rank.join() for rank in ranks))
    await asyncio.gather(*(rank.leave(1) for rank in ranks))
    with MongoClient(stack.mongo_url) as mongo:
        # Level 2 ignores the filter, and other queries would push ours out of the capped log.
        mongo.trimtab.command("profile", 1, filter={"command.sort.listed_at": -1})
        for text, only in (("", ""), (name, ""), (name, "troubled")):
            request = api.SearchJobsRequest(text, only, page_size=5)
            request.page_token = (await views.search_jobs(request)).next_page_token
            assert len((await views.search_jobs(request)).rows) == 5
        mongo.trimtab.command("profile", 0, filter="unset")
        queries = list(mongo.trimtab.system.profile.find({"command.sort.listed_at": -1}))
    assert len(queries) == 6
    assert max(query["keysExamined"] for query in queries) < 30


async def test_experiments_are_listed_by_their_state(stack, client, name):
    client.tune(["false"], {"a": "1,2"}, maximize="y", name=f"{name}-bad")
    client.tune(["echo", "y={a}"], {"a": "1..6", "b": "x"}, maximize="y", name=f"{name}-good")
    with linked(stack, optimizer.ExperimentViewsStub, OPTIMIZER) as views:

        async def found(*only):
            reply = await views.search_experiments(optimizer.SearchExperimentsRequest(name, only))
            return [each.name.removeprefix(name) for each in reply.experiments]

        assert await found("experiment") == ["-good", "-bad"]
        assert await found("troubled") == ["-bad"]
        assert await found("running") == await found("benchmark") == []
        importance = await views.get_importance(optimizer.NameRequest(f"{name}-good"))
    assert (importance.shares, importance.trials) == ({"a": 1, "b": 0}, 6)


@pytest.mark.parametrize("seed", range(3))
def test_importance_finds_an_interaction_and_passes_over_what_does_nothing(seed):
    rng = random.Random(seed)
    spec = optimizer.ExperimentSpec(
        [optimizer.Parameter(name) for name in ("rate", "kind", "idle")], [optimizer.Objective("y")]
    )
    trials = []
    for _ in range(40):
        rate, kind = 10 ** rng.uniform(-5, -1), rng.choice(["adam", "sgd"])
        values = {"rate": str(rate), "kind": kind, "idle": f"{rng.randrange(1, 9)}Gi"}
        result = (math.log10(rate) + 3) * (1 if kind == "adam" else -1) + rng.gauss(0, 0.05)
        trials.append(optimizer.Trial(state="succeeded", values=values, metrics={"y": result}))
    shares = importance_of(spec, trials).shares
    assert shares == pytest.approx({"rate": 0.5, "kind": 0.5, "idle": 0}, abs=0.1)
    assert importance_of(spec, trials[:4]).shares == {}


async def test_the_last_events_of_a_filter_are_found_among_others(stack, reports, name):
    run_ids = []
    for number in range(9):
        for job in (name, *[f"{name}-other"] * (number % 3)):
            await (rank := await MadeUpRank(reports, job).join()).leave()
            run_ids += [rank.run_id] * (job == name)
    with linked(stack, operations.OperationsStub) as bus:

        async def last(count):
            request = operations.FollowEventsRequest(600, True, "job.ended", name, count)
            return [json.loads(e.json)["data"]["id"] async for e in bus.follow_events(request)]

        async def have_all_come():
            return len(await last(0)) == 9

        await eventually(have_all_come)
        every = await last(0)
        assert sorted(every) == sorted(run_ids)
        for count in (1, 4, 8, 20):
            assert await last(count) == every[-count:]
