"""Runs that report to a real collector, counted as their owners would count them."""

import asyncio
import csv
import io
import sys
import time
import uuid

import pytest

from tests.support.attribution import fetch
from tests.support.console import Visitor
from tests.support.inline import InlineShell
from tests.support.reports import linked
from tests.support.stack import TRIMTAB, Stack
from tests.support.waiting import wait_for
from trimtab.errors import InvalidInputError
from trimtab_protos.trimtab.collector import v1 as api

pytestmark = pytest.mark.server
HOUR = 3600
SETTINGS = {
    "TRIMTAB_IDLE_AFTER_SECONDS": "2",
    "TRIMTAB_IDLE_EVENT_SECONDS": "2",
    "TRIMTAB_LOST_AFTER_SECONDS": "600",
    "TRIMTAB_GPU_PRICE": "1,fast-*=4",
    "TRIMTAB_CURRENCY": "EUR",
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("fleet"), **SETTINGS) as running:
        yield running


@pytest.fixture
def team():
    return f"team-{uuid.uuid4().hex[:8]}"


class Process:
    """A launcher or a lone rank that began some hours ago, and says so when it joins."""

    def __init__(self, stack, job, hours, run_id=None, restarts=0, **member):
        self._stack, self._sequence = stack, 0
        self.started, self.run_id = time.time() - hours * HOUR, run_id or str(uuid.uuid4())
        self.member = api.Member(str(uuid.uuid4()), owner=True, **{"host": "node"} | member)
        self._call(
            "join", api.JoinRequest(job, self.run_id, self.member, [], restarts, hours * HOUR)
        )

    def report(self, cores=1.0, gpus=(), saved_at=None):
        seconds, self._sequence = time.time() - self.started, self._sequence + 1
        batch = api.Batch(samples=api.Samples([time.time_ns()], [cores], [2**20]))
        if saved_at:
            batch.checkpoints = api.Steps([1], [round(saved_at * 1e9)], [0])
        usage = api.Usage(seconds, cores * seconds, cores, cores)
        used = [api.GpuUse(uuid, 2**30, busy) for uuid, busy in gpus]
        request = api.ReportRequest(self.member.id, self._sequence, batch, usage, gpus=used)
        # Every report comes twice.
        self._call("report", request, request)
        return self

    def leave(self, exit_code=0, **stop):
        ending = api.PostMortem(stop=api.Stop(15, time.time_ns(), **stop)) if stop else None
        request = api.LeaveRequest(self.member.id, exit_code, post_mortem=ending)
        self._call("leave", request, request)
        return self

    def _call(self, method, *requests):
        async def call():
            with linked(self._stack, api.ReportsStub) as reports:
                for request in requests:
                    await getattr(reports, method)(request)

        asyncio.run(call())


def about(hours):
    """The runs here last tens of hours, so that the time that a test takes is lost in them."""
    return pytest.approx(hours, rel=0.01, abs=0.1)


def rows(client, team, by="job", **options):
    report = client.fleet(namespace=team, by=by, **options)
    return {row.name.removeprefix(f"{team}/"): row for row in report.rows}


def test_real_jobs_of_a_moment_are_counted_as_soon_as_they_end(stack, client, team):
    stack.cli("run", "--name", f"{team}/asleep", "--cpu", "2", "--", "sleep", "2")
    crash = "import time\nwhile time.process_time() < 0.3: pass\nraise ValueError"
    stack.cli("run", "--name", f"{team}/broken", "--", sys.executable, "-c", crash, status=1)
    found = rows(client, team)
    assert found["asleep"].idle_hours == found["asleep"].hours >= 2 * 2 / HOUR
    assert found["broken"].wasted_hours == found["broken"].hours >= 0.3 / HOUR
    assert found["broken"].failed_hours > 0
    printed = InlineShell(stack).cli("fleet", "--namespace", team, "--core-price", "1").stdout
    assert f"{team}/asleep, idle: 0.0" in printed
    assert "ValueError" in printed


