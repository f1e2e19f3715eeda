"""Which hosts hurt the jobs that run on them, beyond what chance and the jobs' records explain.

Each job is a witness. Its record on other hosts says how likely its trouble here was anyway, and
its evidence is the log of how much likelier that trouble is if the host is bad. One bug can fail
every retry, so a witness never counts for more than a single failure of its own could.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trimtab_collector.fleet.decisions.account import Account
from trimtab_collector.fleet.decisions.attempts import Outcome

# The shares of its runs that a bad host is supposed to hurt. The likeliest is taken.
_HARM = (0.15, 0.4, 0.9)
# A host is suspect at odds of this many to one, times the number of hosts that might have been.
_ODDS = 1000
_FEWEST_HOSTS = 10
# It stays so until the evidence has fallen to this share of what it took.
_TO_STAY = 0.5
_FEWEST_WITNESSES = 3
# Where other teams use the host too, they must bear out the team that suffers most.
_ODDS_WITHOUT_A_TEAM = 20
_RUNS_OF_OTHER_TEAMS = 3
# The rate of trouble that is expected of an unknown fleet, and the least of any job.
_USUAL_RATE, _LEAST_RATE = 0.05, 0.02
# A witness's healthy runs count for at most this many, since the fault may not touch its work.
_MOST_HEALTHY_RUNS = 3
# A host has been mended once this many troubles in a row have failed to come.
_MISSING_TROUBLES = 10
_AT_ONCE_SECONDS = 60.0
_SHORTEST_WINDOW = 4


class Record(NamedTuple):
    job: str
    runs: int
    slow: int
    died: int
    runs_elsewhere: int
    troubled_elsewhere: int


@dataclass(frozen=True)
class Evidence:
    host: str
    # The log of the odds.
    weight: float
    # These are of the runs since the trouble began.
    runs: int
    expected: float
    # Of the jobs that were hurt, the most telling first.
    records: Sequence[Record]


class _Run(NamedTuple):
    job: str
    team: str
    outcome: Outcome


class _Tally:
    """Runs and troubles by job, by team, and under the empty name in all."""

    def __init__(self, runs: Iterable[_Run]) -> None:
        self.runs: Counter[str] = Counter()
        self.troubles: Counter[str] = Counter()
        self.add(runs, 1)

    def add(self, runs: Iterable[_Run], sign: int) -> None:
        for (job, team, is_troubled), count in Counter(
            (each.job, each.team, bool(each.outcome.trouble)) for each in runs
        ).items():
            for name in (job, team, ""):
                self.runs[name] += sign * count
                self.troubles[name] += sign * count * is_troubled

    def rate(self, job: str, team: str) -> float:
        """A short record leans on the team's, and that on the fleet's."""
        rate = _USUAL_RATE
        for name, weight in (("", 20), (team, 5), (job, 1)):
            rate = (self.troubles[name] + weight * rate) / (self.runs[name] + weight)
        return min(max(rate, _LEAST_RATE), 1 - _LEAST_RATE)


def find_suspects(
    accounts: Iterable[Account], since: float, already: Collection[str] = ()
) -> list[Evidence]:
    """The strongest case comes first. `already` are the hosts that were suspect until now."""
    runs = [
        _Run(account.job, account.namespace, outcome)
        for account in accounts
        for outcome in account.outcomes
        if outcome.end > since
    ]
    runs.sort(key=lambda each: each.outcome.end, reverse=True)
    on_host: defaultdict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        for host in run.outcome.hosts:
            on_host[host].append(run)
    on_host.pop("", None)
    needed = math.log(_ODDS * max(len(on_host), _FEWEST_HOSTS))
    tally, found, candidates = _Tally(runs), list[Evidence](), list(on_host)
    while cases := [
        case
        for host in candidates
        if (case := _case_against(host, on_host[host], tally)) and case.weight >= needed * _TO_STAY
    ]:
        proven = [each for each in cases if each.weight >= needed or each.host in already]
        if not proven:
            break
        found.append(worst := max(proven, key=lambda each: each.weight))
        # A bad host explains the trouble of the runs that it shared with others.
        tally.add(on_host[worst.host], -1)
        candidates = [each.host for each in cases if each is not worst]
        for host in candidates:
            on_host[host] = [run for run in on_host[host] if worst.host not in run.outcome.hosts]
    return found


def _case_against(host: str, all_runs: Sequence[_Run], tally: _Tally) -> Evidence | None:
    """Tries ever longer stretches of the host's latest runs, since it may have gone bad lately."""
    runs = _telling(host, all_runs)
    troubled = [index for index, run in enumerate(runs) if run.outcome.trouble]
    if len(troubled) < _FEWEST_WITNESSES:
        return None
    tally.add(all_runs, -1)
    try:
        rates = {job: tally.rate(job, team) for job, team in {(r.job, r.team) for r in runs}}
        # Jobs that have run nowhere else may be one script under many names: their team speaks.
        witness_of = {job: job if tally.runs[job] else job.partition("/")[0] for job in rates}
        teams = Counter(run.team for run in runs)
        weight, count, size = -math.inf, 0, _SHORTEST_WINDOW
        while size < 2 * len(runs) or not count:
            window = runs[:size]
            found = _weigh(window, rates, witness_of, teams)
            if found > weight or not count:
                weight, count = found, len(window)
            size *= 2
        hurt = [index for index in troubled if index < count]
        if weight <= 0 or hurt[0] * len(hurt) / (hurt[-1] - hurt[0] + 1) >= _MISSING_TROUBLES:
            return None
        window = runs[: hurt[-1] + 1]
        expected = sum(rates[run.job] for run in window)
        return Evidence(host, weight, len(window), expected, _records(window, rates, tally))
    finally:
        tally.add(all_runs, 1)


