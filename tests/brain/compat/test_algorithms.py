"""The arithmetic on cases worked by hand, and DLRover's faults. `make conformance` has more."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from tests.support.brain import GIB
from trimtab.errors import InvalidInputError
from trimtab_brain.compat.dlrover.decisions import ps, similarity, stages, workers
from trimtab_brain.compat.dlrover.decisions.model import Allotment, Job, Node, Sample
from trimtab_brain.compat.dlrover.decisions.options import OPTION_OF, Options, Phase

DEFAULTS = Options()
ALGORITHMS = (
    *(ps.ps_cold_create, ps.ps_create, ps.ps_init_adjust, ps.ps_oom, ps.hot_ps, ps.ps_util),
    *(workers.worker_create, workers.worker_create_oom, workers.worker_running),
)


def samples(count=1, speed=10.0, **roles):
    """Each role is a list of (cores, GiB)."""
    cpu = {role: {i: pod[0] for i, pod in enumerate(pods)} for role, pods in roles.items()}
    memory = {role: {i: pod[1] * GIB for i, pod in enumerate(pods)} for role, pods in roles.items()}
    return [Sample(cpu, memory, speed)] * count


def servers(count, cpu=10, memory=16):
    return [Node(f"j-ps-{number}", "ps", cpu, memory * GIB) for number in range(count)]


def past(reason="Completed", **roles):
    return Job(samples=samples(**roles), exit_reason=reason)


def worker_count(history, phase, **fields):
    job = Job(samples=history, nodes=servers(1), **fields)
    return workers.worker_running(job, [], Options(phase=phase)).groups["worker"].count


def test_a_small_job_is_not_dwarfed_by_the_defaults():
    similar = [past(worker=[(1.2, 1)])]
    assert workers.worker_create(Job(), similar, DEFAULTS).groups == {
        "worker": Allotment(1, 2, 1.5 * GIB)
    }
    floored = DEFAULTS.overridden({"optimizer.worker.create.cpu.min": "6"})
    assert workers.worker_create(Job(), similar, floored).groups["worker"].cpu == 6


def test_creation_does_not_learn_from_failed_jobs():
    similar = [past("PSError", ps=[(30, 60)], worker=[(30, 60)]), past(ps=[(4, 5)] * 2)]
    groups = stages.decide(stages.Stage.CREATE, Job(), similar, DEFAULTS).groups
    assert groups["ps"] == Allotment(2, 8, 6 * GIB)
    assert groups["worker"] == Allotment(1, 12, 16 * GIB)


def test_similar_ps_that_used_next_to_no_cpu_still_give_one():
    assert ps.ps_create(Job(), [past(ps=[(5e-324, 1)])], DEFAULTS).groups["ps"].count == 1


def test_an_outlier_is_dropped_once_three_later_jobs_have_completed():
    usual, outlier = past(worker=[(1, 2)]), past(worker=[(1, 40)])
    assert outlier in similarity.without_old_outliers([usual, usual, outlier])
    assert similarity.without_old_outliers([usual] * 3 + [outlier, usual]) == [usual] * 4


def test_stable_growth_is_capped_even_while_speed_is_flat():
    history = samples(5, ps=[(1, 1)], worker=[(1, 1)] * 2) + samples(
        2, ps=[(1, 1)], worker=[(1, 1)] * 3
    )
    assert worker_count(history, "stable") == 7


@pytest.mark.parametrize(("present", "planned"), [(2, 10), (14, 14)])
def test_a_short_job_keeps_the_workers_it_has(present, planned):
    history = samples(5, ps=[(1, 1)], worker=[(1, 1)] * present)
    assert worker_count(history, "sample", dataset_size=1000, batch_size=10) == planned


def test_workers_are_removed_for_an_exhausted_ps_and_not_added_after_a_slowdown():
    assert worker_count(samples(3, ps=[(9.9, 1)], worker=[(1, 1)] * 9), "stable") == 5
    before = samples(5, 10, ps=[(2, 1)], worker=[(1, 1)] * 2)
    assert worker_count(before + samples(5, 8, ps=[(2, 1)], worker=[(1, 1)] * 3), "stable") == 3


def test_the_first_adjustment_sizes_the_ps_for_the_workers_to_come():
    history = samples(5, 2, ps=[(2, 5), (2, 4)], worker=[(1, 1)])
    job = Job(samples=history, dataset_size=10**7, batch_size=10, recv_op_count=100)
    # 0.08 x 50 + 4 cores each, and 20 times the 4 cores that one worker causes.
    assert ps.ps_init_adjust(job, [], DEFAULTS).groups == {"ps": Allotment(10, 8, 6 * GIB)}


def test_an_idle_ps_shrinks_only_in_a_job_with_long_to_go():
    history = samples(3, ps=[(30, 8), (2.5, 5)], worker=[(1, 1)])
    job = Job(samples=history, nodes=servers(2, cpu=32), dataset_size=10**7, batch_size=10)
    assert ps.ps_util(job, [], DEFAULTS).pods == {"j-ps-1": Allotment(0, 7, 6 * GIB)}
    assert ps.ps_util(replace(job, max_steps=100), [], DEFAULTS) is None


AMOUNTS = st.sampled_from([0, 0, 5e-324, 0.3, 1, 9.9, 40, 10**5])
PODS = st.lists(st.tuples(AMOUNTS, AMOUNTS), max_size=3)
STRETCHES = st.builds(samples, st.integers(1, 6), AMOUNTS, ps=PODS, worker=PODS)
COUNTS = st.sampled_from([0, 1, 1000, 2**63 - 1])
JOBS = st.builds(
    Job,
    samples=st.lists(STRETCHES, max_size=3).map(lambda parts: [s for p in parts for s in p]),
    nodes=st.builds(servers, st.integers(0, 3), AMOUNTS, AMOUNTS),
    exit_reason=st.just("Completed"),
    **dict.fromkeys(("batch_size", "epoch", "dataset_size", "recv_op_count"), COUNTS),
)
ZEROS = st.sets(
    st.sampled_from(
        [k for k, o in OPTION_OF.items() if o.type is not Phase and not o.metadata["least"]]
    )
)


@given(JOBS, st.lists(JOBS, max_size=2), ZEROS, st.sampled_from(["initial", "stable"]))
def test_zeros_and_extremes_give_a_finite_plan_or_none(job, similar, zeros, phase):
    options = Options(phase=phase).overridden(dict.fromkeys(zeros, 0))
    for proposal in filter(None, (algorithm(job, similar, options) for algorithm in ALGORITHMS)):
        assert proposal.reasons
        for each in (*proposal.groups.values(), *proposal.pods.values()):
            assert all(0 <= figure < math.inf for figure in (each.count, each.cpu, each.memory))


@given(JOBS, st.sampled_from(["worker", "chief", "ps"]), AMOUNTS)
def test_an_oom_always_gets_more_than_the_pod_had(job, role, had):
    node = Node(f"j-{role}-0", role, memory=had * GIB, oom=True)
    decision = stages.recover([node], job, [], DEFAULTS, planned_ps=0)
    given = decision.pods[node.name] if role == "ps" else decision.groups["worker"]
    assert given.memory > node.memory


@given(st.tuples(*[st.integers(1, 10**12)] * 3), st.floats(0.88, 1.14))
def test_a_close_model_is_always_found_by_its_key(figures, ratio):
    shape = similarity.ModelShape(*figures)
    near = similarity.ModelShape(*(round(figure * ratio) for figure in figures))
    if similarity.models_are_close(shape, near):
        assert similarity.model_key(near) in similarity.neighbouring_keys(shape)


@pytest.mark.parametrize("value", ["", "nan", "-1", "0", "2.5", "1e30", "many"])
def test_a_bad_setting_is_named(value):
    with pytest.raises(InvalidInputError, match=r"optimizer\.ps\.count\.maximum"):
        DEFAULTS.overridden({"optimizer.ps.count.maximum": value})


def test_the_manual_lists_every_setting_with_its_default():
    manual = (ROOT / "docs/brain.md").read_text()
    rows = [line.split("|")[1:3] for line in manual.splitlines() if line.startswith("| `")]
    listed = {key.strip(" `"): default.strip() for key, default in rows}
    assert DEFAULTS.overridden({key: listed[key] for key in OPTION_OF}) == DEFAULTS
