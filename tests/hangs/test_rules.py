"""Whom a standstill is blamed on, when it is reported, and when the job may be killed."""

import json
import zlib
from datetime import UTC, datetime, timedelta

import pytest

from trimtab_collector.diagnosis.decisions import conclusions
from trimtab_collector.diagnosis.decisions.answer import what_is_wrong
from trimtab_collector.diagnosis.decisions.hang_rules import after_look, look_for_hang
from trimtab_collector.diagnosis.decisions.ranks import Launcher, Rank
from trimtab_collector.diagnosis.decisions.state import RunDiagnoses
from trimtab_protos.native.collector import Frame, Stall, Standstill, StillRank
from trimtab_protos.trimtab.collector.v1 import PeerWait, ThreadState

NOW = datetime(2001, 1, 1, tzinfo=UTC)
HANG_AFTER = timedelta(seconds=30)
FOR_EVER = 10**6


def new_state():
    return RunDiagnoses(job="a/b", job_uid="u", run_id="r", attempt=1, started_at=NOW)


def still(rank, state=ThreadState.BLOCKED, function="load", **fields):
    stack = [Frame(function=function, file="/job/train.py", line=len(function))]
    return StillRank(rank=rank, pid=100 + rank, state=state, stack=stack, **fields)


def waiting(rank, wait=PeerWait.COLLECTIVE, function="average", **fields):
    return still(rank, function=function, peer_wait=wait, **fields)


def node(seconds, *ranks, host="a", silent_for=0, state="running", line_seconds=0):
    standstill = Standstill(seconds=seconds, line_seconds=line_seconds or seconds, ranks=ranks)
    return Launcher(host, state, NOW - timedelta(seconds=silent_for), standstill)


def probe(rank, seconds=FOR_EVER, *, host="a", state="running", silent_for=0, **fields):
    """A rank that has made 100 steps. With 0 seconds it goes on making them."""
    fields = {"step": 101, "still_seconds": seconds, "stack": ["/job/t.py:3 in wait"], **fields}
    stall = Stall(seconds=seconds, **fields) if seconds else None
    seen_at = NOW - timedelta(seconds=silent_for)
    return Rank(f"m{rank}", rank, "", host, state, seen_at, 100, 100, 10.0, stall=stall)


def found(launchers=(), ranks=()):
    return look_for_hang(new_state(), ranks, launchers, HANG_AFTER, NOW).finding


def first_times(views, *, stepped):
    """After how many seconds these are reported, and after how many killed."""
    ranks = [probe(each.rank) for each in views] if stepped else []
    findings = {s: found([node(s, *views)], ranks) for s in range(10, 1000, 10)}
    reported = [seconds for seconds, finding in findings.items() if finding]
    killed = [seconds for seconds in reported if findings[seconds].is_conclusive]
    return min(reported, default=None), min(killed, default=None)


@pytest.mark.parametrize(
    ("culprit", "alone", "awaited"),
    [
        (still(0), (30, 90), (30, 90)),
        (still(0, ThreadState.SPINNING), (30, 90), (30, 90)),
        (still(0, ThreadState.SLEEPING, wakes_in_seconds=FOR_EVER), (30, 90), (30, 90)),
        (still(0, ThreadState.SLEEPING, wakes_in_seconds=0), (150, 600), (60, 600)),
        (still(0, ThreadState.STOPPED), (30, None), (30, 90)),
        (still(0, ThreadState.AWAITING), (60, 600), (30, 600)),
        (still(0, ThreadState.POLLING), (60, 600), (30, 600)),
        (still(0, ThreadState.RUNNING), (60, None), (60, 600)),
        (still(0, ThreadState.COMPUTING), (300, None), (60, 600)),
    ],
    ids=lambda each: ThreadState(each.state).name if isinstance(each, StillRank) else "",
)
def test_what_may_yet_end_is_reported_later_and_killed_much_later(culprit, alone, awaited):
    assert first_times([culprit], stepped=True) == alone
    assert first_times([culprit, waiting(1)], stepped=True) == awaited