def _telling(host: str, runs: Sequence[_Run]) -> list[_Run]:
    """Leaves out trouble that is put down to another host, and all but one death of an outage."""
    kept, death = [], None
    for run in runs:
        outcome = run.outcome
        if outcome.blamed and host not in outcome.blamed:
            continue
        if outcome.trouble == "died":
            if (
                death is not None
                and death.end - outcome.end < _AT_ONCE_SECONDS
                and outcome.end - max(death.start, outcome.start) > _AT_ONCE_SECONDS
            ):
                continue
            death = outcome
        kept.append(run)
    return kept


def _weigh(
    runs: Sequence[_Run], rates: dict[str, float], witness_of: dict[str, str], teams: Counter[str]
) -> float:
    troubled = Counter(witness_of[run.job] for run in runs if run.outcome.trouble)
    if len(troubled) < _FEWEST_WITNESSES:
        return -math.inf
    counts = Counter(witness_of[run.job] for run in runs)
    rate_of = {witness_of[run.job]: rates[run.job] for run in runs}
    best = -math.inf
    for harm in _HARM:
        healthy = math.log(1 - harm)
        by_team: defaultdict[str, float] = defaultdict(float)
        unproven = 0.0
        for witness, count in counts.items():
            rate, bad = rate_of[witness], troubled.get(witness, 0)
            weight = healthy * (count - bad)
            if bad:
                weight += bad * math.log(1 + harm * (1 - rate) / rate)
            weight = max(min(weight, -math.log(rate)), healthy * _MOST_HEALTHY_RUNS)
            team, _, name = witness.partition("/")
            by_team[team] += weight
            unproven = unproven if name else max(unproven, weight)
        # One broken script that always lands here is allowed for.
        total = sum(by_team.values()) - unproven
        loudest = max(by_team, key=by_team.__getitem__)
        is_shared = teams.total() - teams[loudest] >= _RUNS_OF_OTHER_TEAMS
        others = sum(by_team.values()) - by_team[loudest]
        if not is_shared or others >= math.log(_ODDS_WITHOUT_A_TEAM):
            best = max(best, total)
    return best


def _records(runs: Sequence[_Run], rates: dict[str, float], elsewhere: _Tally) -> list[Record]:
    troubles: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for run in runs:
        troubles[run.job][run.outcome.trouble] += 1
    records = [
        Record(
            job,
            here.total(),
            here["slow"],
            here["died"],
            elsewhere.runs[job],
            elsewhere.troubles[job],
        )
        for job, here in troubles.items()
        if here["slow"] or here["died"]
    ]
    return sorted(records, key=lambda each: (each.slow + each.died) * math.log(rates[each.job]))
