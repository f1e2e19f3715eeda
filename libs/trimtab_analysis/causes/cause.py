"""What a cause declares about itself. Nothing else in the analysis goes by a cause's name."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from trimtab_analysis.profiles.found import Found, Note
from trimtab_analysis.profiles.run import Run
from trimtab_analysis.traces.suspicion import Suspicion, Usual
from trimtab_analysis.traces.trace import Trace
from trimtab_protos.trimtab.collector.v1 import Finding


@dataclass(frozen=True)
class Cause:
    """Most causes need only a name and one test. The rest says how findings are weighed."""

    # The `cause` of its findings.
    name: str
    # Tests the profiles of a whole run.
    in_profiles: Callable[[Run], Iterable[Found | Note]] | None = None
    # Tests a few traced steps, given the job's healthy times if those are known.
    in_trace: Callable[[Trace, Usual | None], Iterable[Suspicion]] | None = None

    # Whether this run's profiles would show the cause, so that their silence overrules a trace.
    # By default they would if it has `in_profiles`.
    profiles_decide: Callable[[Run], bool] | None = None
    # Whether a finding is of a kind that profiles cannot show even then.
    needs_a_trace: Callable[[Finding], bool] = lambda finding: False
    # By rank, the finding that the profiles would put in place of a trace's finding of this cause.
    better_findings: Callable[[Run], Mapping[int, Finding]] = lambda run: {}

    # It says only that ranks differ, so a profile's finding on the same ranks replaces it.
    is_symptom: bool = False
    # It also appears wherever something slows every part of a step, and is dropped there.
    is_vague: bool = False
    # In a trace, the cause of which it may be a side effect. It is dropped if it costs much less.
    side_effect_of: str = ""
    # It comes once in many steps, so a short trace does not show what it costs in the long run.
    is_occasional: bool = False
    # The job has stopped, which is listed before any slowdown.
    is_failure: bool = False
    # It is listed as if it added at least this share to the job's time.
    least_cost: float = 0.0
