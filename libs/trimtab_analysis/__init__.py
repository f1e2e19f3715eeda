"""Turns a trace into findings. docs/findings.md gives the method.

`spans` and `table` lay a recording out as a `Trace`. `ranks`, `imbalance`, `pauses`, `stalls` and
`links` raise suspicions, `replay` prices them, and `verdict` keeps those that cost enough.
"""

from trimtab_analysis.batches import trace_from_batches
from trimtab_analysis.files import read_trace
from trimtab_analysis.trace import Trace
from trimtab_analysis.verdict import Analysis, analyse

__all__ = ["Analysis", "Trace", "analyse", "read_trace", "trace_from_batches"]