def test_a_running_run_is_cut_at_the_start_of_the_period(stack, client, team):
    Process(stack, f"{team}/long", 21 * 24, requested=api.Resources(8)).report(cores=2)
    week, month = (rows(client, team, since_seconds=d * 24 * HOUR)["long"] for d in (7, 30))
    assert (week.hours, month.hours) == (about(8 * 7 * 24), about(8 * 21 * 24))
    assert week.used_core_hours == about(2 * 7 * 24)
    assert week.waste_shares == {"too_large": pytest.approx(5.5 / 8, rel=0.01)}
    assert week.wasted_hours == week.too_large_hours == about((8 - 2.5) * 7 * 24)


def test_a_gpu_is_counted_once_among_the_ranks_and_jobs_that_share_it(stack, client, team):
    own, shared = f"{team}-0", f"{team}-1"
    Process(stack, f"{team}/other", 0).report(gpus=[(shared, 0.2)])
    Process(stack, f"{team}/ddp", 50, team, rank=0).report(gpus=[(own, 0.5), (shared, 0.1)])
    Process(stack, f"{team}/ddp", 50, team, rank=1).report(gpus=[(own, 0.0)])
    wait_for(lambda: rows(client, team)["ddp"].gpu_hours == about(1.5 * 50), pause=0.5)
    assert rows(client, team)["ddp"].used_gpu_hours == about(0.6 * 50)


def test_a_run_inside_another_is_held_by_the_outer_one(stack, client, team):
    inner = [TRIMTAB, "run", "--name", f"{team}/inner", "--", "sleep", "1"]
    stack.cli("run", "--name", f"{team}/outer", "--", *inner)
    assert list(rows(client, team)) == ["outer"]
    # As srun does, this gives a launcher's variables to a process that is none of its own.
    printed = stack.cli("run", "--name", f"{team}/outer", "--", "env").stdout.splitlines()
    given = dict(line.split("=", 1) for line in printed if line.startswith("TRIMTAB_LAUNCHER"))
    stack.cli(*inner[1:], env=given)
    assert set(rows(client, team)) == {"outer", "inner"}


def test_a_run_inside_another_takes_no_share_of_its_gpu(stack, client, team):
    inside = api.Site(under_launcher=True)
    Process(stack, f"{team}/inner", 50, site=inside).report(gpus=[(team, 0.5)])
    Process(stack, f"{team}/outer", 50).report(gpus=[(team, 0.5)])
    wait_for(lambda: rows(client, team)["outer"].used_gpu_hours, pause=0.5)
    assert {name: row.gpu_hours for name, row in rows(client, team).items()} == {"outer": about(50)}


@pytest.mark.parametrize(
    ("saved_hours_ago", "stop", "lost"),
    [
        (None, {}, 40),
        (10, {}, 10),
        (10, {"preempted": True}, 10),
        (10, {"timed_out": True}, 10),
        (10, {"cancelled": True}, 0),
    ],
)
def test_an_end_loses_the_work_since_the_last_checkpoint(
    stack, client, team, saved_hours_ago, stop, lost
):
    saved_at = saved_hours_ago and time.time() - saved_hours_ago * HOUR
    Process(stack, f"{team}/train", 40, rank=0).report(saved_at=saved_at).leave(1, **stop)
    row = rows(client, team)["train"]
    assert (row.hours, row.failed_hours, row.wasted_hours) == (about(40), about(lost), about(lost))


def test_each_attempt_is_counted_on_its_own_host_and_at_its_price(stack, client, team):
    gpus, job = api.Resources(gpus=2), f"{team}/train"
    first = Process(stack, job, 30, host="fast-1", requested=gpus).report().leave(1, preempted=True)
    Process(stack, job, 0, first.run_id, 1, host="slow-1", requested=gpus).report().leave()
    found = rows(client, team, "host")
    assert (found["fast-1"].failed_hours, found["fast-1"].wasted_cost) == (about(60), about(240))
    assert 0 < found["slow-1"].cost == pytest.approx(found["slow-1"].gpu_hours)
    assert client.fleet().currency == "EUR"


def test_a_job_that_nobody_measured_is_neither_used_nor_wasted(stack, client, team):
    Process(stack, f"{team}/dark", 20, requested=api.Resources(4, gpus=1)).leave()
    row = rows(client, team)["dark"]
    assert (row.hours, row.unmeasured_hours, row.wasted_hours) == (about(20), about(20), 0)
    assert "Nothing measured" in InlineShell(stack).cli("fleet", "--namespace", team).stdout


