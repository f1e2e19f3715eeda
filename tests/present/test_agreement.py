"""The CLI, the console and a report give the same figures and the same verdict."""

import asyncio
import html
import re
import time

import pytest

from tests.analysis.data_parallel import Job
from tests.support.console import Visitor
from tests.support.reports import linked, ranks_of
from trimtab_protos.trimtab.collector import v1 as collector


@pytest.fixture
def pages(stack, tmp_path):
    """Gives the text of the console's page about something, and that of its report."""

    def texts(path, name):
        stack.cli("report", name, "-o", file := tmp_path / "report.html")
        both = Visitor.admin(stack).page(path, name=name), file.read_text()
        return [" ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split()) for page in both]

    return texts


def cells(line):
    return re.split(r"\s{2,}", line.strip())


async def test_a_slow_job(stack, client, pages, name):
    with linked(stack, collector.ReportsStub) as reports:
        members = await ranks_of(reports, name, 4, age_seconds=900)
        for rank, traced in zip(members, Job(slow={2: 2}).batches(), strict=True):
            report = rank.next_report([])
            report.batch.MergeFrom(traced.batch)
            report.batch.ClearField("scheduling")
            steps, status = traced.batch.steps, report.status.traced
            report.batch.clock_offset_ns = time.time_ns() - steps.start_ns[0]
            report.counters.steps, report.counters.last_step = len(steps.number), steps.number[-1]
            status.first, status.last, status.finished = steps.number[0], steps.number[-1], True
            status.start_ns, status.end_ns = steps.start_ns[0], steps.start_ns[-1]
            await reports.report(report)
        await asyncio.gather(*(rank.leave() for rank in members))
    assert [finding.ranks for finding in client.diagnose(name).findings] == [[2]]
    _, state, _, took, steps, *_, memory = cells(stack.cli("jobs", name).stdout.splitlines()[1])
    verdict, _, title, summary = stack.cli("diagnose", name).stdout.splitlines()[:4]
    cost = re.search(r"[\d.]+x slower", title)[0]
    for page in pages("/job", name):
        assert f"{name} {state.capitalize()}" in page
        assert verdict in page
        assert f"{summary.strip()} {cost}" in page
        assert f"Steps {steps} Ranks 4 Ran for {took} Peak memory {memory}" in page


def test_a_search(stack, client, pages, name):
    command = ["echo", "qps={a}2345.678 wait=0.{a}23456ms"]
    options = {"limits": "wait<=0.3", "baseline": {"a": "1"}, "confirmations": 0}
    experiment = client.tune(command, {"a": "1,2,3"}, maximize="qps", name=name, **options)
    table, sentences = stack.cli("get", "experiment", name).stdout.split("\n\n")
    rows = [cells(line) for line in table.splitlines()[1:]]
    assert sorted(row[1:4] + row[6:] for row in rows) == [
        ["1", "12346", "0.1235 ms", "baseline"],
        ["2", "22346", "0.2235 ms", "best"],
        ["3", "32346", "0.3235 ms", "breaks wait<=0.3"],
    ]
    assert "Best: a=2 gives qps=22346 wait=0.2235 ms" in sentences
    (gain,) = [line for line in sentences.splitlines() if experiment.gain.message[1:] in line]
    for page in pages("/experiment", name):
        assert "a 2 qps 22346 wait 0.2235 ms" in page
        assert gain in page
        for *figures, _, _, remark in rows:
            assert re.search(rf"{re.escape(' '.join(figures))} [\d. a-z]+s {remark}", page)
