"""The bound on reports that are served at once, and the backoff of those that are refused."""

import asyncio

import pytest

from trimtab.errors import OverloadedError
from trimtab_collector.ingest import backlog
from trimtab_core.rpc.pacing import backoff_after


async def test_reports_past_the_bound_wait_or_are_refused_and_leave_no_place_taken(monkeypatch):
    monkeypatch.setattr(backlog, "_LONGEST_WAIT_SECONDS", 0.05)
    reports = backlog.Backlog(at_once=1, max_waiting=2)

    async def report():
        async with reports.turn():
            await asyncio.sleep(0)

    async with reports.turn():
        calls = [asyncio.create_task(report()) for _ in range(3)]
        await asyncio.sleep(0)
        assert [call.done() for call in calls] == [False, False, True]
        calls[0].cancel()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert list(map(type, outcomes)) == [asyncio.CancelledError, OverloadedError, OverloadedError]
    monkeypatch.setattr(backlog, "_LONGEST_WAIT_SECONDS", 60)
    await asyncio.gather(report(), report(), report())


@pytest.mark.parametrize(
    ("pause", "was_refused", "expected"),
    [
        (0, False, [1, 2, 4, 4]),
        (30, False, [15, 30, 30, 30]),
        (0, True, [7.5, 15, 30, 45]),
        (60, True, [45, 45, 45, 45]),
    ],
)
def test_the_backoff_doubles_up_to_its_bound(pause, was_refused, expected):
    seconds = 0
    assert [
        seconds := backoff_after(seconds, pause, was_refused=was_refused) for _ in expected
    ] == expected
