"""Whatever was recorded, the answer is made of finite numbers."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.analysis.data_parallel import SWITCHES
from tests.analysis.pipeline import COLUMNS, write
from trimtab.errors import InvalidInputError
from trimtab_analysis import analyse, read_trace, trace_from_batches
from trimtab_protos.native import collector as native

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]

OPTYPES = ["forward-compute", "backward-compute", "forward-send", "forward-recv", "gc", "other"]
OPTYPES += ["backward-send", "backward-recv", "grads-reduce-scatter", "data-loader", "checkpoint"]
small, times = st.integers(0, 2), st.sampled_from([0, 1, 2, 3, 10, 11, 500])


def check(trace):
    first = analyse(trace)
    for found in (
        first,
        analyse(trace, expected_slowdown=1.3),
        analyse(trace, usual=first.splits[:1], expected_slowdown=1.3),
    ):
        for finding in found.findings:
            assert 1 <= finding.slowdown < math.inf
            assert "nan" not in " ".join([finding.summary, *finding.evidence])
        for split in found.splits:
            assert 0 <= split.compute + split.waiting + split.communication < math.inf


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(small, st.sampled_from([0, 0, 0, *range(7)]), small, times, times), max_size=60
    )
)
def test_any_spans(spans):
    members = [native.MemberBatch(rank=rank) for rank in range(3)]
    for member in members:
        for name, switch in SWITCHES.items():
            member.batch.spans.labels.add(name=name, switch=switch)
    for rank, label, step, start, duration in spans:
        batch = members[rank].batch
        batch.spans.label.append(label)
        batch.spans.step.append(step)
        batch.spans.start_ns.append(start * 10**6)
        batch.spans.duration_ns.append(duration * 10**6)
        batch.spans.thread.append(1)
        batch.scheduling.time_ns.append(start * 10**6)
        batch.scheduling.waiting_ns.append(duration * 10**5)
    check(trace_from_batches(members))


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 3), small, st.sampled_from(OPTYPES), times, times, small),
        max_size=60,
    )
)
def test_any_table(tmp_path_factory, operations):
    rows = [
        dict(zip(COLUMNS, (rank % 2, rank // 2, rank, *rest, 0, 0, 0, chunk), strict=True))
        for rank, *rest, chunk in operations
    ]
    try:
        trace = read_trace([write(rows, tmp_path_factory.getbasetemp() / "any.csv")])
    except InvalidInputError:
        return
    check(trace)
