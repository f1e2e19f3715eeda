"""What changed between two runs. docs/diff.md gives the method.

`summarizing` reduces a run's profiles to a summary, which `saved` writes and reads. `ledger` sets
two summaries side by side, `drift` tells what all functions share from the rest, and `comparing`
puts the answer together: start there.
"""

from trimtab_analysis.diff.comparing import diff_runs
from trimtab_analysis.diff.saved import check_summary, read_summary, write_summary
from trimtab_analysis.diff.summarizing import summarize

__all__ = ["check_summary", "diff_runs", "read_summary", "summarize", "write_summary"]