def test_a_loop_on_one_line_is_reported_only_if_peers_wait_and_is_never_killed():
    def after(seconds, *views):
        return found([node(0, *views, line_seconds=seconds)], [probe(v.rank) for v in views])

    busy = still(0, ThreadState.COMPUTING)
    assert after(FOR_EVER, busy) is None
    assert after(50, busy, waiting(1)) is None
    assert after(60, busy, waiting(1)).ranks == [0]
    assert not after(FOR_EVER, busy, waiting(1)).is_conclusive


def test_a_loop_that_naps_and_logs_is_reported_late_if_nobody_waits():
    def after(seconds, *ranks):
        return found([node(0, still(0, ThreadState.POLLING), line_seconds=seconds)], ranks)

    assert after(290, probe(0)) is None
    assert after(300, probe(0)).evidence[0].endswith("no step or new line has been seen.")
    assert after(FOR_EVER) is None


def test_without_a_launcher_the_last_rank_gets_long_to_write_its_results():
    done = probe(0, state="succeeded", silent_for=1000)
    assert found(ranks=[done, probe(1, 290)]) is None
    assert found(ranks=[done, probe(1, 300)]).ranks == [1]


def test_a_job_gets_longer_before_its_first_step():
    assert first_times([still(0)], stepped=False) == (60, 120)


def test_the_rank_that_waits_for_no_peer_is_named_with_its_host_and_place():
    finding = found([node(100, waiting(0)), node(100, still(1), host="b")])
    assert (finding.ranks, finding.hosts, finding.where[0].function) == ([1], ["b"], "load")
    assert finding.summary == (
        "The job hangs before its first step: rank 1 on b is blocked in load (train.py:4), "
        "while rank 0 waits in a collective."
    )


def test_peers_may_wait_for_ever_for_a_node_that_works():
    assert found([node(FOR_EVER, waiting(0)), node(0, host="b")], [probe(0)]) is None


def test_a_job_that_is_suspended_with_its_launcher_is_no_hang():
    assert found([node(0, silent_for=500)], [probe(0, silent_for=500)]) is None


def test_a_rank_that_never_started_is_named():
    met = [waiting(rank, PeerWait.RENDEZVOUS, world_size=3) for rank in (0, 2)]
    finding = found([node(100, *met)])
    assert (finding.ranks, finding.hosts, finding.is_conclusive) == ([1], [], False)


@pytest.mark.parametrize("gone", [{"state": "succeeded"}, {"state": "failed"}, {}])
def test_a_rank_that_has_exited_or_fallen_silent_is_named(gone):
    ranks = [probe(0), probe(1, host="b", silent_for=100, **gone)]
    finding = found([node(100, waiting(0))], ranks)
    assert (finding.ranks, finding.hosts) == ([1], ["b"])


def test_a_rank_that_hangs_after_its_peers_have_finished_is_named_itself():
    ranks = [probe(0, state="succeeded", silent_for=100), probe(1)]
    assert found([node(100, still(1))], ranks).ranks == [1]


def test_a_report_from_before_a_ranks_exit_is_out_of_date():
    assert found([node(100, still(0))], [probe(0, state="succeeded")]) is None


def test_where_all_wait_the_odd_one_or_the_one_a_step_ahead_is_named():
    three = node(100, waiting(0), waiting(1, function="log"), waiting(2))
    assert found([three]).ranks == [1]
    two = node(100, waiting(0), waiting(1))
    assert found([two], [probe(0, step=102), probe(1)]).ranks == [0]
    assert found([two], [probe(0), probe(1)]).ranks == [0, 1]


def nccl_dump(enqueued, completed):
    entries = [
        {
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "profiling_name": "nccl:all_reduce",
            "collective_seq_id": number,
            "state": "completed" if number <= completed else "scheduled",
        }
        for number in range(1, enqueued + 1)
    ]
    config = {"0": {"desc": "default_pg", "ranks": "[0, 1, 2]"}}
    return [zlib.compress(json.dumps({"entries": entries, "pg_config": config}).encode()), b""]