def test_hours_outlive_a_deletion_and_a_restart_and_the_name_does_not(stack, client, team):
    Process(stack, f"{team}/secret", 20, team).report().leave(1)
    client.delete_job(f"{team}/secret")
    Process(stack, f"{team}/secret", 10, team).report().leave()
    before = {name: row.hours for name, row in rows(client, team).items()}
    assert before == {"(deleted)": about(20), "secret": about(10)}
    stack.kill("metrics-collector")
    with stack.client() as again:
        report = again.fleet(namespace=team, by="job")
    assert {row.name.partition("/")[2]: row.hours for row in report.rows} == before
    assert (report.total.failed_hours, report.mends) == (about(20), [])


def test_idle_gpus_are_announced_once(stack, client, team):
    job = f"{team}/notebook"
    process = Process(stack, job, 0, requested=api.Resources(gpus=4))

    def told():
        process.report(gpus=[(team, 0.0)])
        return list(
            client.events(since_seconds=600, follow=False, event_type="job.idle", subject=job)
        )

    assert wait_for(told, pause=0.5)[0]["data"]["gpus"] == 4
    idle = rows(client, team)["notebook"].idle_hours
    wait_for(lambda: told() and rows(client, team)["notebook"].idle_hours > idle + 4 * 3 / HOUR)
    assert len(told()) == 1


def test_a_host_on_which_unrelated_jobs_die_is_suspect_until_they_stop(stack, client, team):
    jobs = [f"{team}-{n}/train" for n in range(7)]
    for job in jobs:
        for _ in range(3):
            Process(stack, job, 0, host=f"{team}-good").leave()
        Process(stack, job, 0, host=team).leave(139)

    def suspects():
        return [each for each in client.fleet().suspect_hosts if each.host.startswith(team)]

    (host,) = wait_for(lambda: [each for each in suspects() if len(each.jobs) == len(jobs)])
    assert (host.host, host.jobs[0].died, host.jobs[0].runs_elsewhere) == (team, 1, 3)
    assert f'trimtab_node_suspect{{node="{team}"}} 1.0' in fetch(stack, "/metrics")
    assert f"{team} is suspect" in Visitor.admin(stack).page("/fleet")
    for job in jobs * 2:
        Process(stack, job, 0, host=team).leave()

    def events():
        about_it = f"{team}-0/{team}"
        found = client.events(since_seconds=600, follow=False, event_type="host", subject=about_it)
        return [(event["type"], event["data"]["id"], event["data"]["jobs"]) for event in found]

    wait_for(lambda: events() == [("host.suspect", host.id, []), ("host.cleared", host.id, [])])
    assert suspects() == []


def test_csv_series_and_page_give_the_same_hours_and_keep_names_as_text(stack, client, team):
    team = f"=<b>{team}"
    Process(stack, f"{team}/train", 20).report().leave(1)
    printed = InlineShell(stack).cli("fleet", "--namespace", team, "--csv").stdout
    (row,) = csv.DictReader(io.StringIO(printed))
    assert (row["name"], float(row["failed_hours"])) == (f"'{team}", about(20))
    visitor = Visitor.admin(stack)
    assert visitor.page("/download/fleet", namespace=team) == printed
    assert "<b>" not in visitor.page("/fleet", namespace=team, by="job")
    series = f'trimtab_fleet_core_seconds{{cause="failed",namespace="{team}",window="1d"}} '
    scraped = wait_for(lambda: fetch(stack, "/metrics").partition(series)[2])
    assert float(scraped.split()[0]) / 3600 == about(20)


@pytest.mark.parametrize(
    "wrong", [{"by": "user"}, {"since_seconds": -1}, {"limit": 10**6}, {"gpu_price": "h100=nan"}]
)
def test_a_bad_request_names_its_field(client, wrong):
    with pytest.raises(InvalidInputError, match=f"^{next(iter(wrong))}: "):
        client.fleet(**wrong)


def test_another_teams_namespace_is_refused_and_not_shown_as_empty(stack, team):
    env = {"TRIMTAB_TOKEN": stack.new_token("viewer", team)}
    assert "does not reach" in stack.cli("fleet", "--namespace", "other", env=env, status=1).stderr
