"""A collector that takes itself for busy from its first member on."""

import asyncio
import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.hangs.test_run import launched, line_with
from tests.support.attribution import fetch
from tests.support.reports import MadeUpRank, linked
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import eventually, wait_for
from trimtab import AsyncClient
from trimtab.errors import NotFoundError
from trimtab_collector.diagnosis.decisions.ranks import Rank
from trimtab_collector.diagnosis.decisions.sightings import is_silent
from trimtab_collector.jobs import load
from trimtab_protos.trimtab.collector.v1 import ReportsStub

PAUSE = 12


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {
        "TRIMTAB_REPORTS_PER_SECOND": "0.01",
        "TRIMTAB_HANG_AFTER_SECONDS": str(PAUSE),
        "TRIMTAB_LOST_AFTER_SECONDS": "4",
    }
    with Stack(tmp_path_factory.mktemp("home"), **settings) as running:
        yield running


async def until_paused(rank):
    async def is_paused():
        return (await rank.reports.report(rank.next_report([0.1]))).pause_seconds == PAUSE

    await eventually(is_paused)


@pytest.mark.parametrize(
    ("members", "hang_after", "pause"),
    [(0, 30, 0), (1875, 30, 0), (2500, 30, 10), (10**5, 30, 30), (10**5, 600, 30), (10**5, 5, 0)],
)
def test_the_pause_grows_with_the_members_but_never_past_a_hang(members, hang_after, pause):
    assert load.pause_for(members, 250, hang_after) == pause


def test_silence_counts_from_the_end_of_the_pause():
    seen_at = datetime(2001, 1, 1, tzinfo=UTC)
    rank = Rank("m", 0, "", "a", "running", seen_at, excused_until=seen_at + timedelta(seconds=30))
    assert [is_silent(rank, seen_at + timedelta(seconds=s)) for s in (44, 46)] == [False, True]


async def test_a_member_is_lost_only_after_its_pause_and_one_with_news_gets_none(stack, name):
    async def state(job):
        return (await client.job(job)).state

    async def is_lost(job):
        return await state(job) == "lost"

    with linked(stack, ReportsStub) as reports:
        calm = await MadeUpRank(reports, name).join()
        await until_paused(calm)
        stalled = await MadeUpRank(reports, f"{name}-stalled").join()
        report = stalled.next_report([0.1])
        report.status.stall.inactive_seconds = 10
        assert (await reports.report(report)).pause_seconds == 0
        paused_until = datetime.now(UTC) + timedelta(seconds=PAUSE)
        await until_paused(calm)
    assert f" {PAUSE}.0" in next(
        line
        for line in (await asyncio.to_thread(fetch, stack, "/metrics")).splitlines()
        if line.startswith("trimtab_report_pause_seconds")
    )
    async with stack.client(client_type=AsyncClient) as client:
        await eventually(lambda: is_lost(stalled.job))
        await eventually(lambda: is_lost(name))
        assert datetime.now(UTC) > paused_until


async def test_a_slowdown_is_still_concluded(stack, name):
    async def is_concluded():
        await rank.report([0.2] * 20)
        return [each for each in await client.diagnoses(job=name) if each.diagnosed_at]

    with linked(stack, ReportsStub) as reports:
        rank = await MadeUpRank(reports, name).join()
        first = rank.next_report([0.1] * 200)
        first.status.no_auto_trace = True
        await reports.report(first)
        await until_paused(rank)
        async with stack.client(client_type=AsyncClient) as client:
            (diagnosis,) = await eventually(is_concluded)
        await rank.leave()
    assert diagnosis.trigger == "sudden"


def test_a_real_job_pauses_and_loses_no_step(stack, client, name):
    command = (TRIMTAB, "run", "--name", name, "--", sys.executable, "-m", "tests.support.trainer")

    seen = {}

    def has_paused():
        """Whether the launcher and the rank have each left a whole pause between reports."""
        for member in client.members(run_id):
            seen.setdefault(member.id, set()).add(member.seen_at)
        gaps = [[b - a for a, b in pairwise(sorted(times))] for times in seen.values()]
        return sum(any(gap >= timedelta(seconds=PAUSE) for gap in each) for each in gaps) == 2

    with stack.spawn(*command, stderr=subprocess.DEVNULL) as launcher:
        run_id = launcher.stdout.readline().strip()
        wait_for(has_paused, ignoring=NotFoundError, pause=0.3)
        made = json.loads(launcher.communicate("")[0])["steps"]
    assert client.job(name).state == "succeeded"
    assert len(list(client.steps(name))) == made


def test_a_real_hang_is_told(stack, name):
    with launched(stack, name, "crash_beside_a_thread") as launcher:
        assert "has crashed with LookupError" in line_with("The job hangs", launcher)


def test_a_report_is_due_once_and_only_after_its_pause(monkeypatch):
    busy, now = load.Load(None, 1, 30), time.monotonic()
    busy.pause_seconds = 30
    busy.expect("early", 3600)
    busy.expect("due", 30)
    monkeypatch.setattr(load, "time", SimpleNamespace(monotonic=lambda: now + 600))
    answers = [busy.is_due(each) for each in ("early", "unknown", "due", "due")]
    assert answers == [False, False, True, False]