def test_with_nccl_the_counts_decide_since_every_host_is_on_a_line_of_its_own():
    views = [still(0, function="item"), still(1, function="item"), still(2, function="log_loss")]
    counts = [(9, 5), (5, 5), (6, 5)]
    ranks = [probe(rank, dumps=nccl_dump(*each)) for rank, each in enumerate(counts)]
    finding = found([node(100, *views)], ranks)
    assert finding.ranks == [1]
    assert any(each.startswith("Flight Recorder: ") for each in finding.evidence)


def test_a_damaged_dump_is_left_out():
    ranks = [probe(0, dumps=[b"junk"]), probe(1, dumps=[zlib.compress(b"[")])]
    assert found([node(100, waiting(0), still(1))], ranks).ranks == [1]


def test_without_a_launcher_the_probes_view_is_judged_and_its_limits_are_said():
    finding = found(ranks=[probe(0, 40, in_collective=True), probe(1, 40)])
    assert (finding.ranks, finding.stack) == ([1], ["/job/t.py:3 in wait"])
    assert any("were not seen" in each for each in finding.evidence)


def test_without_a_launcher_a_rank_that_only_calls_functions_gets_ten_times_as_long():
    def after(seconds, **fields):
        moving = probe(1, seconds, still_seconds=2, **fields)
        return found(ranks=[probe(0, seconds, in_collective=True), moving])

    assert after(290) is None
    assert (after(300).ranks, after(300).is_conclusive) == ([1], False)
    assert after(FOR_EVER, worked_seconds=FOR_EVER - 100) is None


def test_without_dumps_the_rank_that_has_begun_the_fewest_collectives_is_named():
    assert found(ranks=[probe(0, collectives=8), probe(1, collectives=7)]).ranks == [1]


def test_one_rank_of_several_that_go_on_gets_ten_times_as_long_and_is_never_killed():
    assert found([node(0)], [probe(0, 0), probe(1, 200)]) is None
    finding = found([node(0)], [probe(0, 0), probe(1)])
    assert (finding.ranks, finding.is_conclusive) == ([1], False)


def review(state, seconds_later, *launchers):
    look = look_for_hang(state, [], launchers, HANG_AFTER, NOW)
    after_look(state, look, launchers, NOW + timedelta(seconds=seconds_later))
    return what_is_wrong(state)


def test_a_hang_is_withdrawn_once_the_job_keeps_moving_and_may_not_be_killed_meanwhile():
    state = new_state()
    assert review(state, 0, node(200, still(0))).findings[0].is_conclusive
    assert not review(state, 5, node(0)).findings[0].is_conclusive
    assert review(state, 20, node(0)) is None
    conclusions.end(state, NOW, succeeded=False, verdict=conclusions.Verdict())
    assert what_is_wrong(state) is None


def test_the_other_nodes_keep_the_verdict_once_the_culprits_node_has_been_killed():
    state, victim = new_state(), node(200, waiting(0, world_size=2))
    review(state, 0, victim, node(200, still(1), host="b"))
    (finding,) = review(state, 60, victim, node(0, host="b", state="failed")).findings
    assert (finding.where[0].function, finding.is_conclusive) == ("load", True)


def test_the_verdict_stays_when_somebody_kills_the_culprit_alone():
    state, victim = new_state(), waiting(0, world_size=2)
    review(state, 0, node(200, victim, still(1)))
    ranks = [probe(0), probe(1, state="failed", silent_for=100)]
    for later, launcher in [(10, node(0)), (30, node(0)), (130, node(100, victim))]:
        look = look_for_hang(state, ranks, [launcher], HANG_AFTER, NOW)
        after_look(state, look, [launcher], NOW + timedelta(seconds=later))
        assert "rank 1 on a is blocked in load" in what_is_wrong(state).findings[0].summary
