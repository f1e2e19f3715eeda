from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.brain import GIB
from trimtab_brain.advice.advisor import advise
from trimtab_brain.advice.history import Best, History, Observation, RoleUse
from trimtab_brain.advice.scaling import scaling_of
from trimtab_brain.advice.sizing import REMEMBERED_RUNS
from trimtab_protos.trimtab.brain.v1 import Caps


def run(number, *, revision=2, uid="job", state="succeeded", seconds=1.0, use=None, **fields):
    role = RoleUse("", 1, seconds, GIB, 1.0, 1.0, **(use or {}))
    return Observation(f"r{number}", 1, revision, uid, state, 1000.0 * number, (role,), **fields)


CHANGES = [
    lambda history: history.with_runs([run(1, uid="old")]),
    lambda history: history.with_best(Best("a/first", "t", (), (), 1100)),
    lambda history: history.without("old", 1500),
    # The new job has taken the deleted one's run id, with lower revisions.
    lambda history: history.with_runs([replace(run(1, revision=1), started=1600)]),
    lambda history: history.with_runs([run(2, revision=1, state="running")]),
    lambda history: history.with_runs([run(2, state="oom_killed")]),
    lambda history: history.with_best(Best("a/second", "t", (), (), 2100)),
]


@given(st.lists(st.sampled_from(CHANGES)).flatmap(lambda again: st.permutations(CHANGES + again)))
def test_order_and_repeats_do_not_matter(changes):
    history = History()
    for change in changes:
        history = change(history)
    assert [(each.job_uid, each.state) for each in history.runs] == [
        ("job", "succeeded"),
        ("job", "oom_killed"),
    ]
    assert history.best.experiment == "a/second"


def test_only_the_latest_runs_are_kept():
    history = History().with_runs(map(run, range(1, 300)))
    assert len(history.runs) == REMEMBERED_RUNS
    assert history.with_runs([run(0)]) == history


def test_runs_that_stopped_early_do_not_cut_the_request():
    asked = {"requested_memory_bytes": 8 * GIB, "requested_cpu_cores": 4}
    advice = advise("a/b", [run(1, state="failed", use=asked)], Caps())
    assert (advice.memory_bytes, advice.cpu_cores) == (8 * GIB, 4)
    advice = advise("a/b", [run(1, state="failed", use=asked), run(2, use=asked)], Caps())
    assert advice.memory_bytes < 2 * GIB


@pytest.mark.parametrize(
    ("seconds", "rates", "unit", "enough"),
    [
        ([100, 52, 30, 28], [0] * 4, "runs/hour", 4),
        ([100, 50, 25, 13], [0] * 4, "runs/hour", None),
        ([100, 105, 110, 120], [0] * 4, "runs/hour", 1),
        # One bad count in the middle does not hide the gain beyond it.
        ([100, 100, 25, 25], [0] * 4, "runs/hour", 4),
        ([9] * 4, [10, 9.5, 5, 2.5], "batches/s", 2),
        ([9] * 4, [10, 19, 33, 34], "steps/s", 4),
    ],
)
def test_scaling(seconds, rates, unit, enough):
    scaling = scaling_of(
        [
            run(workers, seconds=took, workers=workers, steps_per_second=rate)
            for workers, took, rate in zip((1, 2, 4, 8), seconds, rates, strict=True)
        ]
    )
    assert (scaling.unit, scaling.enough_workers) == (unit, enough)
    assert [point.workers for point in scaling.points] == [1, 2, 4, 8]


def test_scaling_needs_finished_runs_at_two_counts():
    assert (
        scaling_of([run(1, workers=1), run(2, workers=1), run(3, workers=2, state="failed")])
        is None
    )
