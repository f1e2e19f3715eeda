"""Traces and profiles in, findings out. docs/findings.md gives the method.

`files` reads them, `profiles` and `traces` lay them out, and `causes` has a file for each thing
that can be wrong. `pricing` judges a trace, and `verdict` a whole run: start there.
"""

from trimtab_analysis.files import diagnose_files, read_trace
from trimtab_analysis.pricing import Analysis, analyse
from trimtab_analysis.profiles.checking import check_profile
from trimtab_analysis.traces.batches import trace_from_batches
from trimtab_analysis.verdict import Verdict, judge

__all__ = [
    "Analysis",
    "Verdict",
    "analyse",
    "check_profile",
    "diagnose_files",
    "judge",
    "read_trace",
    "trace_from_batches",
]
