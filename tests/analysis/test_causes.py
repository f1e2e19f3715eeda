"""A cause is one declaration and one entry in `CAUSES`."""

from pathlib import Path

import numpy as np
import pytest

from tests.analysis.data_parallel import Job
from tests.analysis.sampled import passes, profile
from trimtab_analysis import analyse, causes, judge, trace_from_batches
from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.profiles.found import shared
from trimtab_analysis.profiles.stretches import cost_of
from trimtab_analysis.profiles.timeline import Part
from trimtab_analysis.traces.replay import Remedy
from trimtab_analysis.traces.suspicion import Basis, Suspicion
from trimtab_analysis.traces.trace import Kind
from trimtab_core.states import CauseName
from trimtab_protos.trimtab.collector.v1 import Finding


def in_profiles(run):
    def cost(timeline, part):
        return cost_of(timeline, timeline.of(Part.BACKWARD), least=part * 0.4)

    for each in shared(run, cost):
        summary = each.location.lead(f"the backward pass takes {each.share_of_time}.")
        yield each.found(CAUSE.name, each.location, summary, "Recompute less.")


def in_trace(trace, usual):
    halved = Remedy(trace.scaling(np.array([0.5]), Kind.BACKWARD))
    yield Suspicion(CAUSE.name, Basis.NOTHING, halved, "It is long.", [], "Recompute less.")


CAUSE = Cause("long_backward", in_profiles, in_trace)


@pytest.fixture
def registered():
    causes.CAUSES.append(CAUSE)
    yield
    causes.CAUSES.remove(CAUSE)


def test_a_new_cause_is_found_located_and_priced_in_profiles(registered):
    (found,) = judge([profile(lambda number: passes(), 60)]).weigh([])
    assert (found.cause, found.hosts, found.where[0].line) == ("long_backward", ["node"], 42)
    assert found.slowdown == pytest.approx(1 / 0.53, abs=0.05)


def test_a_new_cause_is_priced_by_replay_and_yields_to_profiles_that_do_not_show_it(registered):
    (found,) = analyse(trace_from_batches(Job(jitter=0).batches())).findings
    assert (found.cause, found.slowdown) == ("long_backward", pytest.approx(111 / 81, abs=0.01))
    assert judge([profile(lambda number: passes(backward=0.3), 60)]).weigh([found]) == []


def test_every_file_is_registered_under_its_own_name():
    files = {file.stem for file in Path(causes.__file__).parent.glob("*.py")}
    names = [cause.name for cause in causes.CAUSES]
    assert sorted(names) == sorted(files - {"__init__", "cause"})
    assert set(CauseName) <= set(names)


def test_a_failure_leads_and_a_stored_cause_that_is_not_registered_is_kept():
    stored = [Finding("retired", [], 1.1), Finding("debug_mode", [], 1.0), Finding("hang", [], 1.0)]
    assert [each.cause for each in judge([]).weigh(stored)] == ["hang", "debug_mode", "retired"]
