"""A simulated week of 20 teams, with planted waste and two bad hosts, and its own ledger.

Nothing here comes from the product: the ledger adds up what was planted, by the rules that
docs/fleet.md gives. `week_stored.py` turns the week into what a collector would have seen of it.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

DAY = 86400
TEAMS = 20
SLOW_HOST, DYING_HOST = "node-3", "node-11"
BAD_HOSTS = {SLOW_HOST, DYING_HOST}
# It is sound, and one team's broken sweep always lands on it.
UNLUCKY_HOST = "node-7"
_LOSES_WORK = ("crash", "hang", "preempted")


@dataclass(frozen=True)
class Job:
    name: str
    # "launcher", "pod", or "ranks" for the SDK with no launcher.
    form: str
    hosts: int
    # On each host: what it holds, and what it works on.
    gpus: int
    working_gpus: int
    cores: int
    working_cores: float
    is_stated: bool
    mean_seconds: float
    # 0 means that it never saves.
    save_every: int
    crash_rate: float
    idle_rate: float
    hang_rate: float
    # How much slower than it could be it is on every host.
    slowdown: float


@dataclass(frozen=True)
class Phase:
    # "work", "idle", "slow" or "hung".
    kind: str
    start: float
    end: float
    slowdown: float = 1.0
    host: str = ""


@dataclass
class Attempt:
    hosts: list[str]
    phases: list[Phase]
    # "succeeded", "cancelled", or one of `_LOSES_WORK`.
    ending: str = "succeeded"
    culprit: str = ""
    saves: list[float] = field(default_factory=list)

    @property
    def start(self):
        return self.phases[0].start

    @property
    def end(self):
        return self.phases[-1].end


@dataclass(frozen=True)
class Run:
    id: str
    job: Job
    attempts: list[Attempt]


def plan_week(seed, count, now):
    """Runs of the last eight days, so that some straddle the start of the week."""
    rng = random.Random(seed)
    hosts = [f"node-{n}" for n in range(max(24, count // 250))]
    jobs = [_job(rng, f"team-{n % TEAMS}/job-{n}") for n in range(max(4 * TEAMS, count // 50))]
    # The storage fails once, and takes every job that is running with it.
    outage = now - rng.uniform(1, 6) * DAY
    runs = []
    for number in range(count):
        job = rng.choice(jobs)
        seconds = min(max(300, job.mean_seconds * rng.lognormvariate(0, 0.5)), 3 * DAY)
        start = now - rng.uniform(2.5 * seconds + 3600, 8 * DAY)
        if number % 60 == 0:
            sweep = Job(f"team-0/sweep-{number}", "launcher", 1, 1, 1, 2, 2, True, 0, 0, 1, 0, 0, 1)
            broken = Attempt([UNLUCKY_HOST], [Phase("work", start, start + 400)], "crash")
            runs.append(Run(f"run-{number}", sweep, [broken]))
            continue
        attempts = [_attempt(rng, job, hosts, start, seconds, outage, now)]
        if attempts[0].ending == "preempted" and job.form == "launcher":
            again = attempts[0].end + 600
            attempts.append(_attempt(rng, job, hosts, again, seconds / 2, outage, now))
        runs.append(Run(f"run-{number}", job, attempts))
    return runs


def _job(rng, name):
    gpus, cores = rng.choice([0, 1, 4, 8]), rng.choice([4, 8, 16])
    form = rng.choice(["launcher", "launcher", "pod", "ranks"])
    is_stated = form == "pod" or (form == "launcher" and rng.random() < 0.7)
    is_too_large = is_stated and rng.random() < 0.2
    return Job(
        name,
        form,
        hosts=rng.choice([1] * 8 + [2, 4]),
        gpus=gpus,
        working_gpus=min(gpus, 1) if is_too_large else gpus,
        cores=cores,
        working_cores=cores / 4 if is_too_large else cores * 0.9,
        is_stated=is_stated,
        mean_seconds=DAY if rng.random() < 0.01 else rng.uniform(900, 5400),
        save_every=rng.choice([0, 300, 900]),
        crash_rate=rng.choice([0.01] * 6 + [0.05] * 3 + [0.4]),
        idle_rate=rng.choice([0.02] * 4 + [0.6]),
        hang_rate=rng.choice([0.005] * 9 + [0.15]),
        slowdown=rng.uniform(1.2, 2) if rng.random() < 0.1 else 1.0,
    )


def _attempt(rng, job, all_hosts, start, seconds, outage, now):
    hosts, end = rng.sample(all_hosts, job.hosts), start + seconds
    ending, culprit, slow_host = "succeeded", rng.choice(hosts), ""
    if SLOW_HOST in hosts and rng.random() < 0.4:
        slow_host = SLOW_HOST
    elif rng.random() < 0.01:
        slow_host = rng.choice(hosts)
    if DYING_HOST in hosts and start > now - 4 * DAY and rng.random() < 0.45:
        ending, culprit = "crash", DYING_HOST
    elif start + 300 < outage < end:
        ending, end = "crash", outage + rng.uniform(0, 20)
    else:
        rates = {"crash": job.crash_rate, "hang": job.hang_rate, "preempted": 0.04}
        rates |= {"cancelled": 0.04}
        ending = rng.choices([*rates, ending], [*rates.values(), 1 - sum(rates.values())])[0]

    first, second = (start + (end - start) * rng.uniform(*r) for r in ((0.1, 0.3), (0.6, 0.9)))
    usual = ("slow", job.slowdown) if job.slowdown > 1 else ("work", 1.0)
    phases = [Phase(usual[0], start, end, usual[1])]
    if slow_host and job.slowdown == 1:
        slow = Phase("slow", first, end, rng.uniform(1.3, 2.5), slow_host)
        phases = [Phase("work", start, first), slow]
    elif rng.random() < job.idle_rate:
        phases = [Phase(usual[0], start, first, usual[1]), Phase("idle", first, second)]
        # Some wait for their data and go on, and some are forgotten.
        if rng.random() < 0.5 or ending == "hang":
            phases.append(Phase(usual[0], second, end, usual[1]))
    if ending == "hang":
        phases.append(Phase("hung", end, end + rng.uniform(600, 1800), host=culprit))
    saves = [
        time
        for phase in phases
        if job.save_every and phase.kind in ("work", "slow")
        for time in range(round(phase.start) + job.save_every, round(phase.end), job.save_every)
    ]
    return Attempt(hosts, phases, ending, culprit, saves)


def ledger_of(runs, since):
    """Hours by grouping, name and cause: GPU-hours of jobs with GPUs, and otherwise core-hours."""
    ledger = {by: defaultdict(Counter) for by in ("namespace", "job", "host", "cause")}
    for run in runs:
        for attempt in run.attempts:
            for cause, hours in _hours_on_a_host(run.job, attempt, since).items():
                for host in attempt.hosts:
                    names = run.job.name.partition("/")[0], run.job.name, host, cause
                    for rows, name in zip(ledger.values(), names, strict=True):
                        rows[name][cause] += hours
    return ledger


def _hours_on_a_host(job, attempt, since):
    if job.gpus:
        held, needed = job.gpus, job.working_gpus
    elif job.is_stated:
        held, needed = job.cores, min(job.cores, 1.25 * job.working_cores)
    else:
        held = needed = job.working_cores
    kept_until = max([attempt.start, *attempt.saves])
    kept_until = kept_until if attempt.ending in _LOSES_WORK else attempt.end
    hours = Counter()

    def between(start, end):
        return max(0, end - max(start, since)) / 3600

    for phase in attempt.phases:
        whole = between(phase.start, phase.end)
        if phase.kind in ("idle", "hung"):
            # A job that asked for nothing holds one core while it uses none.
            hours[phase.kind] += whole * (held if job.gpus or job.is_stated else 1)
            continue
        kept = between(phase.start, min(phase.end, kept_until))
        hours["failed"] += (whole - kept) * held
        hours["too_large"] += kept * (held - needed)
        hours["slow"] += kept * needed * (1 - 1 / phase.slowdown)
        hours["useful"] += kept * needed / phase.slowdown
    return +hours


def errors_of(report, expected):
    """For each row, how far its hours and its wasted hours are from the ledger's, as shares."""
    assert {row.name for row in report.rows} - {"unmeasured"} == set(expected)
    errors = {}
    for row in report.rows:
        causes = expected.get(row.name, Counter())
        hours, wasted = causes.total(), causes.total() - causes["useful"]
        for what, ours, true in (("hours", row.hours, hours), ("wasted", row.wasted_hours, wasted)):
            errors[row.name, what] = abs(ours - true) / (true or report.total.hours)
    return errors
