"""The rule for suspect hosts, on simulated weeks and on the cases that must accuse nobody."""

import itertools

import pytest

from tests.support.week import BAD_HOSTS, DAY, plan_week
from trimtab_collector.fleet.decisions.account import Account
from trimtab_collector.fleet.decisions.attempts import Outcome
from trimtab_collector.fleet.decisions.hosts import find_suspects

NOW = 100 * DAY


def account(job, *outcomes):
    return Account("", job, (), False, b"", outcomes, 0)


def outcomes_of(run):
    for attempt in run.attempts:
        slow = next((phase for phase in attempt.phases if phase.kind == "slow"), None)
        where = attempt.start, attempt.end, attempt.hosts
        if attempt.ending in ("crash", "hang"):
            yield Outcome(*where, "died", [attempt.culprit] * bool(attempt.culprit))
        elif slow:
            yield Outcome(*where, "slow", [slow.host] * bool(slow.host))
        elif attempt.ending == "succeeded":
            yield Outcome(*where)


@pytest.mark.parametrize("seed", range(8))
def test_only_the_bad_hosts_are_ever_named_in_a_week(seed):
    runs = plan_week(seed, 3000, NOW)
    outcomes = [(run.job.name, outcome) for run in runs for outcome in outcomes_of(run)]
    suspects = []
    for now in range(NOW - 7 * DAY, NOW + 1, DAY // 2):
        so_far = [account(job, outcome) for job, outcome in outcomes if outcome.end <= now]
        suspects = [each.host for each in find_suspects(so_far, now - 7 * DAY, suspects)]
        assert set(suspects) <= BAD_HOSTS
    assert set(suspects) == BAD_HOSTS


class Fleet:
    """Six teams' jobs have each been healthy on eight hosts."""

    JOBS = tuple(f"team-{n}/train" for n in range(6))

    def __init__(self):
        self.accounts, self._clock = [], itertools.count(1000, 1000)
        for job, host in itertools.product(self.JOBS, range(8)):
            self.ran(job, f"good-{host}")

    def ran(self, job, hosts, trouble="", times=1, blamed=()):
        for end in itertools.islice(self._clock, times):
            self.accounts.append(
                account(job, Outcome(end - 900, end, hosts.split(), trouble, blamed))
            )

    def suspects(self, already=()):
        return [each.host for each in find_suspects(self.accounts, 0, already)]


@pytest.fixture
def fleet():
    return Fleet()


def test_the_evidence_is_each_jobs_record_here_and_elsewhere(fleet):
    for job, trouble in zip(fleet.JOBS, ["slow", "died", "died", "slow"], strict=False):
        assert fleet.suspects() == [] or job == fleet.JOBS[3]
        fleet.ran(job, "bad", trouble)
    (found,) = find_suspects(fleet.accounts, 0)
    assert (found.host, found.runs) == ("bad", 4)
    assert ("team-1/train", 1, 0, 1, 8, 0) in found.records


def test_jobs_that_are_slow_everywhere_accuse_no_host(fleet):
    for team in range(10):
        fleet.ran(f"slow-{team}/train", "favourite", "slow", times=20)
        fleet.ran(f"slow-{team}/train", f"good-{team % 8}", "slow", times=2)
    assert fleet.suspects() == []


def test_one_teams_broken_script_accuses_no_host_under_any_number_of_names(fleet):
    for number in range(200):
        fleet.ran(f"team-0/sweep-{number}", "pinned", "died")
    fleet.ran("team-0/train", "pinned", "died", times=50)
    fleet.ran("team-1/train", "pinned", "died")
    assert fleet.suspects() == []


def test_one_teams_trouble_accuses_no_host_on_which_others_are_well(fleet):
    for job in fleet.JOBS[1:]:
        fleet.ran(job, "shared")
    for number in range(8):
        fleet.ran(f"team-0/job-{number}", "good-0", times=5)
        fleet.ran(f"team-0/job-{number}", "shared", "died")
    assert fleet.suspects() == []


def test_a_single_team_can_find_a_bad_host(fleet):
    for number in range(5):
        fleet.ran(f"default/job-{number}", "good-0", times=3)
        fleet.ran(f"default/job-{number}", "bad", "died")
    assert fleet.suspects() == ["bad"]


def test_jobs_that_die_together_are_one_incident(fleet):
    ends = range(10**6, 10**6 + len(fleet.JOBS))
    for job, end in zip(fleet.JOBS, ends, strict=True):
        fleet.accounts.append(account(job, Outcome(end - 3600, end, ["rebooted"], "died")))
    assert fleet.suspects() == []


def test_a_bad_hosts_neighbour_is_not_blamed_for_the_runs_that_they_shared(fleet):
    for job in fleet.JOBS[:5]:
        fleet.ran(job, "neighbour bad", "died")
    fleet.ran(fleet.JOBS[5], "bad", "died")
    assert fleet.suspects() == ["bad"]


def test_a_host_that_goes_bad_late_is_found_and_is_cleared_once_mended(fleet):
    for job in fleet.JOBS:
        fleet.ran(job, "old", times=200)
    for job in fleet.JOBS:
        fleet.ran(job, "old", "died")
    assert fleet.suspects() == ["old"]
    fleet.ran(fleet.JOBS[0], "old", times=2)
    assert fleet.suspects(["old"]) == ["old"]
    for job in fleet.JOBS:
        fleet.ran(job, "old", times=2)
    assert fleet.suspects(["old"]) == []
