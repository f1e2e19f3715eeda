"""Checkpoints, lagging ranks and the life of a diagnosis, on a controlled clock."""

from datetime import UTC, datetime, timedelta

import pytest

from trimtab_analysis import Analysis, Verdict
from trimtab_analysis.profiles.found import Found
from trimtab_collector.diagnosis.decisions import conclusions, hang_rules, triggers
from trimtab_collector.diagnosis.decisions.answer import what_is_wrong
from trimtab_collector.diagnosis.decisions.checkpoints import Checkpoints
from trimtab_collector.diagnosis.decisions.lag import Lag
from trimtab_collector.diagnosis.decisions.ranks import Rank, Traced
from trimtab_collector.diagnosis.decisions.state import RunDiagnoses
from trimtab_collector.diagnosis.decisions.window import choose_window
from trimtab_protos.trimtab.collector.v1 import Finding, Stall

START = datetime(2001, 1, 1, tzinfo=UTC)
COOL_DOWN = HANG_AFTER = timedelta(seconds=30)
SLOW_RANK = Finding("slow_rank", [1], 2.0)


def at(seconds):
    return START + timedelta(seconds=seconds)


def rank(number, *, state="running", silent_for=0, steps=100, **fields):
    return Rank(f"m{number}", number, "", "host", state, at(-silent_for), steps, **fields)


def stalled(number, seconds=40, **fields):
    fields = {"still_seconds": seconds, "collectives": 101, "stack": ["wait"], **fields}
    return rank(number, stall=Stall(seconds=seconds, step=101, **fields))


def saved(*seconds):
    checkpoints = Checkpoints()
    saves = [(50 * (number + 1), each) for number, each in enumerate(seconds)]
    for count in range(len(saves)):
        checkpoints.add([rank(0, checkpoints=saves[: count + 1]), rank(1)], 10_000)
    return checkpoints


def test_checkpoints_are_a_finding_once_two_in_a_row_cost_more():
    assert saved(1, 1, 1, 1).finding(0.1) is None
    assert saved(1, 1, 1, 9).finding(0.1) is None
    found = saved(1, 1, 1, 4, 4).finding(0.1)
    assert (found.ranks, found.slowdown) == ([0], 1.5)
    assert saved(1, 1, 1, 4, 4, 1).finding(0.1) is None


def test_checkpoints_that_were_always_slow_are_judged_by_earlier_runs_or_their_share():
    assert saved(4, 4, 4).finding(0.1) is None
    assert saved(4, 4, 4).finding(0.1, in_earlier_runs=1).slowdown == 1.5
    assert saved(10, 10, 10).finding(0.1).slowdown == 3


def test_only_a_rank_that_keeps_falling_behind_is_lagging():
    def after(*seconds_behind):
        lag = Lag()
        for turn, behind in enumerate((0, *seconds_behind), 1):
            times = [5 * turn, 5 * turn, 5 * turn + behind]
            lag.look([rank(n, steps=50 * turn, stepping_seconds=s) for n, s in enumerate(times)])
        return lag.behind if lag.is_lasting else None

    assert after(1, 2, 3) == [2]
    assert after(2, 0, 2, 0) is None


def traced(number, first, last, finished=True):
    return rank(number, traced=Traced(first, last, at(1), at(2), at(3), finished))


def test_a_window_waits_for_every_rank_and_holds_the_steps_that_all_traced():
    def choose(*ranks, now=3):
        return choose_window(ranks, START, at(now), wanted_steps=9, patient=True)

    window = choose(traced(0, 50, 58), traced(1, 51, 59))
    assert (window.first, window.last, window.shifts) == (51, 58, {})
    assert choose(traced(0, 50, 58), rank(1)) is None
    assert choose(traced(0, 50, 58), traced(1, 50, 56, finished=False)) is None
    assert choose(traced(0, 50, 58), rank(1), now=60).last == 58
    assert choose(traced(0, 50, 58), traced(1, 20, 28)).shifts == {"m0": 0, "m1": 30}


