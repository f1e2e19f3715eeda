"""The simulated week as a collector would have stored it, since a week cannot be waited for.

Runs, members, diagnoses and post-mortems are written to MongoDB, and the heartbeats pass through
the code of the leader's rounds. The real collector does the rest: it finds the runs, explains
their ends, writes their accounts and judges the hosts.
"""

from collections import defaultdict
from datetime import UTC, datetime

from pymongo import MongoClient

from trimtab_collector.fleet.decisions.activity import Activity, look_at
from trimtab_collector.fleet.ledger import key_of
from trimtab_protos.native import collector as native

# How often the leader looks while 400 jobs are running, and how late it notices a hang.
_LOOK_SECONDS, _HANG_SECONDS = 5, 35
_STEP_SECONDS = 2.0
_RUNS_AT_ONCE = 2000
_EXIT_CODES = {"succeeded": 0, "crash": 1, "hang": 137, "preempted": 143, "cancelled": 143}


def store_week(stack, runs):
    """Call it while the collector is down, and before that has counted any run."""
    with MongoClient(stack.mongo_url) as client:
        database = client.trimtab
        formats = {each["_id"]: each["current"] for each in database.collector_formats.find()}
        for first in range(0, len(runs), _RUNS_AT_ONCE):
            documents = defaultdict(list)
            for run in runs[first : first + _RUNS_AT_ONCE]:
                for collection, document in _documents(run):
                    name = f"collector_{collection}"
                    documents[name].append(document | {"format": formats[name]})
            for name, some in documents.items():
                database[name].insert_many(some)


def _at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def _documents(run):
    last = run.attempts[-1]
    stored = {
        "_id": run.id,
        "id": run.id,
        "job": run.job.name,
        "job_uid": run.job.name,
        "attempt": len(run.attempts),
        "state": _state(last),
        "exit_code": _EXIT_CODES[last.ending],
        "failure": None if last.ending == "succeeded" else {"cause": last.ending, "brief": ""},
        "started_at": _at(last.start),
        "ended_at": _at(last.end),
        "changed_at": _at(last.end),
        "revision": 2,
    }
    yield "runs", stored
    seen = defaultdict(Activity)
    for number, attempt in enumerate(run.attempts, 1):
        origin = {"job": run.job.name, "run_id": run.id, "attempt": number}
        for host in attempt.hosts:
            for time in _looks(attempt):
                seen[host].see(look_at(_heartbeats(run.job, attempt, host, time), {}), 60)
            for member in _members(run, attempt, host, origin):
                yield "members", member
                fields = origin | {"_id": member["_id"], "received_at": _at(attempt.end)}
                if member["rank"] == 0 and attempt.saves:
                    yield "signals", fields | {"saved_at": attempt.saves[-64:]}
                if member["owner"] and attempt.ending in ("preempted", "cancelled"):
                    stop = {"signal": 15, "time_ns": round(attempt.end * 1e9), attempt.ending: True}
                    packed = native.PostMortem(stop=stop).SerializeToString()
                    yield "post_mortems", fields | {"order": "0", "packed": packed}
        yield "cases", origin | _case(run, attempt, number)
    activity = [{"host": host, **each.dump()} for host, each in seen.items()]
    yield "accounts", {"_id": key_of(stored), "activity": activity, "read_at": _at(0)}


def _state(attempt):
    return "succeeded" if attempt.ending == "succeeded" else "failed"


