"""Traces and profiles in, findings out. docs/findings.md gives the method.

`files` reads them, `profiles` and `traces` lay them out, and `causes` has a file for each thing
that can be wrong. `pricing` judges a trace, and `verdict` a whole run.
"""

from trimtab_analysis.causes import cause_named
from trimtab_analysis.causes.unexplained import may_be_by_plan
from trimtab_analysis.files import diagnose_files, read_trace
from trimtab_analysis.pricing import Analysis, analyse
from trimtab_analysis.profiles.checking import check_profile
from trimtab_analysis.profiles.comparing import slowdown_allowed_for
from trimtab_analysis.profiles.run import busy_share, choose_ranks
from trimtab_analysis.traces.batches import trace_from_batches
from trimtab_analysis.traces.trace import Trace
from trimtab_analysis.verdict import Verdict, judge

__all__ = [
    "Analysis",
    "Trace",
    "Verdict",
    "analyse",
    "busy_share",
    "cause_named",
    "check_profile",
    "choose_ranks",
    "diagnose_files",
    "judge",
    "may_be_by_plan",
    "read_trace",
    "slowdown_allowed_for",
    "trace_from_batches",
]