def test_only_the_reports_around_the_chosen_steps_are_read():
    def periods(*traces):
        """Steps take a second, and are reported a second later."""
        ranks = [
            rank(number, traced=Traced(first, last, at(first), at(last + 1), at(last + 2), True))
            for number, (first, last) in enumerate(traces)
        ]
        return choose_window(ranks, START, at(9000), wanted_steps=0, patient=False).periods

    assert periods((50, 58), (51, 59)) == [(at(50), at(61))]
    assert periods((50, 58), (3650, 3658)) == [(at(50), at(60)), (at(3650), at(3660))]
    ((since, until),) = periods((50, 58), (50, 3658))
    assert since == at(50)
    assert at(60) <= until < at(80)


def test_nothing_is_skipped_where_a_slowdown_puts_the_ranks_estimates_apart():
    """Steps take a second, but those from 900 to 1,000 take five."""
    early = Traced(1, 1000, at(0), at(1404), at(1405), True)
    late = Traced(900, 3000, at(899), at(3404), at(3405), True)
    ranks = [rank(0, traced=early), rank(1, traced=late)]
    window = choose_window(ranks, START, at(9000), wanted_steps=0, patient=False)
    assert (window.first, window.last, window.periods) == (900, 1000, [(at(899), at(1405))])


class Run:
    """Each change goes through the stored form, as it does in the service."""

    def __init__(self, auto_trace=True):
        about = {"job": "a/b", "job_uid": "u", "run_id": "r", "attempt": 1, "started_at": START}
        self.state = RunDiagnoses(**about, auto_trace=auto_trace)
        self.seconds, self.events = 0.0, []
        triggers.begin(self.state, START)

    def steps(self, count, seconds, work=0):
        for _ in range(count):
            self.seconds += seconds
            self.state.pace.add(self.state.pace.last_step + 1, [round(self.seconds * 1e9)], [work])
            triggers.after_steps(self.state, COOL_DOWN, at(self.seconds))
            self.save()

    def trace(self, subject, seconds, *findings):
        conclusions.after_trace(
            self.state, subject, Analysis(findings, [], seconds, 9), at(self.seconds), Verdict()
        )
        self.save()

    def profiles(self, *findings):
        verdict = Verdict([Found(each) for each in findings], watched_seconds=self.seconds)
        self.steps(10, self.state.pace.current)
        conclusions.after_verdict(self.state, verdict, str(self.seconds), at(self.seconds))
        self.save()

    def save(self):
        self.events += [(kind, d.trace_until is not None) for kind, d in self.state.owed_events]
        self.state = RunDiagnoses.model_validate(self.state.model_dump(by_alias=True))

    def causes(self):
        answer = what_is_wrong(self.state)
        return [finding.cause for finding in answer.findings] if answer else []


@pytest.fixture
def healthy():
    run = Run()
    run.steps(60, 0.2)
    run.trace("standing", 0.2)
    assert run.events == []
    return run


def test_a_slowdown_is_traced_once_named_and_closed_when_it_passes(healthy):
    healthy.steps(20, 0.4)
    healthy.trace("change", 0.4, SLOW_RANK)
    healthy.steps(200, 0.4)
    assert healthy.causes() == ["slow_rank"]
    healthy.steps(20, 0.2)
    assert healthy.causes() == []
    assert healthy.events == [
        ("job.degraded", True),
        ("job.diagnosed", False),
        ("job.recovered", False),
    ]
    conclusions.end(healthy.state, at(healthy.seconds), succeeded=True, verdict=Verdict())
    assert healthy.causes() == ["slow_rank"]


def test_a_trace_that_never_came_is_asked_for_again(healthy):
    healthy.steps(20, 0.4)
    conclusions.without_trace(healthy.state, "change", at(healthy.seconds), Verdict())
    healthy.steps(100, 0.4)
    assert healthy.events.count(("job.degraded", True)) == 2


@pytest.mark.parametrize(("succeeded", "causes"), [(True, []), (False, ["hang"])])
def test_a_run_that_succeeds_did_not_hang(healthy, succeeded, causes):
    look = hang_rules.look_for_hang(healthy.state, [stalled(0)], [], HANG_AFTER, START)
    hang_rules.after_look(healthy.state, look, [], START)
    assert healthy.causes() == ["hang"]
    conclusions.end(healthy.state, START, succeeded=succeeded, verdict=Verdict())
    assert healthy.causes() == causes


