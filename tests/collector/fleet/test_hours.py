"""How one stay's hours are divided, and what is remembered of a run that lasts for weeks."""

from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab_collector.fleet.decisions.account import stays_of
from trimtab_collector.fleet.decisions.activity import Activity, Look
from trimtab_collector.fleet.decisions.attempts import Ending, attempts_of, befell
from trimtab_collector.fleet.decisions.hours import Cause, Holder, Spell, Stay, entries_of

HOUR = 3600


def seconds_by_cause(stay, spells=(), of="gpus", most=400):
    sums = Counter()
    for entry in entries_of(stay, spells, 60, most):
        sums[entry.cause.label] += getattr(entry, of)
    return dict(+sums)


def watched(seconds, look):
    activity = Activity()
    for now in range(60, seconds + 1, 60):
        activity.see(Look(0, now, **look(now)), 60)
    return activity


def member(name, start, end, **fields):
    times = {"joined_at": start, "seen_at": end, "stepped_at": end}
    stored = {key: datetime.fromtimestamp(time, UTC) for key, time in times.items()}
    usual = {"_id": name, "attempt": 1, "owner": True, "rank": None, "role": "", "host": name}
    return usual | {"state": "succeeded"} | stored | fields


times = st.integers(-100, 1100)
causes = st.sampled_from([Cause.SLOW, Cause.HUNG, Cause.FAILED])


@given(st.lists(st.tuples(causes, times, times)), st.lists(times), st.integers(1, 9))
def test_however_causes_overlap_each_second_has_one(spells, edges, most):
    edges = sorted(set(edges))
    activity = Activity(idle=list(zip(edges[::2], edges[1::2], strict=False)))
    stay = Stay(
        [Holder(0, 1000, 8, 2, 500, 1, 1), Holder(200, 700, 8, 1, 250, 1, 1)], activity, True
    )
    spells = [Spell(*each, 0.4 if each[0] == Cause.SLOW else 1) for each in spells]
    for of, held in (("gpus", 2500), ("cores", 12_000), ("used_cores", 750)):
        assert sum(seconds_by_cause(stay, spells, of, most).values()) == pytest.approx(held)


def test_gpus_that_are_never_worked_on_or_opened_late_are_waste():
    def look(now):
        return {"gpus": 2, "gpus_busy": 1.5, "working": "ab"} if now > HOUR else {"cores": 4}

    stay = Stay([Holder(0, 3 * HOUR, 4, 8, 4 * HOUR, 4, 4)], watched(3 * HOUR, look), True)
    assert seconds_by_cause(stay) == {"idle": 8 * HOUR, "too_large": 12 * HOUR, "useful": 4 * HOUR}


@pytest.mark.parametrize(("shows_gpus", "cause"), [(True, "too_large"), (False, "unmeasured")])
def test_gpus_never_opened_are_waste_only_where_an_open_one_would_show(shows_gpus, cause):
    activity = watched(HOUR, lambda _: {"cores": 1})
    stay = Stay([Holder(0, HOUR, 1, 2, HOUR, 1, 1)], activity, shows_gpus=shows_gpus)
    assert seconds_by_cause(stay) == {cause: 2 * HOUR}


def test_a_month_of_idle_spells_keeps_its_total_in_bounded_room():
    def look(now):
        idle_for = now % HOUR - 2400
        return {"gpus": 1, "gpus_busy": float(idle_for <= 0), "working": "a"} | (
            {"quiet": (now - idle_for, now)} if idle_for > 0 else {}
        )

    month = 30 * 24 * HOUR
    activity = watched(month, look)
    assert len(activity.periods) + len(activity.idle) < 150
    stay = Stay([Holder(0, month, cpu_seconds=month)], activity, True)
    assert seconds_by_cause(stay)["idle"] == pytest.approx(month * 19 / 60)


def test_a_pod_that_was_replaced_lost_its_work_and_one_that_ended_with_the_job_did_not():
    pod = {"kind": "pod", "site": {"node": "node"}, "requested": {"gpus": 1}, "state": "failed"}
    members = [
        member("first", 0, 100, exit_code=1, **pod),
        member("second", 110, 300, **pod | {"state": "succeeded"}),
        member("server", 0, 300, role="ps", **pod),
        member("job", 0, 300, kind="controller"),
    ]
    (stay,) = stays_of({}, attempts_of(members, 0), {}, 60).values()
    assert seconds_by_cause(stay) == {"failed": 100, "unmeasured": 490}


def test_a_restart_under_one_launcher_loses_the_time_from_its_last_save_to_the_new_ranks():
    counters = {"steps": 100, "last_step": 100, "stepping_seconds": 1000}
    members = [
        member("launcher", 0, 2000, attempt=2),
        member("old", 0, 1000, owner=False, rank=0, state="failed", counters=counters),
        member("new", 1030, 2000, owner=False, rank=0, attempt=2),
    ]
    first, _ = attempts_of(members, 0)
    # The first release kept only the step of a save.
    first.ending, first.case = Ending("crash"), {"checkpoints": {"latest": [{"step": 81}]}}
    (lost,) = befell(first, 30)[0].values()
    assert lost[:3] == (Cause.FAILED, 800, 1030)
