"""The simulated week, through a real collector. benchmarks/fleet.py has it with 100,000 runs."""

import time

import pytest

from tests.support.inline import InlineShell
from tests.support.stack import Stack
from tests.support.waiting import wait_for
from tests.support.week import BAD_HOSTS, DAY, DYING_HOST, errors_of, ledger_of, plan_week
from tests.support.week_stored import store_week

pytestmark = pytest.mark.server
GROUPINGS = ("namespace", "job", "host", "cause")


@pytest.fixture(scope="module")
def runs():
    return plan_week(seed=1, count=1500, now=time.time())


@pytest.fixture(scope="module")
def week(tmp_path_factory, runs):
    with Stack(tmp_path_factory.mktemp("week")) as stack:
        with stack.without("metrics-collector"):
            store_week(stack, runs)
        with stack.client() as client:
            wait_for(lambda: not client.fleet().notes, seconds=300)
        yield stack


@pytest.mark.parametrize("days", [7, 1, 30])
def test_hours_are_within_two_percent_of_the_ledger(week, runs, days):
    with week.client() as client:
        for by in ("namespace", "host", "cause") if days > 1 else ("cause",):
            report = client.fleet(by=by, since_seconds=days * DAY)
            errors = errors_of(report, ledger_of(runs, report.since.timestamp())[by])
            assert max(errors.values()) < 0.02, max(errors.items(), key=lambda each: each[1])


def test_every_grouping_adds_up_to_the_same_totals(week):
    with week.client() as client:
        reports = [client.fleet(by=by, since_seconds=30 * DAY, gpu_price=2) for by in GROUPINGS]
        reports.append(client.fleet(by="job", since_seconds=30 * DAY, gpu_price=2, limit=3))
    assert reports[-1].rows[-1].name == f"({len(reports[1].rows) - 2} more)"
    total = vars(reports[0].total)
    assert total["cost"] == pytest.approx(2 * total["gpu_hours"])
    for report in reports:
        for field in [name for name, value in total.items() if isinstance(value, float)]:
            assert sum(vars(row)[field] for row in report.rows) == pytest.approx(total[field])


def test_the_two_bad_hosts_are_named_and_no_other(week):
    with week.client() as client:
        hosts = wait_for(lambda: len(found := client.fleet().suspect_hosts) > 1 and found)
        assert {each.host for each in hosts} == BAD_HOSTS

        def told():
            events = client.events(since_seconds=3600, follow=False, event_type="host.suspect")
            return {event["data"]["host"] for event in events}

        assert wait_for(lambda: len(found := told()) > 1 and found) == BAD_HOSTS


def test_a_team_sees_only_its_own_hours_and_jobs(week):
    with week.client() as client:
        wait_for(lambda: len(client.fleet().suspect_hosts) > 1)
        everyone = client.fleet(since_seconds=30 * DAY)
    dying = next(each for each in everyone.suspect_hosts if each.host == DYING_HOST)
    team = dying.jobs[0].job.partition("/")[0]
    env = {"TRIMTAB_TOKEN": week.new_token("viewer", team)}
    shell = InlineShell(week)
    for by in GROUPINGS:
        printed = shell.cli("fleet", "--since", "30d", "--by", by, "--json", env=env).stdout
        assert {word for word in printed.replace("/", '"').split('"') if "team-" in word} == {team}
    own = shell.json("fleet", "--since", "30d", "--by", "host", env=env)
    expected = next(row for row in everyone.rows if row.name == team)
    assert own["total"]["hours"] == pytest.approx(expected.hours)
    assert DYING_HOST in [each["host"] for each in own["suspect_hosts"] if each["jobs"]]


def test_the_command_ends_with_the_largest_waste(week, runs):
    ledger = ledger_of([run for run in runs if run.job.gpus], 0)["job"]
    wastes = [
        (h, job, c) for job, causes in ledger.items() for c, h in causes.items() if c != "useful"
    ]
    _, job, cause = max(wastes)
    printed = InlineShell(week).cli("fleet", "--since", "30d", "--gpu-price", "2.5").stdout
    assert f"Mend first\n1. {job}, {cause.replace('_', ' ')}: " in printed