def test_the_followed_rank_changes_only_when_it_is_gone_and_others_are_not(healthy):
    healthy.state.followed_member = "m0"
    for ranks, followed in (
        ([stalled(0), stalled(1)], "m0"),
        ([rank(0, silent_for=60), rank(1, silent_for=60)], "m0"),
        ([rank(0, state="failed"), rank(1)], ""),
    ):
        triggers.after_ranks(healthy.state, ranks, COOL_DOWN, START)
        assert healthy.state.followed_member == followed


def test_a_job_that_flaps_is_traced_ever_more_rarely(healthy):
    noticed = []
    while healthy.seconds < 600:
        healthy.steps(10, 0.4)
        healthy.steps(10, 0.2)
        if "change" in healthy.state.active:
            noticed.append(healthy.seconds)
            healthy.trace("change", 0.2)
    assert 3 <= len(noticed) <= 5
    for number in range(1, len(noticed)):
        assert noticed[number] - noticed[number - 1] >= 30 * 2 ** (number - 1)
    assert all(not each.findings for each in healthy.state.diagnoses())


def test_an_opening_is_believed_only_when_a_second_trace_agrees():
    for second, causes in (([SLOW_RANK], ["slow_rank"]), ([], [])):
        run = Run()
        run.steps(22, 0.2)
        run.trace("standing", 0.2, SLOW_RANK)
        assert run.causes() == []
        run.steps(30, 0.2)
        assert run.events == [("job.profiling", True)]
        run.trace("standing", 0.2, *second)
        assert run.causes() == causes


def test_a_job_that_opts_out_is_told_and_can_be_traced_by_hand():
    run = Run(auto_trace=False)
    run.steps(60, 0.2)
    run.steps(20, 0.4)
    assert run.events == [("job.degraded", False), ("job.diagnosed", False)]
    (grown,) = run.state.diagnoses()
    assert (run.causes(), grown.state) == ([], "changed")
    assert "may be by plan" in grown.notes[0]
    run.trace("change", 0.4, SLOW_RANK)
    assert run.causes() == ["slow_rank"]


@pytest.mark.parametrize(("work", "alarms"), [(128, 0), (64, 1)])
def test_steps_that_grow_with_their_work_raise_no_alarm(work, alarms):
    run = Run(auto_trace=False)
    run.steps(60, 0.2, work=64)
    run.steps(100, 0.45, work=work)
    assert run.events.count(("job.degraded", False)) == alarms


def test_what_only_the_profiles_show_is_announced_once_when_two_agree(healthy):
    evaluation = Finding("evaluation", [0], 2.0, id="e")
    healthy.profiles(evaluation)
    assert healthy.events == []
    for _ in range(3):
        healthy.profiles(evaluation)
    assert healthy.causes() == ["evaluation"]
    healthy.profiles()
    healthy.profiles()
    assert [kind for kind, _ in healthy.events] == [
        "job.degraded",
        "job.diagnosed",
        "job.recovered",
    ]


def test_profiles_name_what_a_trace_could_not(healthy):
    healthy.steps(20, 0.4)
    unclear = Analysis([Finding("unexplained", [], 2.0)], [], 0.4, 9)
    conclusions.after_trace(
        healthy.state, "change", unclear, at(healthy.seconds), Verdict(watched_seconds=20)
    )
    healthy.profiles(Finding("user_code", [0], 2.0, id="u", first_step=61))
    assert healthy.causes() == ["user_code"]
    assert [kind for kind, _ in healthy.events] == ["job.degraded", "job.diagnosed"]


def test_the_state_is_read_from_and_written_to_the_keys_that_databases_hold(healthy):
    healthy.steps(20, 0.4)
    stored = healthy.state.model_dump(by_alias=True)
    assert list(stored["inquiries"]) == ["change"]
    state = RunDiagnoses.model_validate(stored | {"witness": "m3"})
    assert (state.followed_member, state.active["change"].diagnosis.trigger) == ("m3", "sudden")
