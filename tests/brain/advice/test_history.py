from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.brain import GIB
from trimtab_brain.advice.advisor import advise
from trimtab_brain.advice.history import Best, History, Observation, RoleUse, command_digest
from trimtab_brain.advice.scaling import scaling_of
from trimtab_brain.advice.sizing import REMEMBERED_RUNS
from trimtab_core.rpc.reporter import recordable_command
from trimtab_protos.trimtab.brain.v1 import Caps


def run(number, *, revision=2, uid="job", state="succeeded", seconds=1.0, **fields):
    role = RoleUse("", 1, seconds, GIB, 1.0, 1.0)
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


def ran(number, gib, command="", *, cores=1.0, state="succeeded", seconds=60.0, request=0):
    use = RoleUse("", 1, seconds, int(gib * GIB), cores, cores, GIB, request * GIB, request)
    return Observation(
        f"r{number}",
        1,
        2,
        "job",
        state,
        1e4 * number,
        (use,),
        command=command_digest(command.split()),
    )


def advised(runs, command=""):
    return advise("a/b", runs, Caps(), command=command_digest(command.split()))


@pytest.mark.parametrize("request_gib", [0, 8])
@pytest.mark.parametrize(
    ("gib", "state"), [(0.01, "failed"), (0.01, "lost"), (0.01, "running"), (0, "succeeded")]
)
def test_with_no_evidence_there_is_no_figure(gib, state, request_gib):
    advice = advised([ran(n, gib, state=state, seconds=0.2, request=request_gib) for n in (1, 2)])
    (role,) = advice.roles
    for each in (advice, role):
        assert (each.memory_bytes, each.cpu_cores, each.gpu_memory_bytes) == (None, None, None)
    assert (role.saved_memory_bytes, advice.waste.memory_gib_hours) == (None, 0)
    assert "no advice yet" in advice.reasons[0]


@pytest.mark.parametrize("state", ["failed", "running"])
def test_a_long_run_is_evidence_however_it_ends(state):
    advice = advised([ran(1, 3, cores=2, state=state, seconds=7200), ran(2, 0.1, state="failed")])
    assert 3 * GIB < advice.memory_bytes < 5 * GIB
    assert advice.cpu_cores == 2.5


@pytest.mark.parametrize(("peak", "expected"), [(7, 16), (1.5, 3)])
def test_a_kill_doubles_the_request_only_if_the_run_came_near_it(peak, expected):
    advice = advised([ran(1, peak, state="oom_killed", request=8)])
    assert (advice.memory_bytes, advice.cpu_cores) == (expected * GIB, None)


@pytest.mark.parametrize("command", ["train", ""])
def test_smoke_runs_do_not_wear_down_the_advice_for_the_real_command(command):
    real = [ran(1, 10, "train", cores=6, seconds=3600)]
    smoke = [ran(n, 0.3, "train --steps 2") for n in range(2, 40)]
    alone, advice = advised(real), advised(real + smoke, command)
    assert (advice.memory_bytes, advice.cpu_cores) == (alone.memory_bytes, alone.cpu_cores)
    assert "Another command ran in 38 of the 39 runs" in advice.reasons[-1]


def test_other_commands_alone_give_a_guess_with_the_widest_margin():
    smoke = [ran(n, 2, "train --steps 2") for n in range(20)]
    guess, known = advised(smoke, "train"), advised(smoke, "train --steps 2")
    assert guess.memory_bytes == advised(smoke[:1]).memory_bytes > known.memory_bytes
    assert [each.roles[0].from_other_commands for each in (guess, known)] == [True, False]
    assert "a guess" in guess.reasons[-1]


def test_commands_that_differ_only_by_a_seed_count_in_full():
    seeded = [ran(n, 2, f"train --seed {n}") for n in range(20)]
    same = [ran(n, 2, "train") for n in range(20)]
    assert advised(seeded).memory_bytes == advised(same).memory_bytes


def test_a_command_is_the_same_with_its_secrets_masked_or_changed():
    words = [["fetch", f"https://ada:{password}@host/data"] for password in ("one", "two")]
    assert len({*map(command_digest, [*words, recordable_command(words[0])])}) == 1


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