def _looks(attempt):
    """The first and last looks of each phase, and a few between. The rest would be the same."""
    times = set()
    for phase in attempt.phases:
        first, last = phase.start + _LOOK_SECONDS, phase.end
        count = max(4, int((last - first) // 3600))
        times.update(first + (last - first) * n / count for n in range(count + 1))
    return sorted({time - time % _LOOK_SECONDS for time in times})


def _is_working(phase):
    return phase.kind in ("work", "slow")


def _worked_until(attempt, time):
    return max(min(time, p.end) for p in attempt.phases if _is_working(p) and p.start <= time)


def _steps_until(attempt, time):
    worked = (
        max(0, min(time, p.end) - p.start) / p.slowdown for p in attempt.phases if _is_working(p)
    )
    return int(sum(worked) / _STEP_SECONDS)


def _heartbeats(job, attempt, host, time):
    """Of the member that holds the host, and of a rank. Two ranks alone share the same GPUs."""
    busy_at = _worked_until(attempt, time)
    is_busy = busy_at == time
    opened = job.working_gpus if job.is_stated else job.gpus
    share = 0.5 if job.form == "ranks" else 1.0
    gpus = [(f"{host}/{n}", 2**30, 0.8 * share * is_busy) for n in range(opened)]
    now = _at(time)
    rank = {
        "owner": False,
        "joined_at": _at(attempt.start),
        "seen_at": now,
        "busy_at": _at(busy_at),
    }
    owner = rank | {
        "owner": True,
        "sampled_at": now,
        "cpu_cores": job.working_cores * share * is_busy,
    }
    if job.form == "pod":
        return [owner | {"kind": "pod"}, rank | {"gpus": gpus}]
    return [owner | {"gpus": gpus}, owner | {"gpus": gpus} if job.form == "ranks" else rank]


def _members(run, attempt, host, origin):
    job, index = run.job, attempt.hosts.index(host)
    # The process at fault ends first.
    end = attempt.end - (host == attempt.culprit and attempt.ending == "crash") * 0.5
    worked = sum(p.end - p.start for p in attempt.phases if _is_working(p))
    stepped_at, steps = _worked_until(attempt, end), _steps_until(attempt, end)
    cores = job.working_cores * (0.5 if job.form == "ranks" else 1)
    for place, heartbeat in enumerate(_heartbeats(job, attempt, host, end)):
        is_rank = place == 1 or job.form == "ranks"
        member = (
            heartbeat
            | origin
            | {
                "_id": f"{run.id}/{origin['attempt']}/{host}/{place}",
                "rank": (2 * index + place if job.form == "ranks" else index) if is_rank else None,
                "role": "",
                "host": f"{run.id}-pod-{index}" if job.form == "pod" else host,
                "site": {"node": host} if job.form == "pod" else {},
                "state": _state(attempt),
                "exit_code": _EXIT_CODES[attempt.ending],
                "sequence": 1,
            }
        )
        if member["owner"]:
            asked = {"cpu_cores": job.cores, "gpus": job.gpus} if job.is_stated else {}
            usage = {"seconds": end - attempt.start, "cpu_seconds": cores * worked}
            usage |= {"cpu_p95_cores": cores, "cpu_peak_cores": cores}
            member |= {"requested": asked, "usage": usage}
        if is_rank:
            counters = {"steps": steps, "last_step": steps}
            counters["stepping_seconds"] = stepped_at - attempt.start
            member |= {"counters": counters, "stepped_at": _at(stepped_at)}
        yield member


def _case(run, attempt, number):
    past = []
    for index, phase in enumerate(attempt.phases):
        if phase.kind not in ("slow", "hung") or (
            phase.kind == "slow" and index and not phase.host
        ):
            continue
        is_pod = run.job.form == "pod"
        host = (
            f"{run.id}-pod-{attempt.hosts.index(phase.host)}"
            if is_pod and phase.host
            else phase.host
        )
        cause = "hang" if phase.kind == "hung" else "host_contention" if host else "data_loader"
        finding = native.Finding(cause=cause, slowdown=phase.slowdown, hosts=[host] * bool(host))
        finding.summary = f"It was held back by {cause}."
        diagnosis = native.Diagnosis(
            id=f"{run.id}/{number}/{index}",
            trigger="hang" if phase.kind == "hung" else "sudden" if host else "opening",
            state="ended",
            findings=[finding],
            first_step=_steps_until(attempt, phase.start),
            last_step=_steps_until(attempt, attempt.end),
            step_seconds=_STEP_SECONDS * phase.slowdown,
        )
        diagnosis.noticed_at.FromDatetime(_at(phase.start + _HANG_SECONDS))
        diagnosis.ended_at.FromDatetime(_at(attempt.end + 1))
        past.append(diagnosis.SerializeToString())
    return {
        "_id": f"{run.id}/{number}",
        "job_uid": run.job.name,
        "started_at": _at(attempt.start),
        "changed_at": _at(attempt.end),
        "is_closed": True,
        "review_at": None,
        "past": past,
    }
